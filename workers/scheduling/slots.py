"""Which slot each running sequence holds. Sequences with equal bias lists share a row of the bias table."""

from sameseed.kernels.operands import NONE
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.steps import SlotSetup


class Slots:
    def __init__(self, count: int) -> None:
        self.pool = Pool(count)
        self.bias_rows = Pool(count)
        self._bias_row_of: dict[int, int] = {}  # by slot

    def admit(self, sequence: Sequence) -> SlotSetup:
        """Give the sequence a slot. The runner must be sent the result, even if the sequence never runs."""
        request = sequence.request
        sequence.slot, sequence.committed = self.pool.take(), len(sequence.tokens)
        setup = SlotSetup(
            slot=sequence.slot,
            prompt=request.prompt,
            reply=sequence.tokens[len(request.prompt) :].tolist(),
            seed=request.seed,
            sampling=request.sampling,
        )
        if request.bias:
            row = self.bias_rows.find(request.bias.digest)
            if row is None:
                row, setup.bias = self.bias_rows.take(), request.bias
                self.bias_rows.name(row, request.bias.digest)
            else:
                self.bias_rows.share(row)
            setup.bias_row = self._bias_row_of[sequence.slot] = row
        return setup

    def release(self, sequence: Sequence) -> None:
        if sequence.slot in self._bias_row_of:
            self.bias_rows.release(self._bias_row_of.pop(sequence.slot))
        self.pool.release(sequence.slot)
        sequence.slot = NONE
