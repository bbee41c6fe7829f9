"""Trials of the sampler, with every setting mixed in one batch, and of the commit."""

import math
from dataclasses import fields

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import (
    NONE,
    TOP_LOGPROBS,
    Commits,
    Real,
    Rows,
    Samples,
    SlotTables,
    Watermark,
    Whole,
)
from sameseed.workers.check.trial import Trial, batch_of, indexes, moved, unwritten

LONGEST_PROMPT, LONGEST_REPLY, MOST_DRAFTS = 12, 24, 3
COMMON_TOKENS = 3  # histories hold only these, so that watermark contexts repeat
PADDING_LOGITS = 5


class SamplerTrial(Trial):
    name = "sampler"

    def draw_inputs(self) -> None:
        self.precision = torch.float32
        self.words = -(-self.shape.vocabulary // 32)
        self.logits = torch.stack([self.draw_logits() for _ in range(self.rows)])
        self.tables = self.draw_tables(slots=self.rows)
        self.sampled = self.draw_rows()
        self.watermark = self.draw_watermark()

    def draw_logits(self) -> Tensor:
        logits = self.normal(self.shape.vocabulary + PADDING_LOGITS, scale=self.pick.choice([0.3, 1, 4]))
        logits[:COMMON_TOKENS] = logits.max() - self.normal(COMMON_TOKENS).abs()  # so that drafts matter
        logits[-1] = logits.max() + 1
        logits -= self.pick.choice([0, 0, 20])
        if self.pick.random() < 0.05:
            logits[self.pick.randrange(self.shape.vocabulary)] = self.pick.choice(
                [math.nan, math.inf, -math.inf]
            )
        return logits.round() if self.pick.random() < 0.25 else logits  # with ties

    def draw_tables(self, slots: int) -> SlotTables:
        vocabulary = self.shape.vocabulary
        biases = self.normal(2, vocabulary).masked_fill(self.integers(4, 2, vocabulary) == 0, -torch.inf)
        return SlotTables(
            reals=torch.tensor([self.draw_reals() for _ in range(slots)]),
            wholes=torch.tensor([self.draw_wholes() for _ in range(slots)], dtype=torch.int32),
            history=self.integers(COMMON_TOKENS, slots, LONGEST_PROMPT + LONGEST_REPLY),
            counts=(self.integers(10, slots, vocabulary) - 6).clamp(min=0),
            in_prompt=self.bitmask(slots * self.words).view(slots, self.words),
            biases=biases,
        )

    def draw_reals(self) -> list[float]:
        choices = {
            Real.TEMPERATURE: [0, 1e-5, 0.5, 1, 1, 1.3, 3, 50],
            Real.TOP_P: [1, 1, 1, 0, 0.031, 0.317, 0.913],
            Real.LOG_MIN_P: [-math.inf, -math.inf, -math.inf, 0, -0.4, -3.1],
            Real.REPETITION: [1, 1, 0.7, 1.6],
            Real.FREQUENCY: [0, 0, -0.8, 1.1],
            Real.PRESENCE: [0, 0, -1.2, 0.9],
        }
        return [float(self.pick.choice(choices[column])) for column in Real]

    def draw_wholes(self) -> list[int]:
        vocabulary = self.shape.vocabulary
        choices = {
            Whole.TOP_K: [0, 0, 0, 1, 2, 5, 50, vocabulary // 2, vocabulary + 9],
            Whole.KEY_LOW: [self.pick.randrange(-(2**31), 2**31)],
            Whole.KEY_HIGH: [self.pick.randrange(-(2**31), 2**31)],
            Whole.BIAS_ROW: [NONE, NONE, 0, 1],
            Whole.PROMPT_LENGTH: [self.pick.randint(1, LONGEST_PROMPT)],
            Whole.WATERMARKING: [0, 1, 1, 1],
        }
        return [self.pick.choice(choices[column]) for column in Whole]

    def draw_rows(self) -> Rows:
        def column(*choices: int) -> Tensor:
            return torch.tensor(self.pick.choices(choices, k=self.rows), dtype=torch.int32)

        positions = column(0, 1, 2, *range(LONGEST_REPLY))
        drafted = torch.minimum(column(0, *range(MOST_DRAFTS + 1)), positions)
        drafts = self.integers(COMMON_TOKENS, self.rows, MOST_DRAFTS)
        return Rows(
            sources=torch.arange(self.rows, dtype=torch.int32),
            slots=self.integers(self.rows, self.rows),
            positions=positions,
            drafts=drafts.masked_fill(torch.arange(MOST_DRAFTS) >= drafted[:, None], NONE),
            forced=column(*[NONE] * 12, self.pick.randrange(self.shape.vocabulary)),
            logprobs=column(NONE, NONE, NONE, 0, 3, TOP_LOGPROBS),
            processed=column(0, 1),
            ban_starts=column(*[NONE] * 10, *[1] * 6, 1 + self.words),
            bans=torch.cat([self.bitmask(1 + self.words), torch.full((self.words,), -1, dtype=torch.int32)]),
        )

    def draw_watermark(self) -> Watermark | None:
        return None

    def bitmask(self, words: int) -> Tensor:
        return self.integers(256, words * 4).to(torch.uint8).view(torch.int32)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        columns = {
            field.name: batch_of(kernels, getattr(self.sampled, field.name), rows, padding, NONE)
            for field in fields(Rows)
            if field.name != "bans"
        }
        chosen = Rows(**columns, bans=moved(self.sampled.bans, kernels))
        logits, out = (
            batch_of(kernels, self.logits, rows, padding),
            blank_samples(kernels, len(rows) + padding),
        )
        kernels.sample(logits, chosen, moved(self.tables, kernels), self.watermark, out)
        return [getattr(out, field.name) for field in fields(out)]


class WatermarkTrial(SamplerTrial):
    name = "watermarking sampler"

    def draw_watermark(self) -> Watermark:
        return Watermark(
            keys=(self.pick.getrandbits(64), self.pick.getrandbits(64)),
            second_key_below=self.pick.choice([0, 2**30, 2**31, 2**32]),
            width=self.pick.choice([1, 2, 3, 4, 4, 6]),
            pad=self.pick.random() < 0.5,
            history=self.pick.choice([0, 3, 9, 8192]),
            search_prompt=self.pick.random() < 0.5,
        )


class CommitTrial(Trial):
    """Its rows are slots, each of which gets the same token twice and then another."""

    name = "commit"

    def draw_inputs(self) -> None:
        self.tables = SamplerTrial(
            self.shape, self.weights, self.activations, self.pick.getrandbits(32)
        ).tables
        self.tokens = self.integers(self.shape.vocabulary, self.rows, 2)[:, [0, 0, 1]]

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        tables = moved(self.tables, kernels)
        commits = Commits(
            slots=indexes(kernels, [row for row in rows for _ in range(3)] + [NONE] * padding),
            indexes=indexes(kernels, [row % 9 + i for row in rows for i in range(3)] + [0] * padding),
            tokens=indexes(kernels, self.tokens[rows].flatten().tolist() + [0] * padding),
        )
        kernels.commit(commits, tables)
        return [tables.history[rows], tables.counts[rows]]


def blank_samples(kernels: Kernels, rows: int) -> Samples:
    def zeros(*size: int) -> Tensor:
        return torch.zeros(size, device=kernels.device)

    return Samples(
        tokens=unwritten(kernels, rows, dtype=torch.int32),
        marked=unwritten(kernels, rows, dtype=torch.int32),
        logprobs=zeros(rows),
        ranks=unwritten(kernels, rows, dtype=torch.int32),
        top_tokens=unwritten(kernels, rows, TOP_LOGPROBS, dtype=torch.int32),
        top_logprobs=zeros(rows, TOP_LOGPROBS),
    )
