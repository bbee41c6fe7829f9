"""The setting `cors_origins`."""

import httpx2
import pytest

from sameseed.core.errors import SetupError
from sameseed.core.settings.configuration import make_settings
from tests.api.client import CHAT, user
from tests.api.page.conftest import KEY

HEADERS = "authorization,content-type,x-api-key,x-stainless-os"
FETCH = """
const [url, key, body] = arguments;
const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
return fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).then(
  async (reply) => [reply.status, reply.headers.has("x-sameseed-request-id"), await reply.text()],
  (error) => error.name,
);
"""


def preflight(server, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": HEADERS}
    return httpx2.options(server.url + CHAT, headers={"origin": origin} | asked)


def test_a_preflight_needs_no_key_and_is_answered_for_the_origins_allowed(guarded_server, local_server):
    allowed = preflight(guarded_server, local_server.url)
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == local_server.url
    assert allowed.headers["access-control-allow-headers"] == HEADERS
    other = preflight(guarded_server, "http://127.0.0.1:1")
    assert other.status_code == 400
    assert "access-control-allow-origin" not in other.headers


def test_by_default_no_origin_is_allowed(local_server, guarded_server):
    refused = preflight(local_server, guarded_server.url)
    assert refused.status_code == 405
    assert "access-control-allow-origin" not in refused.headers


def test_an_allowed_site_reads_streams_and_refusals_and_another_reads_nothing(tab, guarded_server):
    def fetch(server_url, key):
        body = {"messages": user("Hello"), "stream": True}
        return tab.driver.execute_script(FETCH, server_url + CHAT, key, body)

    first_server = tab.driver.current_url.rstrip("/")
    tab.driver.get(f"{first_server}/health")  # the page itself may call only its own server
    status, has_id, text = fetch(guarded_server.url, KEY)
    assert (status, has_id, text[-8:]) == (200, True, "[DONE]\n\n")
    status, _, text = fetch(guarded_server.url, "wrong")
    assert (status, "invalid_api_key" in text) == (401, True)
    tab.driver.get(f"{guarded_server.url}/health")
    assert fetch(first_server, KEY) == "TypeError"
    tab.driver.get_log("browser")  # it holds that refusal


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("*", "*"),
        ("http://localhost:3000/", "http://localhost:3000"),
        ("HTTPS://App.Example.com:443", "https://app.example.com"),
        ("http://example.com:443", "http://example.com:443"),
        ("http://[::1]:80/", "http://[::1]"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
def test_an_origin_is_read_as_a_browser_would_send_it(typed, meant):
    assert make_settings(cors_origins=typed).cors_origins == (meant,)


@pytest.mark.parametrize(
    "typed", ["localhost:3000", "https://example.com/app", "https://*.example.com", "https://é.fr", "null"]
)
def test_what_no_browser_would_send_is_refused(typed):
    with pytest.raises(SetupError, match="cors_origins takes") as refusal:
        make_settings(cors_origins=["*", typed])
    assert repr(typed) in str(refusal.value)
