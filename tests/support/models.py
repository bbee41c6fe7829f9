"""A tokenizer whose template has reasoning and tools, and the tools that the tests offer."""

from harness.tokenizers import byte_level_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)
END = 2


def agent_tokenizer():
    return byte_level_tokenizer(
        added=("<think>", "</think>", "<tool_call>", "</tool_call>"), chat_template=TEMPLATE
    )


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WEATHER = closed(city={"$ref": "#/$defs/city"}, metric={"type": "boolean"}) | {
    "$defs": {"city": {"enum": ["Paris", "第五项", "</tool_call>"]}}
}
SCHEMAS = {"weather": WEATHER, "roll": closed(sides={"type": "integer", "minimum": 2, "maximum": 20})}


def tools(**extra):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema} | extra}
        for name, schema in SCHEMAS.items()
    ]
