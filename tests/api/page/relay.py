"""What lies between the browser and the server, so that a test can decide where a stream stalls or breaks."""

import asyncio
import json

from starlette.requests import Request

PREFIX = "/team/llm"


class Relay:
    """It also serves the application under `PREFIX`, as a Serve route prefix would."""

    def __init__(self):
        self.app = None
        self.reset()

    def around(self, app):
        self.app = app
        return self

    def reset(self):
        self.bodies = []
        self.extra_fields = {}
        self.client_left = False
        self._interruption = None

    def interrupt(self, after_events, ending=None):
        """End the next stream with the bytes `ending`, or without them stall it until the client leaves."""
        self._interruption = after_events, ending

    async def __call__(self, scope, receive, send):
        if scope["path"].startswith(PREFIX):
            scope["root_path"] = PREFIX
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
            return
        self.bodies.append(await Request(scope, receive).json())
        interruption, self._interruption = self._interruption, None
        fields = self.bodies[-1] | self.extra_fields | ({"stream_interval": 1} if interruption else {})
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        if not interruption:
            await self.app(scope, incoming.get, send)
            return
        messages = []

        async def keep(message):
            messages.append(message)

        await self.app(scope, incoming.get, keep)
        await self._send_part(messages, *interruption, receive, send)

    async def _send_part(self, messages, count, ending, receive, send):
        start, *rest = messages
        events = b"".join(message["body"] for message in rest).split(b"\n\n")[:count]
        body = b"".join(event + b"\n\n" for event in events) + (ending or b"")
        await send(start)
        await send({"type": "http.response.body", "body": body, "more_body": ending is None})
        if ending is None:
            self.client_left = (await receive())["type"] == "http.disconnect"
