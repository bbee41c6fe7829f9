"""A fixed row of the sampler's tables for each running sequence."""

import hashlib
import math
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sameseed.core.messages import GREEDY_BELOW, PackedBias, Request, Sampling
from sameseed.core.tokens.masks import mask_of, unpack
from sameseed.kernels.operands import NONE, Real, SlotTables, Whole
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence

_FLOAT32 = np.finfo(np.float32)


class Slots:
    def __init__(self, count: int, context: int, vocabulary: int, device: torch.device) -> None:
        def table(width: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(count, width, dtype=dtype, device=device)

        self.tables = SlotTables(
            reals=table(len(Real), torch.float32),
            wholes=table(len(Whole)),
            history=table(context),
            counts=table(vocabulary),
            in_prompt=table(-(-vocabulary // 32)),
            biases=table(vocabulary, torch.float32),
        )
        self.pool = Pool(count)
        self.bias_rows = Pool(count)
        self._bias_row_of = [NONE] * count

    def admit(self, sequence: Sequence) -> None:
        """Give the sequence a slot, and rewrite all that the sampler will read there."""
        request, tables = sequence.request, self.tables
        slot = sequence.slot = self.pool.take()
        self._bias_row_of[slot] = self._hold_bias(request.bias) if request.bias else NONE
        tokens, prompt_length = np.array(sequence.tokens, np.int32), len(request.prompt)
        repeatable = request.prompt if request.sampling.repetition_scope == "all" else ()
        _write(tables.reals[slot], _reals(request.sampling))
        _write(tables.wholes[slot], _wholes(request, self._bias_row_of[slot], tables.vocabulary))
        _write(tables.history[slot], tokens)
        _write(
            tables.counts[slot],
            np.bincount(tokens[prompt_length:], minlength=tables.vocabulary).astype(np.int32),
        )
        _write(tables.in_prompt[slot], mask_of(repeatable, tables.vocabulary).view(np.int32))
        sequence.committed = len(tokens)

    def release(self, sequence: Sequence) -> None:
        if self._bias_row_of[sequence.slot] != NONE:
            self.bias_rows.release(self._bias_row_of[sequence.slot])
        self.pool.release(sequence.slot)
        sequence.slot = NONE

    def _hold_bias(self, bias: PackedBias) -> int:
        row = self.bias_rows.find(bias.digest)
        if row is not None:
            self.bias_rows.share(row)
            return row
        row = self.bias_rows.take()
        dense = np.where(unpack(bias.bans, self.tables.vocabulary), np.float32(-np.inf), np.float32(0))
        dense[np.frombuffer(bias.ids, "<i4")] = np.frombuffer(bias.values, "<f4")
        _write(self.tables.biases[row], dense)
        self.bias_rows.name(row, bias.digest)
        return row


def noise_key(request: Request) -> tuple[int, int]:
    """The prompt is in the key, or one seed sent with many prompts would bend all their replies alike."""
    material = struct.pack(f"<Q{len(request.prompt)}i", request.seed % 2**64, *request.prompt)
    low, high = struct.unpack("<2i", hashlib.sha256(material).digest()[:8])
    return low, high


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


def _wholes(request: Request, bias_row: int, vocabulary: int) -> NDArray[np.int32]:
    row = np.empty(len(Whole), np.int32)
    row[Whole.TOP_K] = request.sampling.top_k if 0 < request.sampling.top_k < vocabulary else 0
    row[Whole.KEY_LOW], row[Whole.KEY_HIGH] = noise_key(request)
    row[Whole.BIAS_ROW] = bias_row
    row[Whole.PROMPT_LENGTH] = len(request.prompt)
    row[Whole.WATERMARKING] = request.sampling.watermarking
    return row


def _write(row: Tensor, values: NDArray[Any]) -> None:
    if row.is_cpu:
        row.numpy()[: len(values)] = values  # torch would wake its own threads, which then spin on our cores
    else:
        row[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)
