"""The body of Anthropic's /v1/messages, as a conversation."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import excerpt
from sameseed.frontend.chat.conversation import (
    CalledFunction,
    Effort,
    Message,
    Named,
    NamedChoice,
    PastCall,
    Tool,
    ToolName,
)
from sameseed.frontend.dialects.messages_blocks import (
    BLOCKS_OF_ROLE,
    Block,
    Document,
    Role,
    Text,
    Thinking,
    ToolAddition,
    ToolByName,
    ToolByValue,
    ToolDefinition,
    ToolRemoval,
    ToolResult,
    ToolUse,
)
from sameseed.frontend.planning.query import Count

# Claude Code starts its system prompt with this line. It varies, and so would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MAX_TOOLS = 1024


class OutputFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class TurnConfig(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None


class OutputConfig(TurnConfig, frozen=True):
    format: OutputFormat | None = None
    task_budget: dict[str, Any] | None = None  # only a hint, even to Anthropic's models


class ThinkingConfig(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    block_binding: dict[str, Any] | None = None  # we accept a thinking block in any conversation


class ToolChoice(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["auto", "any", "none", "tool"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | NamedChoice:
        if (self.type == "tool") != (self.name is not None):
            raise RequestError("tool_choice needs a name if its type is tool, and only then.", "tool_choice")
        if self.name is not None:
            return NamedChoice(Named(self.name))
        return "required" if self.type == "any" else self.type


class Turn(Struct, frozen=True):
    role: Role
    content: str | list[Block] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def __post_init__(self) -> None:
        for block in self.blocks:
            if not isinstance(block, BLOCKS_OF_ROLE[self.role]):
                raise ValueError(f"A {block.__struct_config__.tag} block cannot have the role {self.role}")

    @property
    def blocks(self) -> list[Block]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


class MessagesBody(Struct, frozen=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Text] = []
    tools: Annotated[list[ToolDefinition], Meta(max_length=_MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: dict[str, Any] | None = None  # it permits clearing old blocks, and we clear none

    def conversation_fields(self) -> dict[str, Any]:
        return {
            "messages": self._messages(),
            "tools": self._tools(),
            "tool_choice": self.tool_choice.for_chat(),
        }

    def effort(self) -> Effort | None:
        """The chat route's `reasoning_effort`. None leaves it to the model; Anthropic's default is high."""
        if self.thinking and self.thinking.type in ("disabled", "between_tools"):
            return "none"
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        return efforts[-1] if efforts else "high" if self.thinking else None

    def _messages(self) -> list[Message]:
        last_user = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        turns = [Turn("system", self.system if isinstance(self.system, str) else [*self.system])] + [
            turn
            for at, turn in enumerate(self.messages)
            if turn.clear_at != "next_user_message" or at >= last_user
        ]
        messages: list[Message] = []
        for role, neighbours in groupby(turns, lambda turn: turn.role):
            messages += _as_messages(role, [block for turn in neighbours for block in turn.blocks])
        if messages[-1:] == [Message("assistant", "")]:  # there is nothing to continue
            messages.pop()
        if not messages:
            raise RequestError("messages has no content.", "messages")
        return messages

    def _tools(self) -> list[Tool]:
        """Those that are on offer at the conversation's end, since a chat template takes one list."""
        known = {tool.name: tool for tool in self.tools}
        if len(known) < len(self.tools):
            raise RequestError("tools has two tools with one name.", "tools")
        removed: set[str] = set()
        for block in (block for turn in self.messages for block in turn.blocks):
            match block:
                case ToolAddition(ToolByValue(definition)):
                    known[definition.name] = definition
                    removed.discard(definition.name)
                case ToolAddition(ToolByName(name)) | ToolRemoval(ToolByName(name)) if name not in known:
                    raise RequestError(
                        f"messages refers to {excerpt(name)}, which is not in tools.", "messages"
                    )
                case ToolAddition(ToolByName(name)):
                    removed.discard(name)
                case ToolRemoval(ToolByName(name)):
                    removed.add(name)
        if len(known) > _MAX_TOOLS:
            raise RequestError(f"tools and messages define more than {_MAX_TOOLS} tools.", "tools")
        return [Tool(tool.function()) for name, tool in known.items() if name not in removed]


def _as_messages(role: Role, blocks: list[Block]) -> Iterator[Message]:
    """One turn in the chat route's terms, where each tool result is a message of its own."""
    texts = [block.text for block in blocks if isinstance(block, Text | Document)]
    if role == "system":
        if text := "\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts))):
            yield Message(role, text)
    elif role == "user":
        results = [block for block in blocks if isinstance(block, ToolResult)]
        yield from (Message("tool", result.text, tool_call_id=result.tool_use_id) for result in results)
        if texts or not results:
            yield Message(role, "\n".join(texts))
    else:
        reasoning = "\n".join(block.reasoning() for block in blocks if isinstance(block, Thinking))
        calls = [_as_call(block) for block in blocks if isinstance(block, ToolUse)]
        yield Message(role, "\n".join(texts), reasoning=reasoning or None, tool_calls=calls or None)


def _as_call(block: ToolUse) -> PastCall:
    return PastCall(CalledFunction(block.name, block.input), block.id)
