"""A multimodal checkpoint serves text, and refuses images."""

import pytest

from harness.families import tiny_family
from harness.local_server import serve_locally
from tests.api.client import CHAT, Client, user

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
URL = f"data:image/png;base64,{PIXEL}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": PIXEL}
IMAGES = {
    CHAT: {"messages": user([{"type": "image_url", "image_url": {"url": URL}}])},
    "/v1/responses": {"input": user([{"type": "input_image", "image_url": URL}])},
    "/v1/messages": {"messages": user([{"type": "image", "source": SOURCE}]), "max_tokens": 1},
}


@pytest.mark.parametrize("name", ["mistral3", "qwen3.5-moe", "gemma4-large"])
def test_an_image_is_a_400(tmp_path, name):
    with serve_locally(tiny_family(tmp_path, name), max_slots=1) as server:
        client = Client(server.url)
        for path, body in IMAGES.items():
            for stream in (False, True):
                response = client.request(path, body | {"stream": stream})
                assert response.status == 400, response.text
                assert "image" in response.json["error"]["message"]
        assert server.engine.stats().prompt_tokens == 0
        assert len(client.chat(max_tokens=2, ignore_eos=True).token_ids) == 2
