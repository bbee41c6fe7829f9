"""Messages as chat templates take them, and repairs for the templates that drop or refuse some of them."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import msgspec

from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.calls import letters_and_digits
from sameseed.frontend.chat.conversation import Message, PastCall, text_of
from sameseed.frontend.chat.formats import ToolFormat
from sameseed.frontend.chat.formats.base import as_object

History = list[Json]
Repair = Callable[[History], History]  # it leaves its argument as it is

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


def as_history(messages: Iterable[Message], field: str) -> History:
    return [_plain(message, field) for message in messages]


def repaired(history: History, repairs: Iterable[Repair]) -> History:
    for repair in repairs:
        history = repair(history)
    return history


def arguments_as_strings(history: History) -> History:
    return with_arguments(history, lambda value: value if isinstance(value, str) else _dump(value))


def arguments_as_objects(history: History) -> History:
    return with_arguments(history, as_object)


def short_ids(history: History) -> History:
    """Nine letters and digits, which Mistral's templates insist on."""

    def short(given: str | None) -> str:
        if re.fullmatch("[a-zA-Z0-9]{9}", given := given or ""):
            return given
        return letters_and_digits(int.from_bytes(hashlib.sha256(given.encode()).digest()), 9)

    history = _with_calls(history, lambda call: call | {"id": short(call["id"])})
    return [
        each | {"tool_call_id": short(each.get("tool_call_id"))} if each["role"] == "tool" else each
        for each in history
    ]


def one_call_a_turn(history: History) -> History:
    """Each call gets a message of its own, and its result follows it."""
    turns: History = []
    waiting: dict[int, Json] = {}  # the calls of the latest turn that have had no result
    speaker: Json = {}

    def write(index: int) -> None:
        nonlocal speaker
        turns.append(speaker | {"tool_calls": [waiting.pop(index)]})
        speaker = {"role": "assistant", "content": ""}

    by_id: dict[str | None, int] = {}
    for message in [*history, {"role": "end"}]:
        if message["role"] == "tool" and waiting:
            index = by_id.get(message.get("tool_call_id"), -1)
            write(index if index in waiting else next(iter(waiting)))
        while waiting and message["role"] != "tool":
            write(next(iter(waiting)))
        if calls := message.get("tool_calls"):
            speaker, waiting = message, dict(enumerate(calls))
            by_id = {call["id"]: index for index, call in reversed(waiting.items())}
        else:
            turns.append(message)
    return turns[:-1]


def text_before_calls(history: History) -> History:
    """What the assistant said with its calls becomes a message of its own."""
    turns: History = []
    for message in history:
        if message.get("tool_calls") and message["content"].strip():
            turns += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            turns.append(message)
    return turns


def one_first_system_message(history: History) -> History:
    count = _count_first_system_messages(history)
    return [_joined(history[:count]), *history[count:]] if count else history


def later_system_as_user(history: History) -> History:
    """It stays in its place. At the top it would change the prompt's start, and so miss the prefix cache."""
    count = _count_first_system_messages(history)
    return history[:count] + system_as_user(history[count:])


def system_as_user(history: History) -> History:
    return _as_user_turns(history, "system", "")


def results_as_user(history: History) -> History:
    return _as_user_turns(history, "tool", "The function returned: ")


def calls_as_text(tool_format: ToolFormat, history: History) -> History:
    turns = []
    for message in history:
        if calls := message.get("tool_calls"):
            written = tool_format.write(
                [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            )
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] += f"\n{written}"
        turns.append(message)
    return turns


def with_arguments(history: History, change: Callable[[Any], Any]) -> History:
    def changed(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return _with_calls(history, changed)


def _with_calls(history: History, change: Callable[[Json], Json]) -> History:
    return [
        each | {"tool_calls": list(map(change, each["tool_calls"]))} if "tool_calls" in each else each
        for each in history
    ]


def _as_user_turns(history: History, role: str, label: str) -> History:
    """They are merged with the user's messages beside them, since some templates need alternating roles."""
    turns: History = []
    for is_users, group in groupby(history, lambda message: message["role"] in ("user", role)):
        run = list(group)
        if is_users and any(message["role"] == role for message in run):
            said = [label * (each["role"] == role) + each["content"] for each in run]
            run = [{"role": "user", "content": "\n\n".join(said)}]
        turns += run
    return turns


def _count_first_system_messages(history: History) -> int:
    return next((index for index, each in enumerate(history) if each["role"] != "system"), len(history))


def _joined(messages: History) -> Json:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


def _plain(message: Message, field: str) -> Json:
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content, field),
        "name": message.name,
        **dict.fromkeys(REASONING_KEYS, message.reasoning or message.reasoning_content),
        "tool_calls": [_plain_call(call) for call in message.calls] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _plain_call(call: PastCall) -> Json:
    """Most templates want the arguments as an object, and OpenAI's API has them as a JSON string."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            arguments = call.function.arguments
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
