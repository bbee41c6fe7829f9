"""Runs a step's two plans on the device. On a GPU only `results` waits for it."""

from bisect import bisect_left
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from sameseed.kernels.interface import KernelCalls
from sameseed.kernels.operands import TOP_LOGPROBS, Samples, Watermark
from sameseed.workers.model.adapters import AdapterTables
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.reloading import Reload
from sameseed.workers.running.inputs import AdapterInputs, ForwardInputs, SamplerInputs
from sameseed.workers.running.slot_tables import new_tables, set_up_slot
from sameseed.workers.running.transfers import Download
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.steps import ForwardPlan, Results, SamplerPlan

_CLAIMED_BYTES = 256 << 20


class Runner:
    """Each half of a step is padded to one of `sizes.graphs` and replayed. A larger one runs directly."""

    def __init__(self, decoder: Decoder, sizes: Sizes, vocabulary: int, watermark: Watermark | None) -> None:
        self.decoder, self._sizes, self._watermark = decoder, sizes, watermark
        self._kernels, device = decoder.kernels, decoder.kernels.device
        self._forward_inputs = ForwardInputs(sizes, decoder.cache_bytes.keys(), device)
        self._adapter_inputs = AdapterInputs(sizes, device)
        self._sampler_inputs = SamplerInputs(sizes, vocabulary, device)
        self._tables = new_tables(sizes.slots, sizes.context, vocabulary, device)
        self.activations = decoder.new_activations(sizes.step_tokens)
        self._caches = decoder.new_caches(sizes.cache_size)
        self.logits = torch.empty(sizes.rows, decoder.spec.logits, device=device)

        self._samples = Download(4 + 2 * TOP_LOGPROBS, sizes.rows, device=device)
        self._host_samples = [field.numpy() for field in _fields(self._samples.host, sizes.rows)]
        self._sampled_tokens = _fields(self._samples.device, sizes.rows)[0]
        self._forward_graphs: dict[
            tuple[int, bool], KernelCalls
        ] = {}  # by tokens, and whether any has an adapter
        self._sampler_graphs: dict[int, KernelCalls] = {}  # by rows
        self._expects_adapters = False

    def forward(self, plan: ForwardPlan) -> None:
        """Start the pass through the layers. It may be queued behind the last step's sampler."""
        if self.logits.is_cuda:
            torch.cuda.set_device(self.logits.device)  # each thread has its own current device
        for setup in plan.setups:
            if setup.adapter and setup.adapter_row is not None:
                self._adapter_tables.load(setup.adapter_row, setup.adapter)
        if tokens := sum(len(chunk.tokens) for chunk in plan.chunks):
            adapted = any(chunk.adapter_row is not None for chunk in plan.chunks)
            if size := self._graph_size(tokens, self._sizes.step_tokens):
                tokens, sequences, run = (
                    size,
                    min(size, self._sizes.slots),
                    self._forward_graph(size, adapted),
                )
            else:
                sequences = len(plan.chunks)
                run = partial(
                    self._kernels.run, partial(self._read, tokens, sequences, adapted, not plan.needs_logits)
                )
            self._forward_inputs.load(plan.chunks, tokens, sequences, self._sampled_tokens)
            if adapted:
                self._adapter_inputs.load(plan.chunks, tokens)
            run()
        for setup in plan.setups:  # only the sampler reads the slots, so the card need not wait for this
            set_up_slot(self._tables, setup)

    def sample(self, plan: SamplerPlan) -> None:
        """Start the output head and the sampler. The last step's results must have been used by now."""
        if rows := len(plan.rows):
            if size := self._graph_size(rows, self._sizes.rows):
                rows, run = size, self._sampler_graph(size)
            else:
                run = partial(self._kernels.run, partial(self._predict_and_sample, rows))
            self._sampler_inputs.load(plan, rows)
            run()
        self._samples.start()

    def results(self) -> Results:
        self._samples.wait()
        tokens, marked, *logprobs = self._host_samples
        return Results(tokens.tolist(), marked.tolist(), *logprobs)

    def warm_up(self, adapters: bool = False) -> None:
        """Before the first request, compile every kernel, and on a GPU capture every graph."""
        self._expects_adapters = adapters
        # Largest first, so that the smaller graphs fit in its scratch memory.
        for size in [1] if self.logits.is_cpu else reversed(self._sizes.graphs):
            for adapted in (False, True) if adapters else (False,):
                self._forward_graph(min(size, self._sizes.step_tokens), adapted)()
            self._sampler_graph(min(size, self._sizes.rows))()
        self._samples.start()
        self._samples.wait()

    def reload(self, reload: Reload) -> None:
        """The adapters' rows are emptied. It returns once every shard has the new weights."""
        self._forward_graphs.clear()
        self._sampler_graphs.clear()
        vars(self).pop("_adapter_tables", None)
        self.decoder = reload.perform(self.decoder)
        if self.logits.is_cuda:
            self.warm_up(self._expects_adapters)
        self.decoder.shard.wait_for_all(self._kernels.device)

    def claim_memory(self, whole: bool = False) -> None:
        """Write to the first pages and states, or early requests would wait for the system to map them."""
        count = None if whole else _CLAIMED_BYTES // sum(self.decoder.cache_bytes.values())
        for own in self._caches:
            for part in vars(own).values():
                part[:count].zero_()

    @cached_property
    def _adapter_tables(self) -> AdapterTables:
        """Made at the first use, so that an engine without adapters pays nothing."""
        sizes = self._sizes
        return AdapterTables(
            self.decoder, sizes.adapters, sizes.adapter_rank, cache(self._adapter_inputs.operands)
        )

    def _graph_size(self, size: int, limit: int) -> int | None:
        graphs = self._sizes.graphs
        index = bisect_left(graphs, size)
        return min(graphs[index], limit) if index < len(graphs) else None

    def _forward_graph(self, tokens: int, adapted: bool) -> KernelCalls:
        if (key := (tokens, adapted)) not in self._forward_graphs:
            sequences = min(tokens, self._sizes.slots)
            self._forward_inputs.load([], tokens, sequences, self._sampled_tokens)  # capturing may run it
            self._adapter_inputs.load([], tokens)
            self._forward_graphs[key] = self._kernels.capture(partial(self._read, tokens, sequences, adapted))
        return self._forward_graphs[key]

    def _sampler_graph(self, rows: int) -> KernelCalls:
        if rows not in self._sampler_graphs:
            self._sampler_inputs.load(SamplerPlan([], []), rows)  # or real tokens could be counted twice
            self._sampler_graphs[rows] = self._kernels.capture(partial(self._predict_and_sample, rows))
        return self._sampler_graphs[rows]

    def _read(self, tokens: int, sequences: int, adapted: bool = False, cache_only: bool = False) -> None:
        inputs = self._forward_inputs.operands(tokens, sequences)
        decoder = self._adapter_tables.decoder if adapted else self.decoder
        decoder.read(inputs, self._caches, self.activations.first(tokens), cache_only)

    def _predict_and_sample(self, count: int) -> None:
        (commits, rows), logits = self._sampler_inputs.operands(count), self.logits[:count]
        self._kernels.commit(commits, self._tables)
        self.decoder.predict(rows.sources, self.activations, logits)
        samples = Samples(*_fields(self._samples.device, count))
        self._kernels.sample(logits, rows, self._tables, self._watermark, samples)


def _fields(buffer: Tensor, rows: int) -> list[Tensor]:
    """The fields of `Samples`, as views of one buffer."""
    tokens, marked, logprobs, ranks = buffer[:4]
    top_tokens, top_logprobs = buffer[4:].view(2, -1, TOP_LOGPROBS)
    real = torch.float32
    fields = [tokens, marked, logprobs.view(real), ranks, top_tokens, top_logprobs.view(real)]
    return [field[:rows] for field in fields]
