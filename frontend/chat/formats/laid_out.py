"""Formats that are described by a layout: a call's fixed text, with places for its name and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sameseed.frontend.chat.formats.base import Call, Schemas, ToolFormat, as_object
from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.notations import Notation
from sameseed.frontend.chat.formats.source import Source

_ID = "[a-zA-Z0-9]{9}"  # the model's own, which is not used


@dataclass(frozen=True, kw_only=True)
class LaidOut(ToolFormat):
    """A turn is `opening`, one or more calls with `between` them, and `closing`."""

    calls: tuple[str, ...]  # each with {name}, perhaps {id}, and {arguments}. The first one is written.
    notation: Notation
    opening: str = ""

    @property
    def markup(self) -> str:
        return "".join([self.opening, *self.calls, self.notation.markup, self.closing])

    @property
    def last_tag(self) -> str:
        return (self.closing or _split(self.calls[0])[2]).rpartition("\n")[2]

    def read(self, source: Source, schemas: Schemas) -> list[Call]:
        readings = [partial(self._read_call, layout, source, schemas) for layout in self.calls]

        def read_next() -> Call | None:
            source.expect(self.between)
            return source.first_of(readings)

        def read_closing() -> Call | None:
            source.close(self.closing)
            return None

        source.expect(self.opening)
        calls = [source.first_of(readings)]
        while self.closing and (call := source.first_of([read_next, read_closing])):
            calls.append(call)
        return calls

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        before, middle, after = _split(self.calls[0])
        written = (
            before + name + middle + self.notation.write(as_object(given)) + after for name, given in calls
        )
        return self.opening + self.between.join(written) + self.closing

    def rules(self, lark: Lark, schemas: Schemas, several: bool) -> tuple[str, str]:
        arguments = {name: self.notation.rule(lark, schema) for name, schema in schemas.items()}
        first, later = [], []
        for before, middle, after in map(_split, self.calls):
            after_name, *after_id = middle.split("{id}")
            own_id = [f"/{_ID}/ {lark.markup(text)}" for text in after_id]
            rest = lark.choice(
                " ".join([lark.filled("", name, after_name), *own_id, rule, lark.markup(after)])
                for name, rule in arguments.items()
            )
            head = self.opening + before
            first.append(f"{lark.markup(head[self._marker_end :])} {rest}")
            later.append(f"{lark.markup(self.between + before)} {rest}")
        more = f"{lark.choice(later)}*" if several else ""
        if self.between.isspace() and not self.closing:
            more += f" {lark.markup(self.between)}?"  # some models write it after the last call too
        marker = lark.markup((self.opening + self.calls[0])[: self._marker_end])
        return marker, f"{lark.choice(first)} {more} {lark.markup(self.closing)}"

    @property
    def _marker_end(self) -> int:
        return (self.opening + self.calls[0]).index(self.marker) + len(self.marker)

    def _read_call(self, layout: str, source: Source, schemas: Schemas) -> Call:
        before, middle, after = _split(layout)
        after_name, *after_id = middle.split("{id}")
        source.expect(before)
        name = source.name(schemas)
        source.expect(after_name)
        for text in after_id:
            source.word(r"\w+")
            source.expect(text)
        arguments = self.notation.read(source, schemas[name])
        source.close(after)
        return Call(name, arguments)


def _split(layout: str) -> list[str]:
    """The text before the name, between it and the arguments, and after them."""
    return re.split(r"\{(?:name|arguments)\}", layout)
