"""Runs a plan on the device: inputs in, the model and the sampler, results out."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from sameseed.kernels.interface import Step
from sameseed.kernels.operands import TOP_LOGPROBS, Samples, SlotTables, Watermark
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.running.inputs import Inputs, Shape
from sameseed.workers.scheduling.outcomes import Results
from sameseed.workers.scheduling.sequence import Work
from sameseed.workers.scheduling.sizes import Sizes


class Runner:
    """Decoding steps are padded to one of `sizes.graphs` and replayed from a capture. Others run directly."""

    def __init__(
        self, decoder: Decoder, sizes: Sizes, tables: SlotTables, watermark: Watermark | None
    ) -> None:
        self._decoder, self._sizes, self._tables, self._watermark = decoder, sizes, tables, watermark
        self._kernels, device = decoder.kernels, decoder.kernels.device
        self._inputs = Inputs(sizes, tables.vocabulary, device)
        self._activations = decoder.new_activations(sizes.step_tokens)
        self._caches = decoder.new_caches(sizes.pages)
        self.logits = torch.empty(sizes.rows, decoder.spec.logits, device=device)

        rows = sizes.rows
        self._host = torch.zeros(
            4 + 2 * TOP_LOGPROBS, rows, dtype=torch.int32, pin_memory=device.type == "cuda"
        )
        self._device = self._host.to(device)
        self._arrays = [column.numpy() for column in _columns(self._host, rows)]
        self._graphs: dict[Shape, Step] = {}

    def __call__(self, works: list[Work]) -> Results:
        shape = Shape.of(works)
        if works:
            graph_shape = self._graph_shape(shape)
            self._run(works, graph_shape or shape, replay=graph_shape is not None)
        tokens, marked, *logprobs = self._arrays
        return Results(tokens[: shape.rows].tolist(), marked[: shape.rows].tolist(), *logprobs)

    def warm_up(self) -> None:
        """Compile every kernel and capture the graphs now, on padding, and not under a request."""
        self._run([], Shape(1, 1, 1), replay=False)
        if self._kernels.device.type == "cuda":  # elsewhere a capture costs no more than a direct run
            for size in reversed(self._sizes.graphs):  # smaller graphs then fit in the largest one's memory
                self._run([], self._decoding(size), replay=True)
            # Capturing empties the allocator's cache. This takes all the scratch memory that a step needs.
            self._run([], Shape(self._sizes.step_tokens, self._sizes.slots, self._sizes.rows), replay=False)

    def claim_memory(self) -> None:
        """Write to the still unused KV cache, or early requests would wait for the system to map it."""
        for cache in self._caches:
            cache.keys.zero_()
            cache.values.zero_()

    def _graph_shape(self, shape: Shape) -> Shape | None:
        graphs = self._sizes.graphs
        index = bisect_left(graphs, shape.tokens)
        return self._decoding(graphs[index]) if shape.rows == shape.tokens and index < len(graphs) else None

    def _decoding(self, size: int) -> Shape:
        return Shape(size, min(size, self._sizes.slots), size)

    def _run(self, works: list[Work], shape: Shape, replay: bool) -> None:
        if replay and shape not in self._graphs:
            self._inputs.load([], shape)  # a capture may run the step, and real tokens must be counted once
            self._graphs[shape] = self._kernels.capture(partial(self._step, shape))
            self._fetch()
        self._inputs.load(works, shape)
        if replay:
            self._graphs[shape]()
        else:
            self._kernels.run(partial(self._step, shape))
        self._fetch()

    def _fetch(self) -> None:
        """The step's one wait for the device. After it the host's input buffer may be written again."""
        if self._device is not self._host:
            self._host.copy_(self._device)

    def _step(self, shape: Shape) -> None:
        commits, batch, rows = self._inputs.operands(shape)
        activations, logits = self._activations.first(shape.tokens), self.logits[: shape.rows]
        self._kernels.commit(commits, self._tables)
        self._decoder.read(batch, self._caches, activations, cache_only=not shape.rows)
        if shape.rows:
            self._decoder.predict(rows.sources, activations, logits)
            samples = Samples(*_columns(self._device, shape.rows))
            self._kernels.sample(logits, rows, self._tables, self._watermark, samples)


def _columns(buffer: Tensor, rows: int) -> list[Tensor]:
    """The fields of `Samples`, as views of one buffer."""
    tokens, marked, logprobs, ranks = buffer[:4]
    top_tokens, top_logprobs = buffer[4:].view(2, -1, TOP_LOGPROBS)
    columns = [
        tokens,
        marked,
        logprobs.view(torch.float32),
        ranks,
        top_tokens,
        top_logprobs.view(torch.float32),
    ]
    return [column[:rows] for column in columns]
