import asyncio

import pytest

from sameseed.frontend.http.replying import json_response


@pytest.mark.parametrize(("size", "slices"), [(2, 1), (1 << 20, 1), ((1 << 20) + 1, 2), (3 << 20, 3)])
def test_a_large_body_is_sent_whole_in_slices_of_a_megabyte(size, slices):
    body, sent = (b"0123456" * size)[:size], []

    async def send(message):
        sent.append(message)

    asyncio.run(json_response(body)({}, None, send))
    start, *parts = sent
    assert dict(start["headers"]) == {b"content-length": b"%d" % size, b"content-type": b"application/json"}
    assert b"".join(part["body"] for part in parts) == body
    assert [part["more_body"] for part in parts] == [True] * (slices - 1) + [False]
