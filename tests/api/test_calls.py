"""Tool calls from a tiny model that carries a real chat template."""

import json

import jsonschema
import pytest

from harness.checkpoints import tiny_checkpoint
from sameseed import LLM
from tests.api.client import user
from tests.support.chats import family_tokenizer, real_template
from tests.support.models import END, SCHEMAS, closed, tools


@pytest.mark.parametrize(
    ("template", "opening", "id_length"),
    [
        ("qwen2_5", "<tool_call>", 29),
        ("qwen3_coder", "<tool_call>", 29),
        ("llama3_2", "<|python_tag|>{", 29),
        ("mistral_medium_3_5", "[TOOL_CALLS]", 9),
        ("gemma4_v10", "<|tool_call>", 29),
        ("gptoss", "<|channel|>commentary", 29),
    ],
)
def test_each_format_is_detected_and_enforced(tmp_path, template, opening, id_length):
    tokenizer = family_tokenizer(chat_template=real_template(template))
    llm = LLM(tiny_checkpoint(tmp_path, tokenizer=tokenizer, max_position_embeddings=2048), max_slots=8)
    fields = {"tools": tools(strict=True), "seed": 1, "temperature": 5, "reasoning_effort": "none"}
    fields["logit_bias"] = {END: 100}  # or a random model goes on calling
    answer = closed(answer={"type": "boolean"})
    wanted = {"type": "json_schema", "json_schema": {"schema": answer}}

    forced = llm.chat(user("Hi"), **fields, tool_choice="required", n=4)
    opened = llm.chat(user("Hi"), **fields, completion_token_ids=tokenizer.encode(opening))
    free = llm.chat(user("Hi"), **fields, response_format=wanted, n=16)
    answers = [reply for reply in free if not reply.tool_calls]
    assert 0 < len(answers) < len(free)
    for reply in answers:
        jsonschema.validate(json.loads(reply.text), answer)
    for reply in forced + opened + [reply for reply in free if reply.tool_calls]:
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            assert len(call.id) == id_length
