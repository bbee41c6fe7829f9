"""Fills in the sizes that the settings leave open, from the model and the hardware."""

import gc
from dataclasses import replace

import torch

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.operands import PAGE_TOKENS
from sameseed.workers import machine
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.scheduling.pages import pages_for
from sameseed.workers.scheduling.sizes import Sizes, default_slots, default_step_tokens

_GIB = 1 << 30
_GPU_RESERVE = 1.5 * _GIB  # for the graphs themselves and the allocator's waste
_CPU_SHARE = 0.8  # of the memory at most, since Ray and the system need the rest
_CPU_KV_SHARE = 0.125  # of that by default, unless one context takes more


def choose_sizes(settings: Settings, decoder: Decoder, context: int) -> Sizes:
    device = decoder.kernels.device.type
    slots, step_tokens = _slots_and_step_tokens(settings, device)
    sizes = Sizes(
        context=context,
        slots=slots,
        pages=0,
        step_tokens=step_tokens,
        prefix_cache=settings.prefix_cache,
        speculate=settings.speculate,
        cheap_tokens=128 if device == "cuda" else max(8, settings.speculate + 1),
    )
    pages = _pages(settings.kv_cache_tokens, decoder, sizes)
    # A CPU pays for every padded row.
    graphs = buckets(sizes.rows, widest_gap=16 if device == "cuda" else 1)
    return replace(sizes, graphs=graphs, pages=pages)


def _slots_and_step_tokens(settings: Settings, device: str) -> tuple[int, int]:
    """A step has a token for each running sequence, so more slots than that would stay empty."""
    step_tokens = settings.step_tokens or max(default_step_tokens(device), settings.max_slots or 0)
    slots = settings.max_slots or min(default_slots(device), step_tokens)
    if slots > step_tokens:
        raise SetupError(f"max_slots is {slots}, but a step_tokens of {step_tokens} can run only that many")
    return slots, step_tokens


def buckets(limit: int, widest_gap: int = 16) -> tuple[int, ...]:
    """1, 2, 4 and so on, in steps of at most `widest_gap`, and lastly `limit`."""
    sizes = [1]
    while sizes[-1] < limit:
        sizes.append(min(limit, sizes[-1] + min(sizes[-1], widest_gap)))
    return tuple(sizes)


def _pages(wanted_tokens: int | None, decoder: Decoder, sizes: Sizes) -> int:
    spec, on_gpu = decoder.spec, decoder.kernels.device.type == "cuda"
    token_bytes = 2 * len(spec.layers) * spec.kv_heads * spec.head_size * decoder.activation_dtype.itemsize
    free = _free_gpu_bytes(decoder) if on_gpu else machine.memory_bytes() * _CPU_SHARE - decoder.weight_bytes
    if (buffers := step_bytes(decoder, sizes)) > free:
        raise SetupError(
            f"max_slots {sizes.slots} and step_tokens {sizes.step_tokens} take {buffers / _GIB:.1f} GiB,"
            f" and the weights leave {max(free, 0) / _GIB:.1f} GiB"
        )
    fitting = int((free - buffers) // (token_bytes * PAGE_TOKENS))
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


def _free_gpu_bytes(decoder: Decoder) -> float:
    gc.collect()  # the start-up check's engines and their graphs refer to each other
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(decoder.kernels.device)
    return free - _GPU_RESERVE


def step_bytes(decoder: Decoder, sizes: Sizes) -> int:
    """No less than an engine holds, beside its weights and its pages."""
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
