"""The bodies that other projects' clients sent with their defaults, replayed.

They were recorded from langchain-openai 1.8, LiteLLM 1.114, llama-index-llms-openai-like 0.8, pydantic-ai
2.82, guidellm 0.8 and lm-eval 0.4.13. Only the model's name and token ids are changed, to fit the tiny model.
"""

import json
from pathlib import Path

import pytest

from harness.servers import wait_for
from tests.support.models import END

RECORDED = [
    json.loads(line) for line in Path(__file__).with_name("client_bodies.jsonl").read_text().splitlines()
]
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


@pytest.mark.parametrize(
    "recorded", RECORDED, ids=lambda recorded: f"{recorded['client']} {recorded['path']}"
)
def test_a_clients_body_is_answered(client, recorded):
    path, body = recorded["path"], recorded["body"]
    if path in GENERATING:  # a random model would not know when to stop
        body = {"logit_bias": {END: 100}, "reasoning_max_tokens": 0} | body | {"seed": 1}
    response = client.request(path, body)
    assert response.status == 200, response.text
    if body and body.get("stream"):
        assert (
            response.text.endswith("data: [DONE]\n\n") or response.events[-1]["type"] == "response.completed"
        )
    elif path in GENERATING and "Paris" in json.dumps(body):  # a schema that offers three cities
        assert json.loads(structured_part(response.json))["city"] in ("Berlin", "Paris", "Rome")


def test_each_of_guidellms_requests_is_whole_and_counted(client, caplog):
    """When its report counts one request fewer, the fault is guidellm's: see docs/migrating.md."""
    (body,) = [each["body"] for each in RECORDED if each["client"] == "guidellm" and each["body"]]
    with caplog.at_level("INFO"):
        responses = [client.request("/v1/chat/completions", body) for _ in range(3)]
        wait_for(lambda: caplog.text.count('/completions": 200') == 3)
    for response in responses:
        assert response.text.endswith("data: [DONE]\n\n")
        assert response.events[-1]["usage"]["completion_tokens"] == body["max_completion_tokens"]


def structured_part(reply):
    if "output" in reply:
        item = reply["output"][-1]
        return item.get("arguments") or item["content"][0]["text"]
    message = reply["choices"][0]["message"]
    return message["content"] or message["tool_calls"][0]["function"]["arguments"]
