"""The tests of this folder share a tiny random model with reasoning, tools and a watermark."""

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.local_server import serve_locally
from harness.servers import serve
from sameseed import LLM
from tests.api.client import Client
from tests.support.models import agent_tokenizer

KEY = "first-secret-key"
NAME = "team/tiny"
CONTEXT = 2048
HTTP_SETTINGS = {
    "served_model_name": [NAME, "other"],
    "api_key": [KEY, "second-secret-key"],
    "watermark_detect_route": True,
    "max_reply_bytes": 1 << 20,
}


@pytest.fixture(scope="package")
def tokenizer():
    return agent_tokenizer()


@pytest.fixture(scope="package")
def settings(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("agent")
    (folder / "key").write_text("42")
    return {
        "model": str(tiny_checkpoint(folder / "model", tokenizer=tokenizer, max_position_embeddings=CONTEXT)),
        "watermark_key_file": str(folder / "key"),
        "watermark_algorithm": "dual_key_gumbel",
        "logit_bias_presets": {"short": {"logit_bias": {"2": 100}}},
        "speculate": 2,
        "max_slots": 4,
    }


@pytest.fixture(scope="package")
def local_server(settings):
    with serve_locally(**settings, **HTTP_SETTINGS) as server:
        yield server


@pytest.fixture(scope="package")
def ray_server(cluster, settings):
    with serve(**settings, **HTTP_SETTINGS, cluster=cluster, log_format="json") as server:
        yield server


@pytest.fixture
def client(server):
    return Client(server.url, KEY)


@pytest.fixture(scope="package")
def llm(settings):
    return LLM(**settings)
