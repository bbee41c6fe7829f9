"""`sameseed check`: verify that replies are deterministic on this hardware."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import typer

from sameseed.commands.flags import with_settings
from sameseed.commands.terminal import say
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import names_in

if TYPE_CHECKING:
    from sameseed.workers.check.finding import Finding
    from sameseed.workers.model.shard import Shard


@with_settings(names_in(Scope.CHECK), model_argument=True)
def check(settings: Settings) -> None:
    """Compare each kernel with the reference, and check that scheduling never changes a reply."""
    from sameseed.deployments.preflight import check_model
    from sameseed.workers.processes import run_on_shards

    check_model(settings, weights=True)
    if not all(run_on_shards(settings, partial(_check_shard, settings))):
        raise typer.Exit(1)


def _check_shard(settings: Settings, shard: "Shard") -> bool:
    """The first shard prints the report, and the others only their failures."""
    from sameseed.core.checkpoint import open_checkpoint
    from sameseed.core.tokens.vocabulary import Vocabulary
    from sameseed.workers.check.suites import check_fully
    from sameseed.workers.startup import load_model, watermark_of

    watermark = watermark_of(settings)
    checkpoint = open_checkpoint(settings.model, settings.revision, weights=True)
    context = checkpoint.context_length(settings.max_model_len)
    decoder = load_model(settings, checkpoint, context, shard=shard)
    findings = check_fully(decoder, Vocabulary.of(checkpoint), watermark, context)
    if shard.rank:
        failures = [finding for finding in findings if not finding.holds]
        for failure in failures:
            print(f"FAILED  on shard {shard.rank}: {failure}", flush=True)
        return not failures
    kernels, dtype = decoder.kernels, str(decoder.dtype).removeprefix("torch.")
    say(f"Checking {checkpoint.name} in {dtype} on {kernels.device.type} ({kernels.arithmetic}).")
    return report(findings)


def report(findings: Iterable["Finding"]) -> bool:
    """Print each row as soon as it is known, and return whether all checks passed."""
    verdicts = []
    for finding in findings:
        verdicts.append(finding.holds)
        verdict = "ok" if finding.holds else "FAILED"
        print(f"{verdict:8}{finding.subject:28}{finding.claim:36}{finding.detail}".rstrip(), flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} checks passed.")
    return all(verdicts)
