"""Fills in the sizes that the settings leave open, from the model and the hardware."""

import gc
from dataclasses import replace

import torch

from sameseed.kernels.operands import PAGE_TOKENS
from sameseed.protocol.errors import SetupError
from sameseed.protocol.settings import Settings
from sameseed.workers import machine
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.pages import pages_for
from sameseed.workers.sizes import Sizes, default_slots, default_step_tokens

_GIB = 1 << 30
_GPU_RESERVE = 1.5 * _GIB  # for the graphs themselves and the allocator's waste
_CPU_KV_SHARE = 0.1  # of the memory, which other programs need too


def choose_sizes(settings: Settings, decoder: Decoder, context: int) -> Sizes:
    device = decoder.kernels.device.type
    sizes = Sizes(
        context=context,
        slots=settings.max_slots or default_slots(device),
        pages=0,
        step_tokens=settings.step_tokens or default_step_tokens(device),
        prefix_cache=settings.prefix_cache,
        speculate=settings.speculate,
        cheap_tokens=128 if device == "cuda" else max(8, settings.speculate + 1),
    )
    # A CPU pays for every padded row.
    graphs = buckets(sizes.rows, widest_gap=16 if device == "cuda" else 1)
    return replace(sizes, graphs=graphs, pages=_pages(settings.kv_cache_tokens, decoder, sizes))


def buckets(limit: int, widest_gap: int = 16) -> tuple[int, ...]:
    """1, 2, 4 and so on, in steps of at most `widest_gap`, and lastly `limit`."""
    sizes = [1]
    while sizes[-1] < limit:
        sizes.append(min(limit, sizes[-1] + min(sizes[-1], widest_gap)))
    return tuple(sizes)


def _pages(wanted_tokens: int | None, decoder: Decoder, sizes: Sizes) -> int:
    spec, on_gpu = decoder.spec, decoder.kernels.device.type == "cuda"
    token_bytes = 2 * len(spec.layers) * spec.kv_heads * spec.head_size * decoder.activation_dtype.itemsize
    room = _free_gpu_bytes(decoder, sizes) if on_gpu else machine.memory_bytes() - decoder.weight_bytes
    fitting = max(0, int(room // (token_bytes * PAGE_TOKENS)))
    needed = pages_for(wanted_tokens or sizes.context)
    if needed > fitting:
        tokens, setting = needed * PAGE_TOKENS, "kv_cache_tokens" if wanted_tokens else "max_model_len"
        raise SetupError(
            f"a KV cache of {tokens} tokens takes {tokens * token_bytes / _GIB:.1f} GiB,"
            f" and there is room for {fitting * PAGE_TOKENS} tokens: lower {setting}"
        )
    if wanted_tokens:
        return needed
    if on_gpu:
        return min(fitting, 2**31 // PAGE_TOKENS - 1)  # a token's place is an int32
    return max(needed, min(int(fitting * _CPU_KV_SHARE), needed * sizes.slots))


def _free_gpu_bytes(decoder: Decoder, sizes: Sizes) -> float:
    gc.collect()  # the start-up check's engines and their graphs refer to each other
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(decoder.kernels.device)
    return free - step_bytes(decoder, sizes) - _GPU_RESERVE


def step_bytes(decoder: Decoder, sizes: Sizes) -> int:
    """No less than an engine holds on a GPU, beside its weights and its pages."""
    spec, element = decoder.spec, decoder.activation_dtype.itemsize
    attended = spec.heads * spec.head_size
    tables = 4 * sizes.slots * (2 * spec.logits + spec.logits // 32 + 2 * sizes.context)
    token = 4 * spec.width + element * (
        2 * spec.width + spec.qkv_width + attended + spec.up_width + spec.mlp_width
    )
    row = 4 * (spec.logits + spec.logits // 32)  # logits and bans

    def scratch(tokens: int) -> int:
        """Attention keeps eight parts for each token, and the sampler two more rows of scores."""
        return tokens * 8 * (attended * element + 4 * spec.heads) + sizes.rows * 2 * (row + (16 << 10))

    # The graphs have a pool of their own, so their scratch memory comes on top of the other steps'.
    return (
        tables
        + sizes.step_tokens * token
        + sizes.rows * row
        + scratch(sizes.step_tokens)
        + scratch(sizes.rows)
    )
