"""HTTP clients that a test can watch, pause and cut off."""

import http.client
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from harness.servers import wait_for


class Faults:
    """The tests' side of `faults/sitecustomize.py`."""

    def __init__(self, folder):
        self.folder = folder
        path = [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")]
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "ENGINE_FAULTS": str(folder),
            "RAY_metrics_report_interval_ms": "500",
        }

    def salt(self, kind):
        return f"{kind} {uuid.uuid4().hex}"

    def replicas(self, salt):
        """The process ids that have worked on requests with this salt, in order."""
        file = self.folder / salt.split()[1]
        return [int(line) for line in file.read_text().split()] if file.exists() else []

    def release(self, salt):
        (self.folder / f"{salt.split()[1]}.release").touch()

    def hold_again(self, salt):
        (self.folder / f"{salt.split()[1]}.release").unlink()


class Call:
    """One completion, read on a thread. An unstreamed reply counts as a single event."""

    def __init__(self, server, *, headers=None, read=True, path="/v1/completions", **body):
        self.status, self.headers, self.events = None, {}, []
        self.times = []  # when each streamed event came
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
        body = {"prompt": "Hello", "return_token_ids": True} | body
        self._connection.request("POST", path, json.dumps(body), headers or {})
        self._socket = self._connection.sock
        self._thread = threading.Thread(target=self._read, daemon=True)
        if read:
            self.read()
        else:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)

    def read(self):
        self._thread.start()
        return self

    def _read(self):
        with suppress(OSError, http.client.HTTPException), self._connection.getresponse() as reply:
            self.headers, self.status = reply.headers, reply.status
            if "json" in reply.headers["content-type"]:
                self.events.append(json.load(reply))
            for line in reply:
                if line.startswith(b"data: {"):
                    self.times.append(time.time())
                    self.events.append(json.loads(line[6:]))

    @property
    def done(self):
        return not self._thread.is_alive()

    @property
    def error(self):
        return self.events[-1].get("error")

    def begun(self):
        wait_for(lambda: self.events)
        return self

    def wait(self):
        self._thread.join(300)
        assert self.done
        self._connection.close()
        return self

    def leave(self):
        with suppress(OSError):  # the server may have closed first
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def choices(self):
        """Wait for the reply, and return each choice's reproducible parts, however they were chunked."""
        assert (self.wait().status, self.error) == (200, None)
        choices = {}
        for event in self.events:
            for piece in event["choices"]:
                choice = choices.setdefault(piece["index"], {"text": "", "ids": [], "logprobs": []})
                choice["text"] += piece["text"]
                choice["ids"] += piece.get("token_ids") or []
                choice["logprobs"] += (piece.get("logprobs") or {}).get("token_logprobs", [])
                choice["finish"] = piece["finish_reason"]
                choice["watermarked"] = piece.get("watermarked")
        return [choices[index] for index in sorted(choices)]


def status(server, path):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("GET", path)
    with connection.getresponse() as reply:
        return reply.status


def is_ready(server):
    with suppress(OSError, http.client.HTTPException):  # no proxy is listening, or it died meanwhile
        return status(server, "/ready") == 200
    return False
