"""The check passes sound kernels, and catches each kind of fault that it is there for."""

from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from harness.synthetic import TOY, random_decoder, vocabulary_of
from sameseed.commands.check import check
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import NONE, Real
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers import startup
from sameseed.workers.check.kernels import compare_kernels
from sameseed.workers.check.promise import Promise, mixed_requests
from sameseed.workers.check.suites import STAND_IN_WATERMARK
from sameseed.workers.check.trial import TrialShape
from sameseed.workers.running import runner
from sameseed.workers.running.slot_tables import set_up_slot
from sameseed.workers.scheduling.pages import Pages
from tests.kernels.gpu.support import failures

WRONG, UNSTEADY = "matches the reference", "gives the same bits in any batch"


class Eager(NumbaKernels):
    """Runs each call at once, so that a subclass can tamper with its result."""

    def __init__(self):
        super().__init__(threads=1)

    def capture(self, step):
        return step


class BatchSizeMovesOneBit(Eager):
    def matmul(self, x, weight, out):
        super().matmul(x, weight, out)
        if len(x) == 1:
            out[:, 0] = out[:, 0].nextafter(torch.tensor(torch.inf))


class PaddingLeaks(Eager):
    def activate(self, x, activation, out, times=None):
        last = x[-1, 0].clone()
        super().activate(x, activation, out, times)
        out += 0 * last


class LastColumnUnwritten(Eager):
    def soft_cap(self, logits, cap):
        super().soft_cap(logits[:, :-1], cap)


class WrongEpsilon(Eager):
    def norm(self, x, norm, out, add=None, sources=None):
        super().norm(x, replace(norm, eps=0.0), out, add, sources)


class WindowOneTooWide(Eager):
    def attend(self, qkv, attention, batch, cache, out):
        super().attend(
            qkv, replace(attention, window=attention.window and attention.window + 1), batch, cache, out
        )


class NoTopP(Eager):
    def sample(self, logits, rows, tables, watermark, out):
        tables.reals[:, Real.TOP_P] = 1
        super().sample(logits, rows, tables, watermark, out)


class WrongKey(Eager):
    def sample(self, logits, rows, tables, watermark, out):
        super().sample(logits, rows, tables, watermark and replace(watermark, keys=(5, 6)), out)


class RepeatCountedOnce(Eager):
    def commit(self, commits, tables):
        commits.slots[::3] = NONE
        super().commit(commits, tables)


class SinksIgnored(Eager):
    def attend(self, qkv, attention, batch, cache, out):
        super().attend(qkv, replace(attention, sinks=None), batch, cache, out)


class TiesGoToTheLastExpert(Eager):
    def dispatch(self, x, logits, *others):
        super().dispatch(x, logits + 1e-6 * torch.arange(logits.shape[1]), *others)


class ConvolutionForgetsBetweenChunks(Eager):
    def delta_rule(self, x, rule, moves, cache, out):
        cache.recent.zero_()
        super().delta_rule(x, rule, moves, cache, out)


@pytest.mark.parametrize(
    ("kernels", "caught"),
    [
        (Eager, set()),
        (BatchSizeMovesOneBit, {("matmul", UNSTEADY), ("quantized matmul", UNSTEADY)}),
        (PaddingLeaks, {("activate", UNSTEADY)}),
        (LastColumnUnwritten, {("soft cap", WRONG)}),
        (WrongEpsilon, {("norm", WRONG)}),
        (WindowOneTooWide, {("windowed attention", WRONG)}),
        (SinksIgnored, {("attention with sinks", WRONG)}),
        (TiesGoToTheLastExpert, {("experts", WRONG), ("quantized experts", WRONG)}),
        (ConvolutionForgetsBetweenChunks, {("delta rule", WRONG), ("delta rule", UNSTEADY)}),
        (NoTopP, {("sampler", WRONG), ("watermarking sampler", WRONG)}),
        (WrongKey, {("watermarking sampler", WRONG)}),
        (RepeatCountedOnce, {("commit", WRONG)}),
    ],
)
def test_a_faulty_kernel_is_named(kernels, caught):
    findings = compare_kernels(kernels(), torch.float32, TrialShape.ragged(0))
    assert {(finding.subject, finding.claim) for finding in findings if not finding.holds} == caught


def promise_on(kernels):
    vocabulary = vocabulary_of(TOY.logits)
    requests = mixed_requests(vocabulary, prompt_tokens=32, reply_tokens=12, marked=True)
    return Promise(random_decoder(kernels), vocabulary, STAND_IN_WATERMARK, requests)


def test_replies_that_depend_on_the_batch_are_caught():
    """torch's own sums are such a case."""
    assert not promise_on(ReferenceKernels()).in_a_batch().holds


def test_state_that_is_not_rebuilt_on_admission_is_caught(monkeypatch):
    def set_up_without_counts(tables, setup):
        set_up_slot(tables, setup)
        tables.counts[setup.slot] = 0
        tables.history[setup.slot] = 0

    monkeypatch.setattr(runner, "set_up_slot", set_up_without_counts)
    promise = promise_on(Eager())
    assert promise.in_a_batch().holds
    assert not promise.continued().holds


def test_a_way_that_never_happened_does_not_pass(monkeypatch):
    monkeypatch.setattr(Pages, "publish", lambda *_: None)
    assert failures(promise_on(Eager()).all_findings()) == [
        "it is not true that each reply is the same from the prefix cache (tokens cached: 0)"
    ]


@pytest.mark.parametrize("kernels", [BatchSizeMovesOneBit, WrongEpsilon])
def test_an_engine_refuses_to_start_on_faulty_kernels(kernels, tiny_model, monkeypatch):
    monkeypatch.setattr(startup, "choose_kernels", lambda *_: kernels())
    with pytest.raises(SetupError, match=r"start-up check failed: it is not true that (matmul|norm)"):
        startup.load_engine(Settings(), open_checkpoint(str(tiny_model), weights=True))


@pytest.mark.parametrize("context", [2, 3, 17])
def test_the_short_check_fits_any_context(context, tiny_model):
    engine = startup.load_engine(
        Settings(max_model_len=context), open_checkpoint(str(tiny_model), weights=True)
    )
    assert engine.stats().steps == 0


def run_command(*arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])


@pytest.mark.parametrize("context", [44, 512])
def test_the_command_prints_a_row_for_each_check(context, tiny_model):
    result = run_command(tiny_model, "--max-model-len", context)
    *rows, total = result.stdout.splitlines()
    assert result.exit_code == 0, result.output
    assert total == f"{len(rows)} of {len(rows)} checks passed."
    for way in (
        "alone",
        "in a batch",
        "in chunks",
        "prefix cache",
        "preempted",
        "graphs",
        "overlap",
        "speculation",
    ):
        assert any(row.startswith("ok") and way in row for row in rows), way


def test_the_command_fails_on_a_difference(tiny_model, monkeypatch):
    monkeypatch.setattr(startup, "choose_kernels", lambda *_: BatchSizeMovesOneBit())
    result = run_command(tiny_model)
    failed = [row for row in result.stdout.splitlines() if row.startswith("FAILED")]
    assert result.exit_code == 1
    assert "matmul" in failed[0]
    assert any("in a batch" in row and "these differ" in row for row in failed)


def test_the_command_refuses_a_context_too_short_to_try_anything(tiny_model):
    assert "max_model_len of at least 44" in str(run_command(tiny_model, "--max-model-len", 43).exception)
