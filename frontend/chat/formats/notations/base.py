"""What every notation can do, and the plainest one."""

import json
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.formats.source import Malformed, Source


class Notation(ABC):
    markup = ""  # the fixed text that may hold special tokens

    @abstractmethod
    def read(self, source: Source, schema: Schema) -> str:
        """The arguments as a JSON object, with the types of `schema`."""

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def rule(self, lark: Lark, schema: Schema) -> str:
        """The grammar of arguments that fit `schema`."""


class JsonObject(Notation):
    def read(self, source: Source, schema: Schema) -> str:
        text = source.json()
        try:
            msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            raise Malformed from None
        return text

    def write(self, arguments: dict[str, Any]) -> str:
        return dump(arguments)

    def rule(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def dump_members(members: dict[str, str]) -> str:
    """An object, from values that are JSON already. So numbers keep every digit that the model wrote."""
    return "{" + ", ".join(f"{dump(key)}: {value}" for key, value in members.items()) + "}"
