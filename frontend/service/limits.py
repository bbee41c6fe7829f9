"""The limits on what a request's sequences come to together. They hold on a server and in a batch."""

from collections.abc import Iterable
from http import HTTPStatus

from sameseed.core.errors import RequestError
from sameseed.core.messages import Output, Request
from sameseed.core.settings import Settings
from sameseed.frontend.dialects.base import Dialect
from sameseed.frontend.reply.answer import Answer

_LOGPROB_BYTES = 24  # a lower bound on one logprob in JSON
_MAX_REPEATED_CHARACTERS = 32 << 20  # each is held twice, in up to 4 and up to 6 bytes
_MAX_GRAMMAR_COPIES_BYTES = 256 << 20  # llguidance gives each running sequence a copy of the grammar's text
_FREE_CHOICES = 8  # a choice's copy of a prompt token takes an eighth of what the first does


class Limits:
    """One request's use of the limits. Each method raises `RequestError` as soon as one must be passed."""

    def __init__(self, dialect: Dialect, settings: Settings) -> None:
        self._dialect, self._settings = dialect, settings
        self._logprobs = self._bytes = 0
        query, n = dialect.query, dialect.query.options.n
        if (count := len(query.prompts) * n) > (limit := settings.max_sequences):
            message = f"{query.prompt_field} and n come to {count} sequences; the limit is {limit}."
            raise RequestError(message, query.prompt_field)
        self.prompt_tokens = settings.max_prompt_tokens * _FREE_CHOICES // max(n, _FREE_CHOICES)

    def check_before_work(self, answer: Answer) -> None:
        requests = [choice.request for choice in answer.choices]
        if (size := len(requests[0].grammar or "")) * len(requests) > _MAX_GRAMMAR_COPIES_BYTES:
            most = _MAX_GRAMMAR_COPIES_BYTES // size
            message = f"A grammar of {size} bytes can serve at most {most} sequences in one request."
            raise RequestError(message, "n", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

        n = self._dialect.query.options.n
        repeated = n * sum(len(self._dialect.repeated_text(choice)) for choice in answer.choices[::n])
        if repeated > _MAX_REPEATED_CHARACTERS:
            problem = f"would repeat more than {_MAX_REPEATED_CHARACTERS} characters of the request"
            raise _too_large(problem, "Ask for fewer choices, or no echo.")

        of_prompts, of_replies = sum(map(_prompt_logprobs, requests)), sum(map(_sure_logprobs, requests))
        self._check_logprobs(of_prompts + (of_replies if self._dialect.needs_whole_reply else 0))
        self._check_bytes(repeated + (of_prompts + of_replies) * _LOGPROB_BYTES)

    def count_kept(self, outputs: Iterable[Output]) -> None:
        """Count outputs that stay in memory until the reply's end."""
        for output in outputs:
            self._logprobs += sum(1 + len(each.top) for each in (*output.logprobs, *output.prompt_logprobs))
        self._check_logprobs(self._logprobs)
        self._check_bytes(self._logprobs * _LOGPROB_BYTES)

    def count_written(self, data: bytes) -> None:
        self._bytes += len(data)
        self._check_bytes(self._bytes)

    def _check_logprobs(self, count: int) -> None:
        if count > (limit := self._settings.max_reply_logprobs):
            raise _too_large(f"has more than {limit} logprobs", "Ask for fewer tokens, choices or logprobs.")

    def _check_bytes(self, size: int) -> None:
        if size > (limit := self._settings.max_reply_bytes):
            raise _too_large(f"is larger than {limit} bytes", "Ask for fewer tokens or logprobs.")


def _prompt_logprobs(request: Request) -> int:
    alternatives = request.prompt_logprobs
    return 0 if alternatives is None else (len(request.prompt) - 1) * (1 + alternatives)


def _sure_logprobs(request: Request) -> int:
    """The logprobs of the tokens that a reply will have, whatever the model writes."""
    if request.logprobs is None:
        return 0
    may_stop = not request.ignore_eos or request.stop or request.stop_token_ids
    min_tokens = 0 if request.grammar else request.min_tokens  # a grammar may end a reply sooner
    tokens = (min_tokens if may_stop else request.max_tokens) - len(request.reply)
    alternatives = min(request.logprobs, 1) if request.processed_logprobs else request.logprobs
    return max(tokens, 0) * (1 + alternatives)


def _too_large(problem: str, advice: str) -> RequestError:
    message = f"The reply {problem}. {advice}"
    return RequestError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="reply_too_large")
