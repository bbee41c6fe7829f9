"""One sequence's share of a step, and its entries in the step's plans."""

from dataclasses import dataclass, field

from sameseed.workers.rules import Restriction
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.steps import CachePlaces, Chunk, Commit, SamplerPlan, SamplerRow


@dataclass(slots=True)
class Work:
    """Its sampler rows are those of `scored`, then one for the next token, then one after each draft."""

    sequence: Sequence
    positions: range  # of the tokens to compute
    scored: range  # those positions whose logits give a logprob of the prompt
    samples: bool  # whether the positions reach the sequence's end, so that a token is sampled
    drafts: list[int] = field(default_factory=list)  # guessed tokens, computed after the positions
    # What the next token may be, and the one after each draft. Empty until the token before is known.
    restrictions: list[Restriction] = field(default_factory=list)
    first_token: int = 0  # in the forward pass
    first_row: int = 0  # of the sampler

    @property
    def tokens(self) -> int:
        return len(self.positions) + len(self.drafts)

    @property
    def rows(self) -> int:
        return len(self.scored) + self.samples + len(self.drafts)

    def chunk(self, places: CachePlaces) -> Chunk:
        sequence, start = self.sequence, self.positions.start
        if sequence.sampled_row is not None:
            return Chunk([0], start, places, sequence.sampled_row, sequence.adapter_row)
        tokens = sequence.tokens[start : self.positions.stop].tolist()
        return Chunk(tokens + self.drafts, start, places, adapter_row=sequence.adapter_row)

    def add_to(self, plan: SamplerPlan) -> None:
        sequence, request, slot = self.sequence, self.sequence.request, self.sequence.slot
        shift = self.first_token - self.positions.start  # from a position to its token of the forward pass
        self.first_row = len(plan.rows)
        for at in self.scored:
            plan.rows.append(
                SamplerRow(at + shift, slot, 0, [], request.prompt[at + 1], request.prompt_logprobs)
            )
        if not self.samples:
            return
        plan.commits.append(Commit(slot, sequence.committed, sequence.tokens[sequence.committed :].tolist()))
        sequence.committed, sequence.sampled_row = len(sequence.tokens), len(plan.rows)
        for depth, restriction in enumerate(self.restrictions):
            at = len(sequence.tokens) + depth
            source, position, drafts = at - 1 + shift, at - len(request.prompt), self.drafts[:depth]
            bans = None if restriction.bans is None else restriction.bans.tobytes()
            forced, processed = restriction.forced, request.processed_logprobs
            plan.rows.append(
                SamplerRow(source, slot, position, drafts, forced, request.logprobs, bans, processed)
            )
