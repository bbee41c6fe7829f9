"""The tests of this folder share a browser, and a tiny random model behind a `Relay`."""

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.local_server import serve_locally
from tests.api.client import Client
from tests.api.page.browser import Tab, chromium
from tests.api.page.relay import Relay
from tests.support.models import agent_tokenizer

KEY = "secret-key"
CONTEXT = 128
DEFAULT_LENGTH = 20
SETTINGS = {
    "served_model_name": ["team/tiny"],
    "request_defaults": {"max_tokens": DEFAULT_LENGTH, "ignore_eos": True},
}


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    return tiny_checkpoint(folder, tokenizer=agent_tokenizer(), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="package")
def local_server(model):
    relay = Relay()
    with serve_locally(model, wrap=relay.around, **SETTINGS) as server:
        server.relay = relay
        yield server


@pytest.fixture(scope="package")
def guarded_server(model, local_server):
    """It has a key, other defaults and so another fingerprint, and lets the first server's pages call it."""
    relay, settings = Relay(), SETTINGS | {"request_defaults": {"max_tokens": DEFAULT_LENGTH, "top_k": 1}}
    with serve_locally(
        model, wrap=relay.around, api_key=[KEY, "clé-第五"], cors_origins=[local_server.url], **settings
    ) as server:
        server.relay = relay
        yield server


@pytest.fixture
def relay(local_server):
    local_server.relay.reset()
    return local_server.relay


@pytest.fixture
def stranger(guarded_server):
    return Client(guarded_server.url)


@pytest.fixture(scope="package")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def blank_tab(browser):
    """A test fails if the page threw an exception, broke its content security policy or missed a file."""
    yield Tab(browser)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert [entry for entry in browser.get_log("browser") if "/v1/" not in entry["message"]] == []


@pytest.fixture
def tab(blank_tab, local_server, relay):
    blank_tab.driver.get(local_server.url)
    blank_tab.wait(lambda: blank_tab.text("#model"))
    return blank_tab
