"""Each setting as a user meets it: its spellings, its description and the values that it takes."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, get_args

import msgspec
from msgspec import inspect

from sameseed.core.errors import SetupError
from sameseed.core.settings.settings import Settings

VARIABLE_PREFIX = "SAMESEED_"
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
SECRETS = ("api_key", "watermark_key_file")  # the key itself is easily given in place of its file

# Each group starts at the setting given here, and runs to the next group.
GROUP_STARTS = {
    "model": "Model",
    "device": "Engine",
    "watermark_key_file": "Watermark",
    "host": "Server",
    "replicas": "Scaling",
    "stall_timeout": "Timeouts",
    "max_queue": "Limits",
}


@dataclass(frozen=True)
class Option:
    name: str
    group: str
    description: str
    type: Any
    default: Any

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.name.upper()

    @property
    def shape(self) -> inspect.Type:
        """The type of a value that is not null."""
        info = inspect.type_info(self.type)
        return info.types[0] if isinstance(info, inspect.UnionType) else info

    @property
    def nullable(self) -> bool:
        return type(None) in get_args(self.type)

    @property
    def is_list(self) -> bool:
        return isinstance(self.shape, inspect.VarTupleType)

    @property
    def accepts(self) -> str:
        match self.shape:
            case inspect.BoolType():
                return "true or false"
            case inspect.LiteralType(values=values):
                return "one of " + ", ".join(map(str, values))
            case inspect.IntType(ge=low, le=None):
                return f"an integer from {low}"
            case inspect.IntType(ge=low, le=high):
                return f"an integer from {low} to {high}"
            case inspect.FloatType(gt=None, ge=low, le=high):
                return f"a number from {low} to {high}"
            case inspect.FloatType(gt=low, le=high):
                return f"a number above {low}, up to {high}"
            case inspect.VarTupleType():
                return "one or more strings"
            case inspect.DictType():
                return "a mapping of names to mappings"
        return "a string"

    def check(self, value: Any, source: str = "") -> Any:
        """Return the value in the setting's own type."""
        if self.is_list and isinstance(value, str):
            value = [value]
        try:
            return msgspec.convert(value, self.type)
        except msgspec.ValidationError:
            raise self._refusal(value, source) from None

    def parse(self, text: str, source: str) -> Any:
        """Read a value from the command line or the environment."""
        try:
            value = self._from_text(text)
        except (KeyError, ValueError):
            raise self._refusal(text, source) from None
        return self.check(value, source)

    def _from_text(self, text: str) -> Any:
        if self.nullable and text == "null":
            return None
        match self.shape:
            case inspect.BoolType():
                return BOOLEANS[text.strip().lower()]
            case inspect.IntType():
                return int(text)
            case inspect.FloatType():
                return float(text)
            case inspect.VarTupleType():
                return [item.strip() for item in text.split(",")]
            case inspect.DictType():
                return json.loads(text)
        return text

    def _refusal(self, value: Any, source: str) -> SetupError:
        shown = "" if self.name in SECRETS else f", not {value!r:.80}"
        where = f" (from {source})" if source else ""
        return SetupError(f"{self.name} must be {self.accepts}{shown}{where}.")


def _list_options() -> dict[str, Option]:
    options, group, defaults = {}, "", Settings()
    for name, annotation in Settings.__annotations__.items():
        group = GROUP_STARTS.get(name, group)
        *constraints, description = annotation.__metadata__
        kind = Annotated[(annotation.__origin__, *constraints)] if constraints else annotation.__origin__
        options[name] = Option(name, group, description, kind, getattr(defaults, name))
    return options


OPTIONS = _list_options()
