import torch

from sameseed.kernels.gpu.delta_rule import convolution
from sameseed.kernels.operands import CONVOLUTION_TOKENS, NONE, DeltaRule, StateMoves
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.check.kernels import relative_error
from sameseed.workers.check.trial import indexes, moved, unwritten
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.device.test_kernels import normal


def test_a_state_saved_after_any_token_continues_with_the_same_bits(kernels):
    """The middle chunk spans two tiles. It saves after its first token, and last to the cell it loaded."""
    key_heads, heads, key_size, value_size = (16, 32, 128, 128) if ON_GPU else (2, 4, 6, 3)
    channels, middle = 2 * key_heads * key_size + heads * value_size, convolution.TOKENS.value + 1
    taps, gates = (
        normal(kernels, torch.float32, *size) for size in [(CONVOLUTION_TOKENS, channels), (2, heads)]
    )
    rule = DeltaRule(key_heads, heads, key_size, value_size, True, taps, gates[0].abs() / 20, gates[1])
    x = normal(kernels, torch.float32, 2 + middle + 1, channels + 2 * heads)

    def advance(kernels, cache, first, load, saves):
        moves = StateMoves(*(indexes(kernels, part) for part in ([0, len(saves)], [load], saves)))
        out = unwritten(kernels, len(saves), heads * value_size)
        kernels.delta_rule(moved(x[first:][: len(saves)], kernels), moved(rule, kernels), moves, cache, out)
        return out.cpu()

    cache, reference = kernels.state_cache(2, rule), ReferenceKernels()
    whole = advance(kernels, cache, 0, NONE, [NONE] * len(x))
    chunks = [
        (0, NONE, [NONE, 0]),
        (2, 0, [1, *[NONE] * (middle - 2), 0]),
        (2 + middle, 0, [NONE]),
        (3, 1, [1]),
    ]
    for first, load, saves in chunks:
        assert advance(kernels, cache, first, load, saves).equal(whole[first : first + len(saves)])
    expected = advance(reference, reference.state_cache(1, rule), 0, NONE, [NONE] * len(x))
    assert relative_error(whole, expected) < 1e-5
