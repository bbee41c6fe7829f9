"""A reply's tool calls, taken out of its text as it arrives, and given their ids."""

import string
from typing import NamedTuple

from msgspec import Struct

from sameseed.core import seeds
from sameseed.core.messages import Finish, Request
from sameseed.frontend.chat.finder import CallFinder, Stretch
from sameseed.frontend.chat.formats import Call, ToolFormat
from sameseed.frontend.chat.formats.base import Schemas

_ID_CHARACTERS = string.ascii_letters + string.digits


class ToolCall(Struct, frozen=True):
    index: int
    id: str
    name: str
    arguments: str  # JSON: as the model wrote it, if its format has JSON


class ReplyParts(NamedTuple):
    text: str
    reasoning: str
    calls: list[ToolCall]


class CallReader:
    """Calls count in the answer, and at the very end of reasoning that the model forgot to close."""

    def __init__(self, tool_format: ToolFormat, schemas: Schemas, request: Request) -> None:
        self._format, self._request = tool_format, request
        self._answer, self._reasoning = CallFinder(tool_format, schemas), CallFinder(tool_format, schemas)
        self._drafted: list[Stretch] = []  # the calls with which the reasoning ends so far
        self._whole = 0  # calls read to their end
        self.count = 0  # calls returned

    @property
    def holding(self) -> bool:
        """Whether some text may yet turn out to be part of a call."""
        return self._answer.holding or self._reasoning.holding or bool(self._drafted)

    def push(self, text: str, reasoning: str, in_reasoning: bool, finish: Finish | None) -> ReplyParts:
        """After a finish for `length`, more may be pushed: that is how a reply is continued."""
        stopped, cut = (finish is not None and finish.reason == reason for reason in ("stop", "length"))
        stretches = self._answer.push(text, stopped) + (self._answer.cut() if cut else [])
        if self._format.marker:
            thought = self._reasoning.push(reasoning, stopped or not in_reasoning)
            reasoning = self._without_drafts(thought + (self._reasoning.cut() if cut else []), in_reasoning)
        if stopped:
            stretches, self._drafted = self._drafted + stretches, []
        calls = [call for stretch in stretches for call in stretch.calls or ()]
        first, self._whole = self._whole, self._whole + len(calls)
        calls += self._answer.nearly_whole() if cut else []
        new = [self._number(call) for index, call in enumerate(calls, first) if index >= self.count]
        return ReplyParts("".join(each.text for each in stretches if each.calls is None), reasoning, new)

    def _without_drafts(self, stretches: list[Stretch], in_reasoning: bool) -> str:
        """A call that is followed by more reasoning, or by its end marker, was only part of the reasoning."""
        released: list[Stretch] = []
        for stretch in stretches:
            self._drafted.append(stretch)
            if stretch.calls is None:
                released, self._drafted = released + self._drafted, []
        if not in_reasoning:
            released, self._drafted = released + self._drafted, []
        return "".join(stretch.text for stretch in released)

    def _number(self, call: Call) -> ToolCall:
        index, self.count = self.count, self.count + 1
        number = seeds.derive(self._request.seed, self._request.prompt, index)
        return ToolCall(
            index, self._format.id_prefix + letters_and_digits(number, self._format.id_length), *call
        )


def letters_and_digits(number: int, length: int) -> str:
    base = len(_ID_CHARACTERS)
    return "".join(_ID_CHARACTERS[number // base**place % base] for place in range(length))
