"""What a chat template does, as found at the start by rendering samples with it."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import msgspec

from sameseed.core.tokens.markers import KNOWN_MARKERS
from sameseed.core.tokens.phrases import shared_length
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat import history
from sameseed.frontend.chat.conversation import Effort
from sameseed.frontend.chat.finder import CallFinder
from sameseed.frontend.chat.formats import FORMATS, HERMES, ToolFormat
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.history import REASONING_KEYS, History, Repair, repaired
from sameseed.frontend.chat.skeleton import Skeleton

_NAME, _ARGUMENTS = "weather4711", {"city": "Paris", "days": 3}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city", "days"],
}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A forecast", "parameters": _PARAMETERS}}
]
_SYSTEM, _USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "4711"}
_ANSWER = {"role": "assistant", "content": "4712"}
_THOUGHT = dict.fromkeys(REASONING_KEYS, "Hmm")
_ANY_MARKER = "|".join(re.escape(marker) for start, end, *_ in KNOWN_MARKERS for marker in (start, end))


def _exchange(*ids: str, arguments: Any = _ARGUMENTS, **more: str) -> History:
    """A question, the assistant's calls, and their results."""
    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "content": "Sun", "tool_call_id": each} for each in ids]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls} | more, *results]


_CALL = _exchange("abcdefghi")
# Each repair, and a history that needs it if the template drops or refuses any of that.
_REPAIRS: list[tuple[Repair, History]] = [
    (history.system_as_user, [_SYSTEM, _USER]),
    (
        history.system_as_user,
        [_SYSTEM, *_CALL],
    ),  # Mistral's older ones show it only with a final user message
    (history.one_first_system_message, [_SYSTEM, _SYSTEM, _USER]),
    (history.later_system_as_user, [_USER, _SYSTEM, _ANSWER, _SYSTEM, *_CALL, _SYSTEM]),
    (history.one_call_a_turn, _exchange("abcdefghi", "abcdefghj")),
    (history.text_before_calls, [*_exchange("abcdefghi", content="Wait", **_THOUGHT), _ANSWER, _USER]),
    (history.arguments_as_objects, _exchange("abcdefghi", arguments="{broken")),
    (history.short_ids, _exchange("call_1")),
]


class Traits:
    def __init__(self, render: Callable[..., str], chosen_format: ToolFormat | None) -> None:
        """`render` takes a history, tools or None, and the template's variables."""
        self._render = render
        self.shows_messages = _USER["content"] in self._try([_USER])
        self.lists_tools = _NAME in self._try([_USER], SAMPLE_TOOLS)
        self._tools = SAMPLE_TOOLS if self.lists_tools else None
        self.lists_tools_of_system_message = _NAME in self._try([_SYSTEM | {"tools": _NAME}, _USER])
        self.needs_tool_details = not self._try([_USER], [{"type": "function", "function": {"name": _NAME}}])
        self.efforts: list[Effort] = [
            each for each in get_args(Effort) if self._try([_USER], reasoning_effort=each)
        ]
        self.switch = "thinking" if self._heeds("thinking") and not self._heeds("enable_thinking") else None

        ways: list[list[Repair]] = [[], [history.arguments_as_strings]]
        for_calls = next((way for way in ways if self._shows(_CALL, way)), None)
        found = self._taught_format() if for_calls is None else self._written_format(for_calls)
        self.tool_format = chosen_format or found
        self.plans = self._find_plans(for_calls)

    def separator_after(self, end_marker: str) -> str:
        """The whitespace that the template writes between reasoning and an answer."""
        text = self._try([_USER, _ANSWER | _THOUGHT], add_generation_prompt=False, enable_thinking=True)
        found = re.search(rf"Hmm\s*{re.escape(end_marker)}(\s*){_ANSWER['content']}", text)
        return found[1] if found else ""

    def nearest_effort(self, wanted: Effort) -> Effort:
        """Of the efforts that the template takes, and the higher of two. Only `none` becomes `none`."""
        rank = get_args(Effort).index
        others = [each for each in reversed(self.efforts) if each != "none"] if wanted != "none" else []
        return min(others, key=lambda each: abs(rank(each) - rank(wanted)), default=wanted)

    def _find_plans(self, for_calls: list[Repair] | None) -> list[list[Repair]]:
        """The lists of repairs to try on a history: as few as can be, this template's, and the plainest."""
        calls_as_text = partial(history.calls_as_text, self.tool_format or HERMES)
        least: list[Repair] = []
        if for_calls is None:
            knows_tools = self.lists_tools or self.lists_tools_of_system_message
            has_results = knows_tools and self._shows(_CALL, [calls_as_text])
            least = [calls_as_text] if has_results else [calls_as_text, history.results_as_user]
        needed = least + (for_calls or [])
        for repair, sample in _REPAIRS:
            if not self._shows(sample, needed) and self._shows(sample, [*needed, repair]):
                needed.append(repair)
        return [least, needed, [calls_as_text, history.results_as_user, history.system_as_user]]

    def _written_format(self, repairs: list[Repair]) -> ToolFormat | None:
        """The format that reads the sample call back, with nothing before it that would become content."""
        text = self._try(repaired(_CALL, repairs), self._tools)
        answered = self._try([_USER, _ANSWER, _USER], self._tools)
        # The turn starts where it differs from a plain answer, or at the start of the tag in which it does.
        turn_start = len(re.sub(r"[<\[][^<>\[\]]*$", "", text[: shared_length(text, answered)]))
        turn = re.sub(rf"^(\s|{_ANY_MARKER})*", "", text[turn_start:])
        readers = [each for each in FORMATS.values() if _reads_back(each, turn)]
        # Formats that differ only in whitespace read each other's calls.
        exact = [each for each in readers if each.write([(_NAME, _ARGUMENTS)]).strip() in turn]
        return next(iter(exact + readers), None)

    def _taught_format(self) -> ToolFormat | None:
        """Some templates show no past calls, but spell out the Hermes format where they list the tools."""
        lesson = r'<tool_call>\s*\{"name":[^\n]*"arguments":[^\n]*\}\s*</tool_call>'
        return HERMES if re.search(lesson, self._try([_USER], self._tools)) else None

    def _heeds(self, switch: str) -> bool:
        return self._try([_USER], None, **{switch: True}) != self._try([_USER], None, **{switch: False})

    def _shows(self, sample: History, repairs: list[Repair]) -> bool:
        skeleton = Skeleton(sample)
        return skeleton.first_lost(self._try(repaired(skeleton.history, repairs), self._tools)) is None

    def _try(self, messages: History, tools: list[Json] | None = None, **variables: Any) -> str:
        with suppress(Exception):  # a template is a program, and may raise anything
            return self._render(messages, tools, **{"add_generation_prompt": True} | variables)
        return ""


def _reads_back(tool_format: ToolFormat, turn: str) -> bool:
    stretches = CallFinder(tool_format, {_NAME: Schema.of_arguments(_PARAMETERS)}).push(turn, ended=True)
    calls = (stretches[0].calls if stretches else None) or []
    return [(call.name, msgspec.json.decode(call.arguments)) for call in calls] == [(_NAME, _ARGUMENTS)]
