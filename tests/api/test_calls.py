"""Tool calls in each format: read from text however it is split, and forced by a grammar."""

import json

import jsonschema
import pytest

from harness.checkpoints import tiny_checkpoint
from harness.tokenizers import CHATML, byte_level_tokenizer
from sameseed import LLM
from sameseed.core.messages import Request
from sameseed.frontend.chat.calls import CallReader
from sameseed.frontend.chat.formats import HERMES, LLAMA3, MISTRAL
from tests.api.client import user
from tests.support.models import END, SCHEMAS, closed, tools

ROLL = '{"name": "roll", "arguments": {"sides": 6}}'
TRICKY = r'{"city": "\"}}</tool_call>"}'
QUOTED = r'{"city": "<tool_call>{\"name\": \"roll\"}</tool_call><tool_call> \\"}'
SIX = ("roll", '{"sides": 6}')
TEXTS = [
    (HERMES, "a < b <tool_ca", None, []),
    (
        HERMES,
        f"Sure.\n<tool_call>\n{ROLL}\n</tool_call>\n<tool_call>{ROLL}</tool_call>",
        "Sure.",
        [SIX, SIX],
    ),
    (
        HERMES,
        f'<tool_call>{{"name": "weather", "arguments": {TRICKY}}}</tool_call>\nDone',
        "Done",
        [("weather", TRICKY)],
    ),
    (HERMES, f'<tool_call>{ROLL}</tool_call> A 5" die.', 'A 5" die.', [SIX]),
    (HERMES, f"<tool_call>{ROLL}</tool_call> <tool_call>{ROLL}</tool_call>Done", "Done", [SIX, SIX]),
    (
        HERMES,
        f'<tool_call>{{"name": "weather", "arguments": {QUOTED}}}</tool_call> Done',
        "Done",
        [("weather", QUOTED)],
    ),
    (HERMES, f"<tool_call>\n{ROLL}", "", [SIX]),
    (HERMES, '<tool_call>{"name": "roll"}</tool_call>', "", [("roll", "{}")]),
    (HERMES, '<tool_call>{"name": "roll", "arguments": "{}"}</tool_call>', "", [("roll", "{}")]),
    (HERMES, '<tool_call>{"name": "roll", "arguments": null}</tool_call>', "", [("roll", "{}")]),
    (HERMES, '<tool_call>{"name": "roll", "arguments": "six"}</tool_call>', None, []),
    (HERMES, '<tool_call>{"name": "roll", "arguments": [6]}</tool_call>', None, []),
    (HERMES, '<tool_call>\n{"name": "roll", "argu', None, []),
    (HERMES, '<tool_call>{"name": "fly"}</tool_call> <tool_call>', None, []),
    (LLAMA3, ' <|python_tag|>{"name": "roll", "parameters": {"sides": 6}}', "", [SIX]),
    (LLAMA3, '{"type": "function", "name": "roll", "parameters": {"sides": 6}}\n', "", [SIX]),
    (LLAMA3, '{"name": "roll"}', None, []),
    (LLAMA3, f"Like this: {ROLL}", None, []),
    (MISTRAL, f"Sure. [TOOL_CALLS] [{ROLL}, {ROLL}]", "Sure.", [SIX, SIX]),
    (MISTRAL, "[TOOL_CALLS] []", None, []),
]


def read(form, chunks, delivered=""):
    reader = CallReader(form, SCHEMAS, Request(id="", prompt=(1,), seed=1, max_tokens=1), delivered)
    pushed = [reader.push(chunk, last=False) for chunk in chunks] + [reader.push("", last=True)]
    assert not reader.holding
    return "".join(text for text, _ in pushed), [call for _, calls in pushed for call in calls]


@pytest.mark.parametrize(("form", "text", "content", "calls"), TEXTS, ids=range(len(TEXTS)))
def test_any_split_reads_the_same(form, text, content, calls):
    whole = read(form, [text])
    assert whole[0] == (text if content is None else content)
    assert [(call.name, call.arguments) for call in whole[1]] == calls
    for chunks in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(form, chunks) == whole
    for cut in range(len(text)):
        assert read(form, [text[:cut]])[1] + read(form, list(text[cut:]), text[:cut])[1] == whole[1]


@pytest.mark.parametrize(
    ("teaches", "special", "opening", "id_length"),
    [
        ("<tool_call>", ("<tool_call>", "</tool_call>"), "<tool_call>", 29),
        ("<tool_call>", (), "<tool_call>", 29),
        ("<|start_header_id|> parameters", (), '{"name"', 29),
        ("[TOOL_CALLS]", ("[TOOL_CALLS]",), "[TOOL_CALLS]", 9),
    ],
    ids=["hermes, special", "hermes, spelled", "llama3", "mistral"],
)
def test_each_format_is_detected_and_enforced(tmp_path, teaches, special, opening, id_length):
    tokenizer = byte_level_tokenizer(special=special, chat_template=f"{{# tools {teaches} #}}{CHATML}")
    llm = LLM(tiny_checkpoint(tmp_path, tokenizer=tokenizer), max_slots=8)
    closers = {END: 100, tokenizer.convert_tokens_to_ids("]"): 100}  # or a random model goes on calling
    fields = {"tools": tools(strict=True), "seed": 1, "temperature": 5, "logit_bias": closers}
    answer = closed(answer={"type": "boolean"})
    wanted = {"type": "json_schema", "json_schema": {"schema": answer}}

    forced = llm.chat(user("Hi"), **fields, tool_choice="required", n=8)
    opened = llm.chat(user("Hi"), **fields, completion_token_ids=tokenizer.encode(opening))
    free = llm.chat(user("Hi"), **fields, response_format=wanted, n=32)
    answers = [reply for reply in free if not reply.tool_calls]
    assert 0 < len(answers) < len(free)
    for reply in answers:
        jsonschema.validate(json.loads(reply.text), answer)
    for reply in forced + opened + [reply for reply in free if reply.tool_calls]:
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            assert len(call.id) == id_length
    (prose,) = llm.chat(user("Hi"), **fields, min_tokens=4)
    assert (prose.tool_calls, prose.finish_reason) == ([], "stop")
