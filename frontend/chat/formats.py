"""The ways in which model families write a tool call."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a `name` and its arguments, between `start` and `end`."""

    start: str
    end: str
    arguments_key: str
    several: Literal["repeated", "array", "never"]
    start_pattern: str  # captures the marker as `start`, and as `lead` any of the call's JSON that it reads
    end_pattern: str | None = None  # None if the calls run to the end of the reply
    id_prefix: str = "call_"
    id_length: int = 24


_STRING = r'"(?:[^"\\\n]|\\.)*"'
# An argument may quote the end marker. A real one has only closed JSON strings before it, or is beside a
# raw line break or the end of the reply, where no JSON string can be open.
_AFTER_WHOLE_STRINGS = rf'(?<=<tool_call>\s*\{{\s*{_STRING}(?:{_STRING}|[^"])*</tool_call>)'
_OUTSIDE_JSON = r"(?<=\n</tool_call>)|(?=\n|\Z)"

HERMES = ToolFormat(
    start="<tool_call>",
    end="</tool_call>",
    arguments_key="arguments",
    several="repeated",
    start_pattern=r"(?P<start>\s*<tool_call>)",
    end_pattern=rf"(?P<end></tool_call>(?:{_OUTSIDE_JSON}|{_AFTER_WHOLE_STRINGS})\s*)",
)
LLAMA3 = ToolFormat(
    start="",
    end="",
    arguments_key="parameters",
    several="never",
    start_pattern=r'\A(?P<start>\s*(?:<\|python_tag\|>)?)(?P<lead>\{\s*"(?:name|type)")',
)
MISTRAL = ToolFormat(
    start="[TOOL_CALLS]",
    end="",
    arguments_key="arguments",
    several="array",
    start_pattern=r"(?P<start>\s*\[TOOL_CALLS\])",
    id_prefix="",  # Mistral's templates refuse any id but nine letters and digits
    id_length=9,
)

FORMATS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}


def detect_format(template: str) -> ToolFormat | None:
    """The format that a chat template teaches its model, if it is one of ours."""
    if "[TOOL_CALLS]" in template:
        return None if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if "<|start_header_id|>" in template and "parameters" in template:
        return LLAMA3
    return None
