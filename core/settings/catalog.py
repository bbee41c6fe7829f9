"""What is known about each setting: its flag, variable, scopes and help text, and the values it takes."""

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import getsource
from typing import Annotated, Any, get_args

import msgspec
from msgspec import inspect

from sameseed.core.errors import SetupError
from sameseed.core.settings.scopes import Scope
from sameseed.core.settings.settings import Settings

VARIABLE_PREFIX = "SAMESEED_"
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class SettingInfo:
    name: str
    heading: str
    scopes: Scope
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
        """The setting's type, without its `| None`."""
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
        """The valid values in words, for help texts and error messages."""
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
            case inspect.Metadata(extra_json_schema={"description": str(description)}):
                return description
            case inspect.VarTupleType():
                return "one or more strings"
            case inspect.DictType(value_type=inspect.DictType()):
                return "a mapping of names to mappings"
            case inspect.DictType():
                return "a mapping of names to values"
        return "a string"

    def check(self, value: Any, source: str = "") -> Any:
        """Validate a Python value, and convert it to the setting's type."""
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
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at character {error.pos + 1} of {text!r:.80}"
            raise SetupError(f"{self.name} must be JSON: {problem} (from {source}).") from None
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
        shown = "" if Scope.SECRET in self.scopes else f", not {value!r:.80}"
        where = f" (from {source})" if source else ""
        return SetupError(f"{self.name} must be {self.accepts}{shown}{where}.")


def _read_declarations() -> Iterator[SettingInfo]:
    # Python discards the docstrings of attributes, so they are read from the source.
    declaration: Any = ast.parse(getsource(Settings)).body[0]
    _, *docstrings = (ast.literal_eval(node.value) for node in declaration.body if isinstance(node, ast.Expr))
    for (name, annotation), description in zip(Settings.__annotations__.items(), docstrings, strict=True):
        *constraints, heading, scopes = annotation.__metadata__
        kind = Annotated[(annotation.__origin__, *constraints)] if constraints else annotation.__origin__
        yield SettingInfo(name, heading, scopes, description, kind, getattr(Settings(), name))


CATALOG = {info.name: info for info in _read_declarations()}


def names_in(scope: Scope) -> list[str]:
    return [name for name, info in CATALOG.items() if scope in info.scopes]
