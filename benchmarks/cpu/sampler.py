"""The sampler alone, against transformers' processors: penalties, 65,929 bans and top-p on 32 rows."""

import json
import random
from functools import partial

import torch
import transformers

from benchmarks.rounds import Figures, alternate, seconds
from benchmarks.workloads import PENALTIES
from sameseed.core.messages import Sampling
from sameseed.frontend.bias import normalize
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import NONE, TOP_LOGPROBS, Rows, Samples, SlotTables
from sameseed.workers import machine
from sameseed.workers.running.slot_tables import new_tables, set_up_slot
from sameseed.workers.steps import SlotSetup

ROWS, VOCABULARY, BANS, HALF_HISTORY = 32, 151_936, 65_929, 128


def compare(rounds: int) -> dict[str, Figures]:
    pick = random.Random(0)
    logits = 3 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    banned = pick.sample(range(VOCABULARY), BANS)
    histories = [tuple(pick.choices(range(VOCABULARY), k=2 * HALF_HISTORY)) for _ in range(ROWS)]

    kernels, tables = NumbaKernels(machine.cores()), _tables(histories, banned)
    numbers, absent = torch.arange(ROWS, dtype=torch.int32), torch.full((ROWS,), NONE, dtype=torch.int32)
    zeros = numbers * 0
    rows = Rows(
        numbers, numbers, zeros + HALF_HISTORY, absent[:, None], absent, absent, zeros, absent, absent
    )
    top = torch.zeros(ROWS, TOP_LOGPROBS)
    out = Samples(absent.clone(), absent.clone(), torch.zeros(ROWS), absent.clone(), top.int(), top)

    # transformers has no frequency or presence penalty, so it does a little less.
    ids = torch.tensor(histories)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(PENALTIES["repetition_penalty"]),
            transformers.SuppressTokensLogitsProcessor(banned),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopPLogitsWarper(0.95),
        ]
    )
    actions = {
        "sameseed": lambda: kernels.sample(logits, rows, tables, None, out),
        "transformers": lambda: processors(ids, logits).softmax(dim=-1).multinomial(1),
    }
    # Each is timed on its second call, when the other's threads have gone to sleep.
    contenders = {
        name: lambda f=f: {"32 rows, ms": 1000 * [seconds(f), seconds(f)][1]} for name, f in actions.items()
    }
    return alternate(contenders, rounds)


def _tables(histories: list[tuple[int, ...]], banned: list[int]) -> SlotTables:
    tables = new_tables(ROWS, 2 * HALF_HISTORY, VOCABULARY, torch.device("cpu"))
    bias = normalize(json.dumps(dict.fromkeys(banned, -100)).encode(), VOCABULARY)
    setup = partial(
        SlotSetup, sampling=Sampling(temperature=0.8, top_p=0.95, **PENALTIES), bias_row=0, bias=bias
    )
    for slot, history in enumerate(histories):
        prompt, reply = history[:HALF_HISTORY], list(history[HALF_HISTORY:])
        set_up_slot(tables, setup(slot=slot, prompt=prompt, reply=reply, seed=slot))
    return tables
