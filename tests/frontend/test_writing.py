"""What the dialects write for a given engine output."""

import json

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.tokenizers import sentencepiece_tokenizer
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.messages import Finish, Logprob, Output
from sameseed.core.settings.configuration import make_settings
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import encode
from sameseed.frontend.dialects.completions import Completions
from sameseed.frontend.dialects.messages import Messages
from sameseed.frontend.dialects.responses import Responses
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.plan import make_plan
from sameseed.frontend.reply.answer import Answer
from tests.support.models import agent_tokenizer


def begin(folder, tokenizer, kind, body):
    path = str(tiny_checkpoint(folder, tokenizer=tokenizer))
    model = ServedModel(make_settings(model=path), open_checkpoint(path))
    dialect = kind(Fields(json.dumps(body).encode(), model.settings), model)
    plan = make_plan(dialect.query, None, model, "test")
    return dialect, Answer(plan, model.vocabulary), plan.requests[0]


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "prepended"),
    [(agent_tokenizer, "<|im_start|>The cat sat", 0), (sentencepiece_tokenizer, "The cat</s> sat", 2)],
    ids=["a typed special token", "an added BOS and space"],
)
def test_offsets_point_into_the_echoed_text(tmp_path, tokenizer, prompt, prepended):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    dialect, answer, request = begin(tmp_path, tokenizer(), Completions, body)
    scores = [Logprob(-1.0, 1, [])] * (len(request.prompt) - 1)
    answer.absorb([Output(id=request.id, prompt_logprobs=scores, finish=Finish("length"))])
    (choice,) = dialect.whole(answer)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    spans = [prompt[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    assert (choice["text"], "".join(spans)) == (prompt, prompt)
    assert spans[prepended:] == tokens[prepended:]


def streamed(folder, kind, body, reply):
    """The events of a reply that comes a token at a time, and then its whole body."""
    tokenizer = agent_tokenizer()
    dialect, answer, request = begin(folder, tokenizer, kind, body | {"stream": True})
    outputs = [Output(id=request.id, tokens=[token]) for token in tokenizer.encode(reply)]
    outputs.append(Output(id=request.id, tokens=[tokenizer.eos_token_id], finish=Finish("stop")))
    stream = b"".join(dialect.chunk(answer, *sent) for sent in answer.push(outputs)) + dialect.closing(answer)
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]
    return events, encode(dialect.whole(answer))


def test_text_after_a_call_is_streamed_before_the_calls_item(tmp_path):
    body = {"input": "Hi", "tools": [{"type": "function", "name": "roll"}]}
    events, _ = streamed(tmp_path, Responses, body, 'One.\n<tool_call>\n{"name": "roll"}\n</tool_call>\nTwo.')
    deltas = [(event["output_index"], event["delta"]) for event in events if "delta" in event]
    assert deltas[-2:] == [(0, "Two."), (1, "{}")]
    assert "".join(text for _, text in deltas[:-1]) == "One.Two."


def test_a_message_has_its_text_before_its_call_and_is_one_line(tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "roll"}]}
    call = '<tool_call>\n{"name": "roll", "arguments": {\n "sides": 10000000000000000000001\n}}\n</tool_call>'
    events, whole = streamed(tmp_path, Messages, body, f"One.\n{call}\nTwo.")
    *texts, arguments = [event for event in events if event["type"] == "content_block_delta"]
    text, use = json.loads(whole)["content"]
    assert "".join(event["delta"]["text"] for event in texts) == text["text"] == "One.Two."
    assert json.loads(arguments["delta"]["partial_json"]) == use["input"] == {"sides": 10**22 + 1}
    assert (texts[-1]["index"], arguments["index"], whole.count(b"\n")) == (0, 1, 0)


@pytest.mark.parametrize("thinking", [{"type": "adaptive"}, {"type": "enabled", "budget_tokens": 31999}])
def test_a_model_that_cannot_reason_accepts_anthropics_thinking(tmp_path, thinking):
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "thinking": thinking,
        "output_config": {"effort": "max"},
    }
    assert begin(tmp_path, sentencepiece_tokenizer(), Messages, body)[2].reasoning is None
