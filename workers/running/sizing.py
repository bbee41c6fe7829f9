"""Fills in the sizes that the settings leave open, from the model and the hardware."""

import gc
from dataclasses import replace

import torch

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.operands import ADAPTER_BLOCK, CONVOLUTION_TOKENS, PAGE_TOKENS, blocks_for, pages_for
from sameseed.workers import machine
from sameseed.workers.model.adapters import adapter_bytes
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.scheduling.defaults import DEFAULT_ADAPTERS, default_slots, default_step_tokens
from sameseed.workers.scheduling.sizes import Sizes

_GIB = 1 << 30
_GPU_RESERVE = 1.5 * _GIB  # for the graphs themselves and the allocator's waste
_CPU_SHARE = 0.8  # of the memory at most, since Ray and the system need the rest
_CPU_KV_SHARE = 0.125  # of that by default, unless one context takes more
_SLOT_SHARE, _SNAPSHOT_SHARE = 0.4, 0.1  # of the free memory, that recurrent states take at most by default


def choose_sizes(settings: Settings, decoder: Decoder, context: int) -> Sizes:
    device = decoder.kernels.device.type
    slots, step_tokens = _slots_and_step_tokens(settings, device)
    sizes = Sizes(
        context=context,
        slots=slots,
        pages=0,
        step_tokens=step_tokens,
        # A GPU's KV cache takes all the memory that is not set aside now.
        adapters=settings.max_adapters
        or (DEFAULT_ADAPTERS if device == "cpu" or expects_adapters(settings) else 0),
        adapter_rank=settings.max_adapter_rank,
        prefix_cache=settings.prefix_cache,
        speculate=settings.speculate,
        cheap_tokens=128 if device == "cuda" else max(8, settings.speculate + 1),
        overlap=device == "cuda" and not settings.speculate,
    )
    own_free = _free_gpu_bytes(decoder) if device == "cuda" else _free_cpu_bytes(decoder)
    free = decoder.shard.least(own_free, decoder.kernels.device)  # all shards must have the same sizes
    if expects_adapters(settings):
        free -= _adapters_bytes(decoder, sizes, free)
    if settings.admin_routes and device == "cuda":
        free -= _reload_bytes(decoder)
    if state_bytes := decoder.cache_bytes.get(None, 0):
        sizes = _with_states(sizes, state_bytes, free, settings.max_slots is not None)
    if settings.max_replicas and sizes.slots < slots:  # it would wait for a load that never comes
        raise SetupError(
            f"the autoscaler counts on {slots} slots, but this model's recurrent states are large:"
            f" set max_slots to {sizes.slots}"
        )
    if (buffers := step_bytes(decoder, sizes) + state_bytes * sizes.cache_size(None)) > free:
        raise SetupError(
            f"max_slots {sizes.slots} and step_tokens {sizes.step_tokens} take {buffers / _GIB:.1f} GiB,"
            f" and the weights leave {max(free, 0) / _GIB:.1f} GiB"
        )
    sizes = _with_pages(sizes, decoder, settings.kv_cache_tokens, free - buffers)
    # A CPU pays for every padded row, and its larger steps gain nothing from a replay.
    graphs = buckets(step_tokens) if device == "cuda" else tuple(range(1, sizes.rows + 1))
    return replace(sizes, graphs=graphs)


def expects_adapters(settings: Settings) -> bool:
    return bool(settings.adapters or settings.admin_routes or settings.max_adapters)


def _adapters_bytes(decoder: Decoder, sizes: Sizes, free: float) -> int:
    """Their tables, and the partial sums of one update."""
    tables = sizes.adapters * adapter_bytes(decoder, sizes.adapter_rank)
    if tables > free:
        raise SetupError(
            f"max_adapters {sizes.adapters} and max_adapter_rank {sizes.adapter_rank} take"
            f" {tables / _GIB:.1f} GiB, and the weights leave {max(free, 0) / _GIB:.1f} GiB"
        )
    rows = ADAPTER_BLOCK * blocks_for(sizes.step_tokens, sizes.adapters)
    return tables + 2 * rows * 8 * 4 * (sizes.adapter_rank + 16)  # eight slices in float32, in two pools


def _reload_bytes(decoder: Decoder) -> int:
    """New weights are loaded beside the old: one layer at a time, and then all that lies outside them."""
    in_layers = sum(matrix.nbytes for matrix in decoder.layer_matrices)
    return max(decoder.weight_bytes - in_layers, 2 * in_layers // len(decoder.layers))  # packing copies


def _slots_and_step_tokens(settings: Settings, device: str) -> tuple[int, int]:
    """A step has a token for each running sequence, so more slots than that would stay empty."""
    step_tokens = settings.step_tokens or max(default_step_tokens(device), settings.max_slots or 0)
    slots = settings.max_slots or min(default_slots(device), step_tokens)
    if slots > step_tokens:
        raise SetupError(f"max_slots is {slots}, but a step_tokens of {step_tokens} can run only that many")
    return slots, step_tokens


def buckets(limit: int) -> tuple[int, ...]:
    """Graph sizes up to `limit`. The larger ones fill whole matmul tiles, so that padding costs little."""
    sizes = [1]
    while (size := sizes[-1]) < limit:
        gap = min(size, 16) if size < 256 else 64 if size < 1024 else max(128, size // 2048 * 128)
        sizes.append(min(limit, size + gap))
    return tuple(sizes)


def _with_states(sizes: Sizes, state_bytes: int, free: float, slots_are_set: bool) -> Sizes:
    """A state can take as much as thousands of tokens, so a large model gets fewer slots by default."""
    slots = sizes.slots if slots_are_set else max(1, min(sizes.slots, int(free * _SLOT_SHARE / state_bytes)))
    snapshots = min(int(free * _SNAPSHOT_SHARE / state_bytes), 4 * slots) if sizes.prefix_cache else 0
    return replace(sizes, slots=slots, spare_states=max(snapshots, 2 * sizes.speculate, 1))


def _with_pages(sizes: Sizes, decoder: Decoder, wanted_tokens: int | None, room: float) -> Sizes:
    """The main pool is that of full attention, or of the window if every layer has one."""
    main, *others = sorted(window for window in decoder.cache_bytes if window is not None)
    window = max(others, default=0)
    main_bytes, window_bytes = decoder.cache_bytes[main], sum(decoder.cache_bytes[each] for each in others)
    needed = pages_for(wanted_tokens) if wanted_tokens else sizes.most_pages(main)
    window_pages = sizes.most_pages(window) if window else 0
    in_both = int(room // (main_bytes + window_bytes))  # if the pools were equally large

    def fitting() -> int:
        return int((room - window_pages * window_bytes) // main_bytes)

    if needed > fitting():
        size = needed * main_bytes + window_pages * window_bytes
        setting = "kv_cache_tokens" if wanted_tokens else "max_model_len"
        if None in decoder.cache_bytes and sizes.slots > 1:
            setting += f", or max_slots, since each of the {sizes.slots} has a recurrent state"
        raise SetupError(
            f"a KV cache of {needed * PAGE_TOKENS} tokens takes {size / _GIB:.1f} GiB,"
            f" and there is room for {max(fitting(), in_both) * PAGE_TOKENS} tokens: lower {setting}"
        )
    if window:  # add a window for each slot, and as many again for the prefix cache
        ample = window_pages + 2 * sizes.slots * (pages_for(window) + 1)
        window_pages = max(
            window_pages, min(ample, in_both, int((room - needed * main_bytes) // window_bytes))
        )
    if wanted_tokens:
        pages = needed
    elif decoder.kernels.device.type == "cuda":
        pages = min(fitting(), 2**31 // PAGE_TOKENS - 1)  # a token's place is an int32
    else:
        pages = max(needed, min(int(fitting() * _CPU_KV_SHARE), needed * sizes.slots))
    return replace(sizes, pages=pages, window_pages=min(window_pages, pages) or None)


def _free_cpu_bytes(decoder: Decoder) -> float:
    return machine.memory_bytes() * _CPU_SHARE / decoder.shard.count - decoder.weight_bytes


def _free_gpu_bytes(decoder: Decoder) -> float:
    gc.collect()  # the start-up check's engines and their graphs refer to each other
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(decoder.kernels.device)
    return free - _GPU_RESERVE


def step_bytes(decoder: Decoder, sizes: Sizes) -> int:
    """An upper bound on what an engine holds beside its weights and its caches."""
    spec, element = decoder.spec, decoder.activation_dtype.itemsize
    tables = 4 * sizes.slots * (2 * spec.logits + spec.logits // 32 + 2 * sizes.context)
    row = 4 * (spec.logits + spec.logits // 32)  # logits and bans
    # Attention keeps eight partial results for each token, and the sampler two more rows of scores.
    head_sizes = {layer.head_size or spec.head_size for layer in spec.layers if not layer.delta}
    scratch = sizes.step_tokens * 8 * spec.heads * sum(size * element + 4 for size in head_sizes)
    scratch += sizes.rows * 2 * (row + (16 << 10))
    # The delta rule keeps its inputs in float32: those of each token, and the last ones of each sequence.
    for delta in {layer.delta for layer in spec.layers if layer.delta}:
        width = 2 * delta.key_heads * delta.key_size + delta.value_heads * (delta.value_size + 2)
        scratch += 4 * width * (sizes.step_tokens + (CONVOLUTION_TOKENS - 1) * sizes.slots)
    # Routing keeps each token's choices, and each expert's first and last row.
    mixtures = {layer.experts for layer in spec.layers if layer.experts}
    scratch += sum(4 * (sizes.step_tokens * experts.chosen + 2 * experts.count) for experts in mixtures)
    # A matrix whose columns are reordered takes a copy of its input. Experts have several rows a token.
    matrices = (decoder.head.matrix, *decoder.layer_matrices)
    reordered = [matrix.inputs for matrix in matrices if matrix.coding and matrix.coding.order is not None]
    copies = max((experts.chosen for experts in mixtures), default=1)
    scratch += sizes.step_tokens * copies * max(reordered, default=0) * element
    if decoder.shard.count > 1:  # a gather holds everyone's parts, beside the room for the joined ones
        widest = max(matrix.inputs for matrix in matrices) * copies
        looked_up = decoder.shard.count * max(
            4 * spec.width, len(spec.layers) * spec.per_layer_width * element
        )
        scratch += sizes.step_tokens * (3 * widest * element + looked_up) + 2 * sizes.rows * row
    # The graphs have a memory pool of their own, and each is also run once outside it.
    return tables + sizes.step_tokens * decoder.activation_bytes_per_token + sizes.rows * row + 2 * scratch
