import asyncio
import json

import pytest

from sameseed.frontend.batch import feeder as feeder_module
from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.service.service import BufferedResponse


def lines(count):
    return (Line(number, number, number, "/v1/completions", b"0123456789") for number in range(1, count + 1))


@pytest.mark.parametrize(("room", "most_bytes", "expected"), [(8, 1000, 8), (8, 30, 3), (8, 1, 1)])
def test_each_finished_line_makes_room_for_just_one_more(monkeypatch, room, most_bytes, expected):
    monkeypatch.setattr(feeder_module, "BODY_BYTES_IN_FLIGHT", most_bytes)
    read, finished = [], []

    async def main():
        arrivals = asyncio.Queue()

        async def answer(url, body):
            arrivals.put_nowait(release := asyncio.Event())
            await release.wait()
            return BufferedResponse(200, b"{}", "id", {})

        feeder = Feeder(answer, finished.append)
        feeder.resize(room)
        feeding = asyncio.create_task(feeder.feed(read.append(line) or line for line in lines(20)))
        held = [await arrivals.get() for _ in range(expected)]
        for done in range(20 - expected):
            assert len(read) == done + expected
            held.pop().set()  # the newest, so the oldest lines hold up nothing
            held.append(await arrivals.get())
        for release in held:
            release.set()
        await feeding

    asyncio.run(asyncio.wait_for(main(), 60))
    assert sorted(result.number for result in finished) == list(range(1, 21))


def test_a_result_is_openais_with_the_fields_that_were_let_pass():
    finished = []

    async def answer(url, body):
        return BufferedResponse(200, b"{}", "id", {"unknown_fields": ["colour"]})

    asyncio.run(Feeder(answer, finished.append).feed(lines(1)))
    assert json.loads(finished[0].data) == {
        "id": "batch_req_1",
        "custom_id": 1,
        "response": {"status_code": 200, "request_id": "id", "body": {}, "unknown_fields": ["colour"]},
        "error": None,
    }
