"""Which slot each running sequence holds. Those with equal bias lists, or one adapter, share a row for it."""

from sameseed.kernels.operands import NONE
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.steps import SlotSetup


class Slots:
    def __init__(self, count: int, adapters: int) -> None:
        self.pool = Pool(count)
        self.bias_rows = Pool(count)
        self.adapter_rows = Pool(adapters)
        self._bias_row_of: dict[int, int] = {}  # by slot

    def has_adapter_row(self, sequence: Sequence) -> bool:
        """Whether its adapter, if it has one, is on the device or could replace an idle one."""
        adapter, rows = sequence.adapter, self.adapter_rows
        return not adapter or rows.free > 0 or rows.find(adapter.digest.encode()) is not None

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
            row, is_new = self.bias_rows.hold(request.bias.digest)
            setup.bias_row = self._bias_row_of[sequence.slot] = row
            setup.bias = request.bias if is_new else None
        if sequence.adapter:
            row, is_new = self.adapter_rows.hold(sequence.adapter.digest.encode())
            setup.adapter_row = sequence.adapter_row = row
            setup.adapter = sequence.adapter if is_new else None
        return setup

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter_row is not None:
            self.adapter_rows.release(sequence.adapter_row)
        if sequence.slot in self._bias_row_of:
            self.bias_rows.release(self._bias_row_of.pop(sequence.slot))
        self.pool.release(sequence.slot)
        sequence.slot, sequence.adapter_row = NONE, None
