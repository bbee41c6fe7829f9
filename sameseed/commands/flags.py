"""A command-line flag for each setting."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from sameseed.core.settings.catalog import BOOLEANS, CATALOG, SettingInfo
from sameseed.core.settings.configuration import load_settings

Command = Callable[..., None]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]
SWITCHES = {info.flag for info in CATALOG.values() if info.type is bool}


def with_settings(names: Iterable[str], *, model_argument: bool = False) -> Callable[[Command], Command]:
    """Give a command `--config` and a flag for each of `names`, and pass it the result as `settings`.

    With `model_argument`, the model may also be given as the last positional argument.
    """
    infos = [CATALOG[name] for name in names]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, model_name: str | None = None, **given: Any) -> None:
            texts = {info.name: given.pop(info.name) for info in infos}
            flags = {name: _one_text(CATALOG[name], values) for name, values in texts.items() if values}
            if model_name is not None and flags.setdefault("model", model_name) != model_name:
                raise typer.BadParameter("the model is given twice, as an argument and as --model.")
            command(**given, settings=load_settings(config, flags))

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        added = [_model_argument()] if model_argument else []
        parameters = [*own, *added, _parameter("config", Config), *map(_flag, infos)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def spell_out_switches(arguments: list[str]) -> Iterator[str]:
    """Accept `--prefix-cache` and `--no-prefix-cache` as well as `--prefix-cache false`."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument in SWITCHES and following.lower() not in BOOLEANS:
            yield f"{argument}=true"
        elif argument.startswith("--no-") and f"--{argument[5:]}" in SWITCHES:
            yield f"--{argument[5:]}=false"
        else:
            yield argument


def _one_text(info: SettingInfo, values: list[str]) -> str:
    return ",".join(values) if info.is_list else values[-1]


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _model_argument() -> inspect.Parameter:
    argument = typer.Argument(metavar="[MODEL]", help=_help(CATALOG["model"]), show_default=False)
    return _parameter("model_name", Annotated[str | None, argument])


def _flag(info: SettingInfo) -> inspect.Parameter:
    # Values stay text here, so that a flag is parsed exactly as its environment variable is.
    flag = typer.Option(
        info.flag, metavar="VALUE", help=_help(info), rich_help_panel=info.heading, show_default=False
    )
    return _parameter(info.name, Annotated[list[str] | None, flag])


def _help(info: SettingInfo) -> str:
    choices = f" Takes {info.accepts}." if info.accepts.startswith("one of") else ""
    default = "" if info.default in (None, (), {}) else f" Default: {json.dumps(info.default)}."
    return info.description + choices + default
