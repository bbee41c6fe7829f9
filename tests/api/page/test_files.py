"""How the page's files are served. These tests need no browser."""

import re

import pytest

BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def test_the_page_and_its_files_need_no_key(stranger):
    page = stranger.request("/", headers=BROWSER)
    assert (page.status, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    files = [stranger.request(f"/{link}") for link in re.findall(r'(?:href|src)="(.*?)"', page.text)]
    assert {(file.status, file.headers.get_content_type()) for file in files} == {
        (200, "text/css"),
        (200, "text/javascript"),
        (200, "image/svg+xml"),
    }


@pytest.mark.parametrize("path", ["/page/", "/page/absent.js", "/page/../middleware.py", "/v1/models"])
def test_nothing_else_is_open_to_a_browser(stranger, path):
    assert stranger.request(path, headers=BROWSER).status == 401


@pytest.mark.parametrize("headers", [{}, {"accept": "*/*"}, {"accept": "application/json"}])
def test_to_a_program_the_root_is_an_unknown_route(client, stranger, headers):
    response = client.request("/", headers=headers)
    assert (response.status, response.json["error"]["type"]) == (404, "not_found_error")
    assert stranger.request("/", headers=headers).status == 401


def test_the_page_is_no_answer_to_a_post(client):
    assert client.request("/", {}, BROWSER).status == 404
