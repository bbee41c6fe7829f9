"""The sampler's tables on the device, which have a row for each slot."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sameseed.core.messages import GREEDY_BELOW, PackedBias, Sampling
from sameseed.core.tokens.masks import mask_of, unpack
from sameseed.kernels.operands import NONE, Real, SlotTables, Whole
from sameseed.workers.running.transfers import upload
from sameseed.workers.steps import SlotSetup

_FLOAT32 = np.finfo(np.float32)


def new_tables(slots: int, context: int, vocabulary: int, device: torch.device) -> SlotTables:
    def table(width: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(slots, width, dtype=dtype, device=device)

    return SlotTables(
        reals=table(len(Real), torch.float32),
        wholes=table(len(Whole)),
        history=table(context),
        counts=table(vocabulary),
        in_prompt=table(-(-vocabulary // 32)),
        biases=table(vocabulary, torch.float32),
    )


def set_up_slot(tables: SlotTables, setup: SlotSetup) -> None:
    """Rewrite all that the sampler will read of the slot, so that nothing of its last sequence is left."""
    slot, vocabulary = setup.slot, tables.vocabulary
    tokens = np.array([*setup.prompt, *setup.reply], np.int32)
    counts = np.zeros(vocabulary, np.int32)
    np.add.at(counts, tokens[len(setup.prompt) :], 1)
    repeatable = setup.prompt if setup.sampling.repetition_scope == "all" else ()
    upload(_reals(setup.sampling), tables.reals[slot])
    upload(_wholes(setup, vocabulary), tables.wholes[slot])
    upload(tokens, tables.history[slot])
    upload(counts, tables.counts[slot])
    upload(mask_of(repeatable, vocabulary).view(np.int32), tables.in_prompt[slot])
    if setup.bias:
        upload(_dense(setup.bias, vocabulary), tables.biases[setup.bias_row])


def noise_key(seed: int, prompt: Sequence[int]) -> tuple[int, int]:
    """The key covers the prompt too. Otherwise prompts sent with one seed would get correlated replies."""
    material = struct.pack(f"<Q{len(prompt)}i", seed % 2**64, *prompt)
    low, high = struct.unpack("<2i", hashlib.sha256(material).digest()[:8])
    return low, high


def _dense(bias: PackedBias, vocabulary: int) -> NDArray[np.float32]:
    row = np.where(unpack(bias.bans, vocabulary), np.float32(-np.inf), np.float32(0))
    row[np.frombuffer(bias.ids, "<i4")] = np.frombuffer(bias.values, "<f4")
    return row


def _reals(sampling: Sampling) -> NDArray[np.float32]:
    largest, smallest = float(_FLOAT32.max), float(_FLOAT32.tiny)
    row = np.empty(len(Real), np.float32)
    row[Real.TEMPERATURE] = 0 if sampling.temperature < GREEDY_BELOW else min(sampling.temperature, largest)
    row[Real.TOP_P] = sampling.top_p
    row[Real.LOG_MIN_P] = math.log(sampling.min_p) if sampling.min_p else -math.inf
    row[Real.REPETITION] = max(smallest, min(sampling.repetition_penalty, largest))
    row[Real.FREQUENCY] = sampling.frequency_penalty
    row[Real.PRESENCE] = sampling.presence_penalty
    return row


def _wholes(setup: SlotSetup, vocabulary: int) -> NDArray[np.int32]:
    row = np.empty(len(Whole), np.int32)
    row[Whole.TOP_K] = setup.sampling.top_k if 0 < setup.sampling.top_k < vocabulary else 0
    row[Whole.KEY_LOW], row[Whole.KEY_HIGH] = noise_key(setup.seed, setup.prompt)
    row[Whole.BIAS_ROW] = NONE if setup.bias_row is None else setup.bias_row
    row[Whole.PROMPT_LENGTH] = len(setup.prompt)
    row[Whole.WATERMARKING] = setup.sampling.watermarking
    return row
