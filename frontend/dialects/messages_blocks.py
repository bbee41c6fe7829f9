"""The content blocks and tools of Anthropic's Messages API.

Extra keys are tolerated, since clients add `cache_control` and the like, and send our blocks back.
"""

import base64
import hashlib
from typing import Any, Literal, NoReturn

from msgspec import Struct

from sameseed.frontend.body.wire import encode, excerpt
from sameseed.frontend.chat.conversation import Function, ToolName

_HOLDS_TEXT = "text:"


class ToolDefinition(Struct, frozen=True):
    name: ToolName = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            raise ValueError(f"{excerpt(self.type)} is one of Anthropic's own tools, which this server lacks")
        if not self.name:
            raise ValueError("A tool needs a name")

    def function(self) -> Function:
        description = self.description
        if self.input_examples:
            description = (
                f"{description or ''}\nExample inputs: {encode(self.input_examples).decode()}".lstrip()
            )
        return Function(self.name, description, self.input_schema, self.strict)


class Text(Struct, frozen=True, tag="text"):
    text: str


class Image(Text, frozen=True, tag="image"):
    """It is declared only to be refused in plain words."""

    text: str = ""

    def __post_init__(self) -> NoReturn:
        raise ValueError("An image is not supported, since this server handles text only")


class TextSource(Struct, frozen=True):
    type: str
    data: str = ""

    def __post_init__(self) -> None:
        if self.type != "text":
            raise ValueError("A document's source must be of type text, since this server handles text only")


class Document(Struct, frozen=True, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class FoundTool(Struct, frozen=True, tag="tool_reference"):
    """The result of a search for tools. The model sees every tool anyway, deferred or not."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class Thinking(Struct, frozen=True, tag="thinking"):
    thinking: str
    signature: str = ""

    def __post_init__(self) -> None:
        self.reasoning()  # so that the error for a damaged signature names this block

    @classmethod
    def signed(cls, reasoning: str, hidden: bool) -> "Thinking":
        """Hidden reasoning travels in the signature, so that the model gets it back in the next turn."""
        if hidden:
            return cls("", _HOLDS_TEXT + base64.b64encode(reasoning.encode()).decode())
        return cls(reasoning, hashlib.sha256(reasoning.encode()).hexdigest())

    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_HOLDS_TEXT):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_HOLDS_TEXT), validate=True).decode()
        except ValueError:
            raise ValueError("The signature is damaged") from None


class RedactedThinking(Struct, frozen=True, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUse(Struct, frozen=True, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Document | FoundTool | Image] | None = None
    is_error: bool | None = None

    @property
    def text(self) -> str:
        """Chat templates have no flag for an error, so it is said in words."""
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(block.text for block in content)
        return f"Error: {text}" if self.is_error else text


class ToolByName(Struct, frozen=True, tag="tool_reference"):
    name: str


class ToolByValue(Struct, frozen=True, tag="tool_definition"):
    definition: ToolDefinition


class ToolAddition(Struct, frozen=True, tag="tool_addition"):
    tool: ToolByName | ToolByValue


class ToolRemoval(Struct, frozen=True, tag="tool_removal"):
    tool: ToolByName


Block = (
    Text | Document | Image | Thinking | RedactedThinking | ToolUse | ToolResult | ToolAddition | ToolRemoval
)
Role = Literal["system", "user", "assistant"]

BLOCKS_OF_ROLE: dict[Role, tuple[type[Block], ...]] = {
    "system": (Text, ToolAddition, ToolRemoval),
    "user": (Text, Document, ToolResult),
    "assistant": (Text, Thinking, RedactedThinking, ToolUse),
}
