"""`logprobs_mode`, on a model with drafts and a watermark, against transformers' logits processors."""

import math

import pytest
import torch
import transformers

from sameseed import LLM, RequestError, SetupError
from tests.api.client import CHAT, Client, user
from tests.api.tiny.conftest import KEY
from tests.support.models import END
from tests.support.reference import reference

PROCESSED = {"logprobs_mode": "processed_logprobs"}
PROMPT, BIAS = [70, 71, 72, 70, 71], {70: 7.0, 71: 7.0, 72: 6.0, END: 9.0}
EVERY_CONTROL = {
    "logit_bias": BIAS | {73: -100},
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.05,
    "presence_penalty": 0.2,
    "temperature": 1.3,
    "top_k": 12,
    "top_p": 0.97,
    "min_p": 0.01,
    "min_tokens": 30,
    "max_tokens": 30,
}


def by_transformers(logits, reply):
    def penalise_counts(_, scores):
        counts = torch.tensor(reply, dtype=torch.int64).bincount(minlength=len(logits))
        return scores - 0.05 * counts - 0.2 * (counts > 0)

    steps = [
        transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in BIAS.items()]),
        transformers.RepetitionPenaltyLogitsProcessor(1.1),
        penalise_counts,
        transformers.SuppressTokensLogitsProcessor([73, END]),
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.97),
        transformers.MinPLogitsWarper(0.01),
    ]
    scores = logits[None]
    for step in steps:
        scores = step(torch.tensor([PROMPT + reply]), scores)
    return scores[0].log_softmax(0)


def test_they_are_those_of_transformers_and_change_nothing_else(llm, settings, local_server):
    fields = EVERY_CONTROL | {"seed": 1, "logprobs": 20, "prompt_logprobs": 2}
    (raw,), (reply,) = llm.generate(PROMPT, **fields), llm.generate(PROMPT, **fields, **PROCESSED)
    assert (reply.token_ids, reply.prompt_logprobs) == (raw.token_ids, raw.prompt_logprobs)
    assert llm.generate(PROMPT, **fields, logprobs_mode="raw_logprobs") == [raw]
    with torch.no_grad():
        logits = reference(settings["model"])(torch.tensor([PROMPT + reply.token_ids])).logits[0]
    for at, (token, logprob) in enumerate(zip(reply.token_ids, reply.logprobs, strict=True)):
        expected = by_transformers(logits[len(PROMPT) + at - 1], reply.token_ids[:at])
        possible = expected.argsort(descending=True)[: expected.isfinite().sum()].tolist()
        assert logprob.top == [(each, pytest.approx(expected[each].item(), abs=3e-4)) for each in possible]
        assert logprob.top[logprob.rank - 1] == (token, logprob.value)

    served = Client(local_server.url, KEY).complete(PROMPT, **fields, **PROCESSED)
    assert served.logprobs["token_logprobs"] == [logprob.value for logprob in reply.logprobs]
    assert served.details["watermarked"]
    assert served.usage["completion_tokens_details"]["accepted_prediction_tokens"]


def test_a_grammar_leaves_all_the_probability_to_what_it_allows(llm, tokenizer):
    fields = {"structured_outputs": {"regex": "[0-2]{4}"}, "seed": 1, "logprobs": 20}
    (reply,) = llm.generate("Hi", **fields, **PROCESSED)
    assert set(tokenizer.decode([token for token, _ in reply.logprobs[0].top])) == set("012")
    for logprob in reply.logprobs:
        assert sum(math.exp(value) for _, value in logprob.top) == pytest.approx(1)


def test_forced_and_greedy_tokens_are_certain(llm, tokenizer, local_server):
    opening, closing = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    fields = {"logprobs": True, "top_logprobs": 3, "seed": 1, "max_tokens": 6, **PROCESSED}
    (capped,) = llm.chat(user("Hi"), **fields, completion_token_ids=[opening], reasoning_max_tokens=2)
    forced = capped.logprobs[capped.token_ids.index(closing)]
    assert capped.reasoning_capped
    assert (forced.value, forced.rank, forced.top) == (0, 1, [(closing, 0)])
    assert capped.logprobs[0].value < 0

    greedy = Client(local_server.url, KEY, stream=True).chat(**fields, temperature=0).logprobs["content"]
    assert [[other["logprob"] for other in entry["top_logprobs"]] for entry in greedy] == [[0]] * 6


def test_the_setting_is_a_default_and_part_of_the_fingerprint(llm, settings):
    trainers, fields = LLM(**settings, **PROCESSED), {"seed": 1, "max_tokens": 4, "top_k": 3, "logprobs": 5}

    def logprobs(model, **mode):
        return model.generate("Hi", **fields, **mode)[0].logprobs

    assert logprobs(trainers) == logprobs(llm, **PROCESSED) != logprobs(llm)
    assert logprobs(trainers, logprobs_mode="raw_logprobs") == logprobs(llm)
    assert trainers.system_fingerprint != llm.system_fingerprint
    with pytest.raises(SetupError, match="logprobs_mode is a setting of its own"):
        LLM(**settings, request_defaults=PROCESSED)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_the_other_modes_of_vllm_are_refused_by_name(llm, settings, local_server, mode):
    with pytest.raises(SetupError, match=f"logprobs_mode must be one of .*, not '{mode}'"):
        LLM(**settings, logprobs_mode=mode)
    with pytest.raises(RequestError, match=f"logprobs_mode.*{mode}"):
        llm.generate("Hi", logprobs_mode=mode)
    refusal = Client(local_server.url, KEY).refusal(CHAT, {"messages": user("Hi"), "logprobs_mode": mode})
    assert refusal["param"] == "logprobs_mode"
