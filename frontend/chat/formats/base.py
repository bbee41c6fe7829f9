"""What every tool format can do: read calls, write them, and give their grammar."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.formats.source import Source

Schemas = Mapping[str, Schema]  # of the functions' arguments, by the functions' names


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    marker: str  # the text by which calls are found. If it is empty, they can only open the answer.
    between: str = ""  # two calls
    closing: str = ""  # ends a turn's calls, which are then read together
    parallel: bool = True  # a turn may have several calls
    answer_header: str = ""  # opens an answer that is not a call
    end_tokens: tuple[str, ...] = ()  # end a turn of calls, whether or not the checkpoint says so
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    @abstractmethod
    def markup(self) -> str:
        """All the fixed text that `read` needs to see."""

    @property
    @abstractmethod
    def last_tag(self) -> str:
        """The text at which `read` is done. It is empty if the arguments come last."""

    @abstractmethod
    def read(self, source: Source, schemas: Schemas) -> list[Call]:
        """The next call, or the next list of calls. Raises `Unfinished` or `Malformed`."""

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would write them."""

    @abstractmethod
    def rules(self, lark: Lark, schemas: Schemas, several: bool) -> tuple[str, str]:
        """The grammar of a turn's calls: up to the end of the first marker, and from there on."""


def as_object(arguments: Any) -> dict[str, Any]:
    """The history may hold a model's invalid JSON as a call's arguments."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
