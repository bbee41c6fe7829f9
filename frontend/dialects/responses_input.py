"""The body of OpenAI's /v1/responses, as a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.chat.conversation import (
    CalledFunction,
    Effort,
    Function,
    Message,
    Named,
    NamedChoice,
    Part,
    PastCall,
    Tool,
    ToolName,
    text_of,
)
from sameseed.frontend.dialects.openai import only_allowed
from sameseed.frontend.planning.query import NamedSchema, ResponseFormat, TopLogprobs

Summary = Literal["auto", "concise", "detailed"]


class Item(Struct, frozen=True):
    """Any input item. Extra keys are tolerated, since clients send our output items back."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class FlatTool(Struct, frozen=True, omit_defaults=True):
    type: Literal["function"]
    name: ToolName | None = None  # checked later, so that a built-in tool is refused for its type
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Function:
        if self.name is None:
            raise RequestError("A function in tools has no name.", "tools")
        return Function(self.name, self.description, self.parameters, self.strict)


class FlatChoice(Struct, frozen=True, tag="function"):
    name: ToolName


class AllowedTools(Struct, frozen=True, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[FlatChoice]


class FlatFormat(NamedSchema, frozen=True, omit_defaults=True, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    format: FlatFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: Summary | None = None  # the reasoning is returned whole
    generate_summary: Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Struct, frozen=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    tools: Annotated[list[FlatTool], Meta(max_length=1024)] = []
    tool_choice: Literal["none", "auto", "required"] | FlatChoice | AllowedTools = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    # `reasoning.encrypted_content` adds nothing, since reasoning is returned and accepted as plain text.
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    top_logprobs: TopLogprobs = 0
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, Any] = {}

    def conversation_fields(self) -> dict[str, Any]:
        tools, choice = [Tool(tool.function()) for tool in self.tools], self.tool_choice
        if isinstance(choice, AllowedTools):
            tools, choice = only_allowed(tools, [each.name for each in choice.tools]), choice.mode
        return {
            "messages": self._messages(),
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else NamedChoice(Named(choice.name)),
            "reasoning_effort": self.reasoning.effort,
        }

    def option_fields(self) -> dict[str, Any]:
        wanted = self.text.format
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return {
            "response_format": wanted
            and ResponseFormat(wanted.type, NamedSchema(wanted.schema, strict=wanted.strict)),
            "logprobs": self.top_logprobs if has_logprobs else None,
        }

    def _messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in self._items():
            message = _message(item)
            if messages and _same_turn(messages[-1], message):
                message = _merged(messages.pop(), message)
            messages.append(message)
        return messages

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        if self.reasoning.context != "current_turn":
            return self.input
        start = max((at for at, item in enumerate(self.input) if item.role == "user"), default=0)
        return [item for at, item in enumerate(self.input) if at >= start or item.type != "reasoning"]


def _message(item: Item) -> Message:
    match item:
        case Item(type="reasoning"):
            return Message(
                "assistant", reasoning="\n".join(part.text or "" for part in _reasoning_parts(item))
            )
        case Item(type="function_call", name=str(name)):
            return Message(
                "assistant", tool_calls=[PastCall(CalledFunction(name, item.arguments), item.call_id)]
            )
        case Item(type="function_call_output") if item.output is not None:
            return Message("tool", text_of(item.output, "input"), tool_call_id=item.call_id)
        case Item(type="message") if item.role is not None:
            return Message(item.role, text_of(item.content, "input"))
    missing = {"function_call": "name", "function_call_output": "output", "message": "role"}[item.type]
    raise RequestError(f"input has a {item.type} item without its {missing}.", "input")


def _reasoning_parts(item: Item) -> list[Part]:
    content = [Part("text", item.content)] if isinstance(item.content, str) else item.content
    return content or item.summary or []


def _same_turn(earlier: Message, later: Message) -> bool:
    """An assistant's turn arrives as several items: its reasoning, its text, and each call."""
    repeats = later.reasoning is not None or (earlier.content and later.content)
    return earlier.role == later.role == "assistant" and not repeats


def _merged(earlier: Message, later: Message) -> Message:
    calls = earlier.tool_calls or []
    calls += later.tool_calls or []
    return replace(earlier, content=earlier.content or later.content, tool_calls=calls)
