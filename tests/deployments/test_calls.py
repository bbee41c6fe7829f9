"""In a rolling update, replicas of release 0.1.0 and of this one call each other. The values are 0.1.0's."""

import pickle
import pickletools
import pkgutil
import subprocess
import sys

import pytest
from msgspec.structs import fields, replace

from sameseed.core.messages import Growing, Output, Reasoning, Request
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.calls import OutputBatches, planning_digest

RELEASED_FIELDS = {
    "sameseed.deployments.calls:Submission": "requests stream interval edition fingerprint skip_queue_limit",
    "sameseed.deployments.calls:News": "fingerprint batches",
    "sameseed.deployments.calls:Refusal": "reason",
    "sameseed.protocol.messages:Request": "id prompt reply seed max_tokens min_tokens sampling bias stop "
    "stop_token_ids ignore_eos skip_special_tokens bad_words grammar reasoning logprobs prompt_logprobs "
    "cache_salt",
    "sameseed.protocol.messages:Sampling": "temperature top_k top_p min_p repetition_penalty "
    "repetition_scope frequency_penalty presence_penalty watermarking",
    "sameseed.protocol.messages:PackedBias": "digest bans ids values",
    "sameseed.protocol.messages:Reasoning": "start end opened max_tokens",
    "sameseed.protocol.messages:Output": "id tokens logprobs prompt_logprobs finish failure watermarked "
    "cached_tokens accepted_drafts rejected_drafts",
    "sameseed.protocol.messages:Logprob": "value rank top",
    "sameseed.protocol.messages:Finish": "reason matched",
    "sameseed.protocol.messages:Failure": "message param status",
}


@pytest.mark.parametrize("name", RELEASED_FIELDS)
def test_a_message_is_pickled_with_its_released_name_and_fields(name):
    message = pkgutil.resolve_name(name)
    assert pickle.dumps(message, protocol=0).decode().split()[:2] == f"c{name}".split(":")
    released = RELEASED_FIELDS[name].split()
    newer = {field.name for field in fields(message) if not field.required} - set(released)
    omitted = newer if issubclass(message, Growing) else set()
    assert [field for field in message.__struct_fields__ if field not in omitted] == released


def test_a_newer_field_is_pickled_only_if_it_is_used():
    plain = Request(id="a", prompt=(1,), seed=0, max_tokens=1, reasoning=Reasoning(start=(1,), end=(2,)))
    adapted = replace(plain, adapter="digest")
    assert [pickle.loads(pickle.dumps(each)) for each in (plain, adapted)] == [plain, adapted]
    assert [b"adapter" in pickle.dumps(each) for each in (plain, adapted)] == [False, True]
    assert b"header" not in pickle.dumps(plain)


def test_a_process_that_has_imported_nothing_of_ours_can_unpickle_a_message():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).tokens)"
    message = pickle.dumps(Output(id="a", tokens=[5]))
    assert subprocess.check_output([sys.executable, "-c", code], input=message, timeout=60) == b"[5]\n"


def test_a_messages_ages_travel_in_no_class_that_the_release_lacks():
    batches = [[Output(id="a", tokens=[5])]]
    data = pickle.dumps(OutputBatches("fp", batches).with_ages(2.0, 1.0), protocol=0)
    classes = {arg.replace(" ", ":") for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in classes if name.startswith("sameseed")} <= RELEASED_FIELDS.keys()
    assert (list(pickle.loads(data).batches), pickle.loads(data).ages) == (batches, (2.0, 1.0))


def test_the_same_settings_have_the_released_digest():
    assert planning_digest(make_settings()).hex() == "897b769a8ba9b507e4a307fccf1413a8"
    assert planning_digest(make_settings(logprobs_mode="processed_logprobs")) != planning_digest(
        make_settings()
    )
    settings = make_settings(
        model="m",
        revision="r",
        max_model_len=9,
        watermark_key_file="k",
        reasoning_share=0.5,
        served_model_name="x",
        threads=2,
    )
    assert planning_digest(settings).hex() == "c680eddb5a37f305069951444effb7ae"


def test_an_ingress_with_other_request_defaults_has_another_digest():
    choices = [{}, {"seed": 1}, {"seed": 2}]
    assert len({planning_digest(make_settings(request_defaults=each)) for each in choices}) == 3


def test_under_expect_fingerprint_the_digest_covers_the_templates_text(tiny_model, tmp_path):
    def digest(text):
        (path := tmp_path / "template").write_text(text)
        values = {
            "model": str(tiny_model),
            "chat_template": str(path),
            "expect_fingerprint": "fp_" + "0" * 12,
        }
        return planning_digest(make_settings(**values))

    assert digest("one") == digest("one") != digest("two")
