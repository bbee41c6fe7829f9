"""The base of trials whose kernels look at a sequence's earlier tokens."""

from dataclasses import dataclass

from sameseed.workers.check.trial import Trial

SEQUENCES = 3


@dataclass(frozen=True)
class Token:
    sequence: int
    position: int


class SequenceTrial(Trial):
    """Its rows are the last tokens of a few sequences. Each run of consecutive rows becomes one chunk."""

    def draw_sequences(self) -> list[int]:
        """Returns their lengths."""
        context, chunk = self.shape.context, -(-self.rows // SEQUENCES)
        lengths = [context, self.pick.randint(1, context // 2 + 1), chunk]
        self.tokens = [Token(s, p) for s, length in enumerate(lengths) for p in range(length)]
        self.asked = [i for i, t in enumerate(self.tokens) if t.position >= lengths[t.sequence] - chunk]
        self.rows = len(self.asked)
        return lengths

    def up_to(self, asked: list[int]) -> list[int]:
        """The tokens that come before any of these in its sequence."""
        last = {self.tokens[index].sequence: index for index in sorted(asked)}
        return [index for index, token in enumerate(self.tokens) if index < last.get(token.sequence, 0)]

    def chunk_starts(self, chosen: list[int]) -> list[int]:
        return [
            row
            for row, index in enumerate(chosen)
            if row == 0 or chosen[row - 1] != index - 1 or self.tokens[index].position == 0
        ]
