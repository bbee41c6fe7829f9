"""The choice of one token, step by step and with a sort."""

import torch
from torch import Tensor

from sameseed.kernels.operands import (
    LOGIT_LIMIT,
    NO_TOKEN_LEFT,
    NONE,
    NOT_FINITE,
    Real,
    Rows,
    Samples,
    SlotTables,
    Watermark,
    Whole,
)
from sameseed.kernels.reference import noise


def sample_row(
    logits: Tensor, rows: Rows, row: int, tables: SlotTables, watermark: Watermark | None, out: Samples
) -> None:
    token, marked = choose(logits[: tables.vocabulary], rows, row, tables, watermark)
    out.tokens[row], out.marked[row] = token, marked
    alternatives = int(rows.logprobs[row])
    if alternatives == NONE or token < 0:
        return
    if rows.processed[row]:
        logits = drawn_from(logits[: tables.vocabulary], rows, row, tables, token)
    logprobs, real = logits.log_softmax(dim=0), logits[: tables.vocabulary]
    out.logprobs[row], out.ranks[row] = logprobs[token], 1 + (real > real[token]).sum()
    top = real.argsort(descending=True, stable=True)[:alternatives]
    out.top_tokens[row, : len(top)] = NONE
    top = top[real[top] > -torch.inf]
    out.top_tokens[row, : len(top)], out.top_logprobs[row, : len(top)] = top, logprobs[top]


def drawn_from(logits: Tensor, rows: Rows, row: int, tables: SlotTables, token: int) -> Tensor:
    """The scores whose softmax gave `token`."""
    slot = int(rows.slots[row])
    if rows.forced[row] != NONE or tables.reals[slot, Real.TEMPERATURE] == 0:
        return torch.where(torch.arange(len(logits), device=logits.device) == token, 0, -torch.inf)
    scores = adjusted(logits, rows, row, tables)
    return truncated(scores, tables.reals[slot], int(tables.wholes[slot, Whole.TOP_K]))


def choose(
    logits: Tensor, rows: Rows, row: int, tables: SlotTables, watermark: Watermark | None
) -> tuple[int, bool]:
    if not logits.isfinite().all():
        return NOT_FINITE, False
    if rows.forced[row] != NONE:
        return int(rows.forced[row]), False
    scores = adjusted(logits, rows, row, tables)
    if scores.max() == -torch.inf:
        return NO_TOKEN_LEFT, False
    slot = int(rows.slots[row])
    if tables.reals[slot, Real.TEMPERATURE] == 0:
        return int(scores.argmax()), False
    gumbel, marked = row_noise(rows, row, tables, watermark)
    scores = truncated(scores, tables.reals[slot], int(tables.wholes[slot, Whole.TOP_K]))
    return int((scores + gumbel.to(scores.device)).argmax()), marked


def adjusted(logits: Tensor, rows: Rows, row: int, tables: SlotTables) -> Tensor:
    """Bias, then penalties, then bans."""
    slot, vocabulary = int(rows.slots[row]), tables.vocabulary
    reals, bias_row = tables.reals[slot], int(tables.wholes[slot, Whole.BIAS_ROW])
    counts = tables.counts[slot] + drafts_of(rows, row).bincount(minlength=vocabulary)
    scores = logits if bias_row == NONE else logits + tables.biases[bias_row]
    banned = scores == -torch.inf
    if rows.ban_starts[row] != NONE:
        banned |= bits(rows.bans[int(rows.ban_starts[row]) :], vocabulary)

    repeated = (counts > 0) | bits(tables.in_prompt[slot], vocabulary)
    penalised = torch.where(scores < 0, scores * reals[Real.REPETITION], scores / reals[Real.REPETITION])
    scores = torch.where(repeated, penalised, scores)
    scores = scores - reals[Real.FREQUENCY] * counts - reals[Real.PRESENCE] * (counts > 0)
    return scores.clamp(-LOGIT_LIMIT, LOGIT_LIMIT).masked_fill(banned, -torch.inf)


def truncated(scores: Tensor, reals: Tensor, top_k: int) -> Tensor:
    """Temperature, top-k, top-p and min-p. The best score becomes 0, and a dropped one -inf."""
    scores = (scores - scores.max()) / reals[Real.TEMPERATURE]
    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if reals[Real.TOP_P] < 1:
        ordered = scores.sort(descending=True).values
        mass = ordered.double().softmax(dim=0)
        kept = int((mass.cumsum(dim=0) - mass < reals[Real.TOP_P]).sum())
        scores = scores.masked_fill(scores < ordered[max(kept, 1) - 1], -torch.inf)
    return scores.masked_fill(scores < reals[Real.LOG_MIN_P], -torch.inf)


def row_noise(rows: Rows, row: int, tables: SlotTables, watermark: Watermark | None) -> tuple[Tensor, bool]:
    slot, position = int(rows.slots[row]), int(rows.positions[row])
    wholes = tables.wholes[slot].tolist()
    seed_key = wholes[Whole.KEY_LOW], wholes[Whole.KEY_HIGH]
    if watermark is not None and wholes[Whole.WATERMARKING]:
        drafts, start = drafts_of(rows, row).tolist(), wholes[Whole.PROMPT_LENGTH]
        history = tables.history[slot, : start + position - len(drafts)].tolist()
        context = noise.fresh_context(history[:start], history[start:] + drafts, watermark)
        if context is not None:
            key = noise.watermark_key(watermark, position, seed_key)
            return noise.watermark_noise(tables.vocabulary, context, key), True
    return noise.seed_noise(tables.vocabulary, position, seed_key), False


def drafts_of(rows: Rows, row: int) -> Tensor:
    return rows.drafts[row][rows.drafts[row] != NONE]


def bits(words: Tensor, count: int) -> Tensor:
    index = torch.arange(count, device=words.device)
    return (words[index // 32] >> index % 32 & 1).bool()
