"""In Triton a tensor's layout orders its sums. So a shard must reduce in the layouts of one device."""

import re

import pytest

from harness.model_kinds import KINDS
from sameseed.kernels import gpu
from sameseed.kernels.gpu.launch import Card
from sameseed.workers.model.shard import Shard
from sameseed.workers.running.runner import Runner
from sameseed.workers.scheduling.sizes import Sizes
from tests.kernels.gpu.support import absent_card, without_weights

SIZES = Sizes(context=16, slots=2, pages=2, step_tokens=2)


def reductions(spec, count):
    """Each one's kernel, axis and operand type, with the layouts spelled out."""
    kernels = gpu.TritonKernels("meta", Card("sm_90", 132, 227 << 10))
    kernels.matmul = kernels.expert_matmul = lambda *_: (
        None
    )  # other tests show that no tile changes their bits
    shard = Shard(0, count, lambda own: own.expand(count, *own.shape))
    with absent_card(90) as compiled:
        decoder = without_weights(kernels, spec, shard=shard)
        Runner(decoder, SIZES, spec.logits, None)._read(tokens=2, sequences=2)
    found = set()
    for kernel in compiled.values():
        code = kernel.asm["ttgir"]
        layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", code, re.MULTILINE))
        for axis, operand in re.findall(r'"tt\.reduce".*?axis = (\d).*?\}\) : \((.*?)\) ->', code, re.DOTALL):
            found.add(
                (
                    kernel.name,
                    axis,
                    re.sub(r"#\w+", lambda name, all=layouts: all.get(name[0], name[0]), operand),
                )
            )
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_eight_shards_sum_in_the_layouts_of_one_device(kind):
    whole = reductions(KINDS[kind].full, 1)
    assert {"attend_parts", "fold_parts", "normalize_row"} <= {name for name, _, _ in whole}
    assert reductions(KINDS[kind].full, 8) == whole
