"""The sampler alone, against transformers' processors: penalties, 65,929 bans and top-p on 32 rows."""

import json
import random

import torch
import transformers

from benchmarks.rounds import Figures, alternate, seconds
from benchmarks.workloads import PENALTIES
from sameseed.core.messages import Request, Sampling
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.bias import normalize
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import NONE, TOP_LOGPROBS, Rows, Samples
from sameseed.workers import machine
from sameseed.workers.rules import Rules
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.slots import Slots

ROWS, VOCABULARY, BANS, HALF_HISTORY = 32, 151_936, 65_929, 128


def compare(rounds: int) -> dict[str, Figures]:
    pick = random.Random(0)
    logits = 3 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    banned = pick.sample(range(VOCABULARY), BANS)
    histories = [tuple(pick.choices(range(VOCABULARY), k=2 * HALF_HISTORY)) for _ in range(ROWS)]

    kernels, slots = NumbaKernels(machine.cores()), _slots(histories, banned)
    numbers, absent = torch.arange(ROWS, dtype=torch.int32), torch.full((ROWS,), NONE, dtype=torch.int32)
    rows = Rows(numbers, numbers, numbers * 0 + HALF_HISTORY, absent[:, None], absent, absent, absent, absent)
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
        "sameseed": lambda: kernels.sample(logits, rows, slots.tables, None, out),
        "transformers": lambda: processors(ids, logits).softmax(dim=-1).multinomial(1),
    }
    # Each is timed on its second call, when the other's threads have gone to sleep.
    contenders = {
        name: lambda f=f: {"32 rows, ms": 1000 * [seconds(f), seconds(f)][1]} for name, f in actions.items()
    }
    return alternate(contenders, rounds)


def _slots(histories: list[tuple[int, ...]], banned: list[int]) -> Slots:
    slots = Slots(ROWS, 2 * HALF_HISTORY, VOCABULARY, torch.device("cpu"))
    bias = normalize(json.dumps(dict.fromkeys(banned, -100)).encode(), VOCABULARY)
    sampling, vocabulary = Sampling(temperature=0.8, top_p=0.95, **PENALTIES), Vocabulary([b"a"] * VOCABULARY)
    for seed, history in enumerate(histories):
        prompt, reply = history[:HALF_HISTORY], history[HALF_HISTORY:]
        request = Request(
            id="", prompt=prompt, reply=reply, seed=seed, max_tokens=999, sampling=sampling, bias=bias
        )
        slots.admit(Sequence(request, Rules(request, vocabulary)))
    return slots
