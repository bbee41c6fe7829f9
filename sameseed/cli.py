"""The `sameseed` command."""

import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from sameseed.commands.batch import batch
from sameseed.commands.check import check
from sameseed.commands.detect import detect
from sameseed.commands.flags import spell_out_switches
from sameseed.commands.serve import serve
from sameseed.core.errors import SetupError

COULD_NOT_START = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(batch)
app.command()(detect)
app.command()(check)


def _print_version(asked: bool) -> None:
    if asked:
        print("sameseed", metadata.version("sameseed"))
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """An LLM inference server where one request has one answer."""


def main() -> NoReturn:
    try:
        status = app(list(spell_out_switches(sys.argv[1:])) or ["--help"], standalone_mode=False)
    except SetupError as error:
        _fail(str(error))
    except typer.TyperException as error:
        _fail(error.format_message())
    sys.exit(status)


def _fail(message: str) -> NoReturn:
    print("sameseed:", " ".join(message.split()), file=sys.stderr)
    sys.exit(COULD_NOT_START)
