"""The sampler: a chain of kernels, each of which reads only what earlier ones wrote.

The passes over the vocabulary give each tile of a row its own program. Programs meet only in integer
sums and maxima, whose results do not depend on the order of arrival.
"""

from torch import Tensor

from sameseed.kernels.gpu.sampler.draw import draw
from sameseed.kernels.gpu.sampler.logprobs import report_logprobs
from sameseed.kernels.gpu.sampler.noise import choose_noise
from sameseed.kernels.gpu.sampler.scores import score
from sameseed.kernels.gpu.sampler.scratch import Scratch
from sameseed.kernels.gpu.sampler.truncation import truncate
from sameseed.kernels.operands import Rows, Samples, SlotTables, Watermark


def sample(logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples) -> None:
    scratch = Scratch(logits, tables.vocabulary)
    score(logits, rows, tables, scratch)
    truncate(rows, tables, scratch)
    choose_noise(rows, tables, watermark, scratch)
    draw(rows, scratch, out)
    report_logprobs(logits, rows, tables.vocabulary, scratch, out)
