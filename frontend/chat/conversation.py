"""OpenAI's chat types. Messages and calls accept extra keys, since clients send our replies back."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import excerpt

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# OpenAI's system, developer, user, assistant and tool, or any other that the chat template renders.
Role = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_-]*$", max_length=64)]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class Part(Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct, frozen=True):
    function: CalledFunction
    id: str | None = None


class Message(Struct, frozen=True):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None  # the older form of one call

    @property
    def calls(self) -> list[PastCall]:
        return self.tool_calls or ([PastCall(self.function_call)] if self.function_call else [])


class Function(Struct, frozen=True, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class Named(Struct, frozen=True):
    name: ToolName


class NamedChoice(Struct, frozen=True):
    function: Named
    type: Literal["function"] = "function"


class Conversation(Struct, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Annotated[list[Tool], Meta(max_length=1024)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, str]] = []

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def opening_digest(self) -> bytes:
        """A hash of the messages up to the user's first, which every later turn repeats."""
        first = next((index for index, each in enumerate(self.messages) if each.role == "user"), 0)
        texts = [text_of(each.content) for each in self.messages[: first + 1]]
        return hashlib.sha256(msgspec.json.encode(texts)).digest()

    def callable_functions(self) -> list[Function]:
        """The functions that the reply may call."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise RequestError("tools has two functions with one name.", "tools")
        if isinstance(self.tool_choice, NamedChoice):
            if (name := self.tool_choice.function.name) not in functions:
                raise RequestError(
                    f"tool_choice names {excerpt(name)}, which is not in tools.", "tool_choice"
                )
            return [functions[name]]
        if self.must_call and not functions:
            raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
        return [] if self.tool_choice == "none" else list(functions.values())


def text_of(content: str | list[Part] | None, field: str = "messages") -> str:
    """A message's content as one string, with a line break between its parts."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_text_of_part(part, field) for part in content)


def _text_of_part(part: Part, field: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(f"{field} has a part of type {excerpt(part.type)}; only text is supported.", field)
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise RequestError(f"{field} has a text part without its text.", field)
    return text
