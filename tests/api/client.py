"""A plain HTTP client that reads a streamed reply into the same shape as an unstreamed one."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def user(content):
    return [{"role": "user", "content": content}]


@dataclass
class Response:
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def events(self):
        assert self.status == 200, self.text
        # splitlines also breaks at U+2028, as many clients do.
        lines = [line for line in self.text.splitlines() if line and not line.startswith("event: ")]
        assert all(line.startswith("data: ") for line in lines)
        return [strict_json(line[6:]) for line in lines if line != "data: [DONE]"]


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    token_ids: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    logprobs: dict = field(default_factory=dict)
    details: dict = field(default_factory=dict)

    def add(self, written):
        assert self.details.get("finish_reason") is None, "a choice went on after its end"
        written = dict(written)
        said = written.pop("message", None) or written.pop("delta", {})
        assert said.get("reasoning") == said.get("reasoning_content")
        self.text += written.pop("text", None) or said.get("content") or ""
        self.reasoning += said.get("reasoning", "")
        self.calls += [(call["id"], *call["function"].values()) for call in said.get("tool_calls", [])]
        self.token_ids += written.pop("token_ids")
        for name, values in (written.pop("logprobs") or {}).items():
            self.logprobs.setdefault(name, []).extend(values)
        self.details |= written

    @property
    def finish_reason(self):
        return self.details["finish_reason"]

    @property
    def seed(self):
        return self.details["seed"]


@dataclass
class Result:
    choices: list[Choice]
    envelopes: list[dict]

    @property
    def usage(self):
        return self.envelopes[-1]["usage"]

    def __getattr__(self, name):
        (only,) = self.choices
        return getattr(only, name)


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = None
    stream: bool = False

    def request(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = ({"authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers), timeout=120
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return Response(reply.status, reply.headers, reply.read().decode())

    def json(self, path, body=None):
        response = self.request(path, body)
        assert response.status == 200, response.text
        return response.json

    def complete(self, prompt="Hello", **fields):
        return self.generate(COMPLETIONS, {"prompt": prompt} | fields)

    def chat(self, messages="Hello", **fields):
        return self.generate(
            CHAT, {"messages": user(messages) if isinstance(messages, str) else messages} | fields
        )

    def generate(self, path, body):
        body = {"temperature": 0, "return_token_ids": True} | body
        if self.stream:
            response = self.request(path, body | {"stream": True, "stream_options": {"include_usage": True}})
            envelopes = response.events
            assert response.text.endswith("data: [DONE]\n\n"), response.text[-500:]
        else:
            envelopes = [self.json(path, body)]
        choices = {}
        for envelope in envelopes:
            for written in envelope["choices"]:
                choices.setdefault(written["index"], Choice()).add(written)
        return Result([choices[index] for index in range(len(choices))], envelopes)

    def refusal(self, path, body, status=400):
        """The error object of a request that must be refused before any stream starts."""
        response = self.request(path, body | {"stream": self.stream} if isinstance(body, dict) else body)
        assert response.status == status, response.text
        assert set(response.json["error"]) == {"message", "type", "param", "code"}
        return response.json["error"]

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def anthropic(self):
        """It checks every response and event against its own types."""
        return anthropic.Anthropic(
            base_url=self.url, api_key=self.key or "none", max_retries=0, _strict_response_validation=True
        )
