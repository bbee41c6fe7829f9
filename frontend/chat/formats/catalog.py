"""The tool formats, by the names that the setting `tool_format` takes."""

from dataclasses import replace

from sameseed.frontend.chat.formats.base import ToolFormat
from sameseed.frontend.chat.formats.json_calls import JsonCalls
from sameseed.frontend.chat.formats.laid_out import LaidOut
from sameseed.frontend.chat.formats.notations import GemmaObject, JsonObject, PythonKeywords, Tagged

HERMES = JsonCalls(marker="<tool_call>", end="</tool_call>", between="\n")
LLAMA3 = JsonCalls(
    marker="",
    optional_tag="<|python_tag|>",
    arguments_key="parameters",
    between="; ",
    parallel=False,
    end_tokens=("<|eom_id|>",),
)
PHI4 = LaidOut(
    marker="functools[",
    opening="functools[",
    calls=('{"name": "{name}", "arguments": {arguments}}', '{"name": "{name}", "parameters": {arguments}}'),
    notation=JsonObject(),
    between=", ",
    closing="]",
)

# Mistral's templates refuse any id but nine letters and digits.
MISTRAL = JsonCalls(marker="[TOOL_CALLS]", as_list=True, id_prefix="", id_length=9)
MISTRAL_ARGS = LaidOut(
    marker="[TOOL_CALLS]",
    calls=("[TOOL_CALLS]{name}[ARGS]{arguments}", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
    notation=JsonObject(),
    id_prefix="",
    id_length=9,
)

QWEN_XML = LaidOut(
    marker="<tool_call>",
    calls=("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",),
    notation=Tagged("<parameter={key}>\n{value}\n</parameter>\n", until="</function>"),
    between="\n",
)
GLM47 = LaidOut(
    marker="<tool_call>",
    calls=("<tool_call>{name}{arguments}</tool_call>",),
    notation=Tagged("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>", until="</tool_call>"),
    end_tokens=("<|observation|>",),
)
GLM45 = replace(
    GLM47,
    calls=("<tool_call>{name}\n{arguments}</tool_call>",),
    notation=Tagged("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n", until="</tool_call>"),
    between="\n",
)

HARMONY = LaidOut(
    marker="",
    calls=(
        " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name}<|constrain|>json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name} json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name}<|message|>{arguments}",
    ),
    notation=JsonObject(),
    parallel=False,
    answer_header="<|channel|>final<|message|>",
    end_tokens=("<|call|>",),
)
GEMMA4 = LaidOut(
    marker="<|tool_call>",
    calls=("<|tool_call>call:{name}{arguments}<tool_call|>",),
    notation=GemmaObject(),
    end_tokens=("<|tool_response>",),
)

DEEPSEEK_V31 = LaidOut(
    marker="<｜tool▁calls▁begin｜>",
    opening="<｜tool▁calls▁begin｜>",
    calls=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",),
    notation=JsonObject(),
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    calls=(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    ),
    between="\n",
)


def _dsml(block: str, space: str = "") -> LaidOut:
    """DeepSeek's markup from V3.2 on. Its versions differ in how they spell the tags."""
    tag = f"｜DSML｜{space}"
    parameter = f'<{tag}parameter name="{{key}}" string="{{is_string}}">{{value}}</{tag}parameter>\n'
    return LaidOut(
        marker=f"<{tag}{block}>",
        opening=f"\n\n<{tag}{block}>\n",
        calls=(f'<{tag}invoke name="{{name}}">\n{{arguments}}</{tag}invoke>\n',),
        notation=Tagged(parameter, until=f"</{tag}invoke>"),
        closing=f"</{tag}{block}>",
    )


PYTHONIC = LaidOut(
    marker="", opening="[", calls=("{name}{arguments}",), notation=PythonKeywords(), between=", ", closing="]"
)
LFM2 = replace(
    PYTHONIC, marker="<|tool_call_start|>", opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"
)
OLMO3 = replace(
    PYTHONIC, marker="<function_calls>", opening="<function_calls>", between="\n", closing="</function_calls>"
)

FORMATS: dict[str, ToolFormat] = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
    "qwen_xml": QWEN_XML,
    "harmony": HARMONY,
    "gemma4": GEMMA4,
    "glm45": GLM45,
    "glm47": GLM47,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", space=" "),
    "phi4": PHI4,
    "pythonic": PYTHONIC,
    "lfm2": LFM2,
    "olmo3": OLMO3,
}
