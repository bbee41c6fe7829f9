"""Runs the sampler on bare logits: one slot, and a row for each position in the reply."""

import math

import torch

from sameseed.core.tokens.masks import mask_of
from sameseed.kernels.operands import NONE, TOP_LOGPROBS, Real, Rows, Samples, SlotTables, Whole


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32)


def one_slot(
    vocabulary,
    *,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition=1.0,
    frequency=0.0,
    presence=0.0,
    prompt=(0,),
    reply=(),
    bias=None,
    key=(1, 2),
):
    reals = {
        Real.TEMPERATURE: temperature,
        Real.TOP_P: top_p,
        Real.LOG_MIN_P: math.log(min_p) if min_p else -math.inf,
        Real.REPETITION: repetition,
        Real.FREQUENCY: frequency,
        Real.PRESENCE: presence,
    }
    wholes = {
        Whole.TOP_K: top_k,
        Whole.KEY_LOW: key[0],
        Whole.KEY_HIGH: key[1],
        Whole.BIAS_ROW: NONE if bias is None else 0,
        Whole.PROMPT_LENGTH: len(prompt),
        Whole.WATERMARKING: 1,
    }
    return SlotTables(
        reals=torch.tensor([[reals[column] for column in Real]], dtype=torch.float32),
        wholes=integers([[wholes[column] for column in Whole]]),
        history=integers([[*prompt, *reply]]),
        counts=integers(reply).bincount(minlength=vocabulary).int()[None],
        in_prompt=torch.from_numpy(mask_of(prompt, vocabulary).view("int32"))[None],
        biases=(torch.zeros(vocabulary) if bias is None else bias)[None],
    )


def sample(
    kernels, logits, tables, positions, watermark=None, *, logprobs=NONE, processed=False, forced=NONE
):
    count = len(positions)
    absent = torch.full((count,), NONE, dtype=torch.int32)
    slots = torch.zeros_like(absent)
    asked = (slots + value for value in (forced, logprobs, processed))
    rows = Rows(slots, slots, integers(positions), absent[:, None], *asked, absent, absent)
    top = torch.zeros(count, TOP_LOGPROBS)
    out = Samples(absent.clone(), absent.clone(), torch.zeros(count), absent.clone(), top.int(), top)
    kernels.sample(logits.expand(count, -1), rows, tables, watermark, out)
    return out
