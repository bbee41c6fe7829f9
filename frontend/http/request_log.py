"""A request's line in the log: enough to reproduce its reply, given the body, but no prompt and no key."""

import json
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from sameseed.frontend.body.wire import Json
from sameseed.frontend.service.exchange import Exchange
from sameseed.frontend.service.service import new_request_id

logger = logging.getLogger(__name__)

_CLIENT_HEADERS = {"client_request_id": "x-request-id", "traceparent": "traceparent"}
_MAX_CLIENT_CHARACTERS = 200


@dataclass
class LogEntry:
    """Filled in as the request goes on, and written when it ends."""

    route: str
    headers: Headers
    request_id: str = field(default_factory=new_request_id)
    arrived_at: float = field(default_factory=time.monotonic)
    api_key: int | None = None  # its position in the setting, from 1
    exchange: Exchange | None = None  # set once an engine has admitted the request
    error_code: str | None = None

    def write(self, status: int) -> None:
        route, seconds = _clipped(self.route), _between(self.arrived_at, time.monotonic())
        details = self._reply_details(self.exchange) if self.exchange else {}
        details |= {"error_code": self.error_code, "api_key": self.api_key}
        for name, header in _CLIENT_HEADERS.items():
            details[name] = _clipped(self.headers.get(header, "")) or None
        details = {name: value for name, value in details.items() if value is not None}
        # Values are written as JSON, so that a client's text cannot end its field or the line.
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in details.items())
        text = f"request {self.request_id} {json.dumps(route)}: {status} in {seconds:.3f} s{pairs}"
        basics = {"request_id": self.request_id, "route": route, "status": status, "seconds": seconds}
        logger.info(text, extra={"fields": {"message": "request"} | basics | details})

    def _reply_details(self, exchange: Exchange) -> Json:
        answer, history = exchange.answer, exchange.generation.history
        usage, choices = answer.usage(), answer.choices
        # A prompt's other choices derive their seeds from its first. Each unseeded prompt draws its own.
        seeds = [choice.request.seed for choice in choices[:: exchange.dialect.query.options.n]]
        return {
            "model": exchange.dialect.model_name,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "reply_tokens": usage.reply_tokens,
            "queue_seconds": _between(history.submitted_at, history.started_at),
            "first_token_seconds": _between(self.arrived_at, history.first_output_at),
            "finish_reason": _distinct(choice.finish_reason for choice in choices),
            "seed": seeds[0],
            "seeds": ",".join(map(str, seeds)) if len(set(seeds)) > 1 else None,
            "fingerprint": answer.fingerprint,
            "resumptions": history.resumptions,
        }


def _between(start: float, end: float | None) -> float | None:
    return None if end is None else round(end - start, 3)


def _distinct(values: Iterable[str | None]) -> str | None:
    return ",".join(dict.fromkeys(filter(None, values))) or None


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_CLIENT_CHARACTERS else text[:_MAX_CLIENT_CHARACTERS] + "..."
