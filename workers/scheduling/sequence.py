"""A request inside the engine, and its share of a step."""

import hashlib
from array import array
from dataclasses import dataclass, field

from sameseed.core.messages import Logprob, Request
from sameseed.kernels.operands import NONE, PAGE_TOKENS
from sameseed.workers.rules import Restriction, Rules
from sameseed.workers.scheduling.drafts import Drafter


class Sequence:
    """All but `tokens` and the logprobs gathered so far can be dropped at any time, and rebuilt."""

    def __init__(self, request: Request, rules: Rules) -> None:
        self.request = request
        self.rules = rules
        self.tokens = array("i", request.prompt + request.reply)
        self.prompt_logprobs: list[Logprob] = []
        self.drafter = Drafter()
        self.cached_tokens: int | None = None  # known from the first admission on
        self.answered = False
        self.slow = False  # its latest restriction took long to compute

        self.slot = NONE
        self.pages = array("i")
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.published = 0  # pages that the prefix cache knows of
        self.committed = 0  # tokens that the slot tables know of

        salt = b"" if request.cache_salt is None else b"+" + request.cache_salt.encode(errors="surrogatepass")
        self._page_names = [hashlib.sha256(salt).digest()]

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's logprobs."""
        wanted = 0 if self.request.prompt_logprobs is None else len(self.request.prompt) - 1
        return range(len(self.prompt_logprobs), wanted)

    @property
    def goal(self) -> int:
        """How many tokens must be computed before there is something to say."""
        return self.unscored.stop if self.rules.finish else len(self.tokens)

    def page_name(self, index: int) -> bytes:
        """A hash of the salt and of all tokens up to the end of a full page."""
        names = self._page_names
        while len(names) <= index + 1:
            start = (len(names) - 1) * PAGE_TOKENS
            names.append(
                hashlib.sha256(names[-1] + self.tokens[start : start + PAGE_TOKENS].tobytes()).digest()
            )
        return names[index + 1]


@dataclass(slots=True)
class Work:
    """What one step does for one sequence. Its sampler rows are those of `scored`, then of `restrictions`."""

    sequence: Sequence
    positions: range  # of known tokens to compute
    scored: range  # those of them that give a logprob of the prompt
    drafts: list[int] = field(default_factory=list)  # guessed tokens, computed after them
    restrictions: list[Restriction] = field(default_factory=list)  # on the next token, and after each draft

    @property
    def tokens(self) -> int:
        return len(self.positions) + len(self.drafts)

    @property
    def rows(self) -> int:
        return len(self.scored) + len(self.restrictions)
