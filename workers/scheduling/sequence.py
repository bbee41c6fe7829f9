"""A request inside the engine."""

import hashlib
from array import array

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.messages import Logprob, Request
from sameseed.kernels.operands import NONE, PAGE_TOKENS
from sameseed.workers.rules import Rules
from sameseed.workers.scheduling.drafts import Drafter

_TEMPLATE_TAIL = (
    8  # the last tokens of a chat's prompt, which a template may write otherwise in the next turn
)


class Sequence:
    """A preemption drops everything but `tokens` and the logprobs gathered so far. The rest is rebuilt."""

    def __init__(self, request: Request, rules: Rules, group: str, adapter: Adapter | None = None) -> None:
        self.request, self.adapter = request, adapter
        self.group = group  # the same for all sequences of one client request
        self.rules = rules
        self.tokens = array("i", request.prompt + request.reply)
        self.prompt_logprobs: list[Logprob] = []
        self.drafter = Drafter()
        self.cached_tokens = 0  # taken from the prefix cache, before any preemption
        self.preempted = False
        self.times_passed = 0  # by shorter sequences, while it waited for pages
        self.started_at: float | None = None  # when it first got a slot, by `time.monotonic()`
        self.answered = False  # it has given its first output
        self.slow = False  # its latest restriction took long to compute

        self.slot = NONE
        self.adapter_row: int | None = None
        self.computed = 0  # tokens that the caches hold, once the planned steps have run
        self.fork = 0  # how many of its first pages other prompts have too
        self.committed = 0  # tokens that the slot tables know of
        self.sampled_row: int | None = None  # the sampler row of a token that the host has not seen yet

        salt = b"" if request.cache_salt is None else b"+" + request.cache_salt.encode(errors="surrogatepass")
        self._page_names = [hashlib.sha256((request.adapter or "").encode() + salt).digest()]

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's logprobs."""
        wanted = 0 if self.request.prompt_logprobs is None else len(self.request.prompt) - 1
        return range(max(len(self.prompt_logprobs), self.computed), wanted)

    @property
    def length(self) -> int:
        """Counts the token that is being sampled too."""
        return len(self.tokens) + (self.sampled_row is not None)

    @property
    def goal(self) -> int:
        """How many tokens must be computed before the next output. A reply's last token never is."""
        if self.rules.finish:
            return self.unscored.stop
        return min(self.length, len(self.request.prompt) + self.request.max_tokens - 1)

    @property
    def backlog(self) -> int:
        """The tokens left to compute before the next output: one for a running reply, more in a prompt."""
        return self.goal - self.computed

    @property
    def landmarks(self) -> tuple[int, int]:
        """The page boundaries at which later prompts are likeliest to part from it."""
        return self.fork, (len(self.request.prompt) - _TEMPLATE_TAIL) // PAGE_TOKENS

    def page_name(self, index: int) -> bytes:
        """A hash of the adapter, the salt and all tokens up to the end of a full page."""
        names = self._page_names
        while len(names) <= index + 1:
            start = (len(names) - 1) * PAGE_TOKENS
            names.append(
                hashlib.sha256(names[-1] + self.tokens[start : start + PAGE_TOKENS].tobytes()).digest()
            )
        return names[index + 1]
