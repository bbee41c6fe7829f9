"""A batch job from start to end."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.errors import SetupError
from sameseed.core.served_adapters import with_adapters
from sameseed.core.settings import Settings
from sameseed.core.settings.configuration import refuse_given
from sameseed.deployments.cluster import connected
from sameseed.deployments.preflight import check_model, check_port
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.ledger import Ledger
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.outputs import Origin, open_output
from sameseed.frontend.batch.results import failure
from sameseed.frontend.batch.tables.inputs import open_input
from sameseed.frontend.batch.tables.output import TableOutput, is_table
from sameseed.frontend.batch.tables.parquet_table import PARQUET_SUFFIXES
from sameseed.frontend.batch.tally import Tally

Report = Callable[[str], None]
Run = Callable[[Iterator[Line], Tally, Settings, Checkpoint, Mapping[str, Adapter], Report], None]


def run_on_cluster(
    lines: Iterator[Line],
    tally: Tally,
    settings: Settings,
    checkpoint: Checkpoint,
    adapters: Mapping[str, Adapter],
    report: Report,
) -> None:
    settings = _with_job_cluster(settings)
    if settings.ray_address is None:
        if settings.metrics_port is not None:
            check_port("metrics_port", "127.0.0.1", settings.metrics_port)
        report(f"Fetching {settings.model}")
        check_model(replace(settings, revision=checkpoint.revision), weights=True)
    report("Joining the Ray cluster" if settings.ray_address else "Starting Ray")
    with connected(settings):
        # Ray reads the environment that `connected` prepares when it is first imported.
        from sameseed.deployments.batch.replicas import run_on_replicas

        name = application_name(tally.destination)
        run_on_replicas(lines, tally, name, settings, checkpoint, adapters, report)


def run_batch(
    input_name: str,
    output_name: str,
    settings: Settings,
    report: Report,
    run: Run = run_on_cluster,
    options: InputOptions = InputOptions(),  # noqa: B008
) -> Tally:
    """Give each line of the input a result in the output, skipping lines that already have one."""
    read_from, write_to = Address.of("input", input_name), Address.of("output", output_name)
    with write_to.explained():
        _check_apart(read_from, write_to)
        table = TableOutput(write_to) if is_table(write_to) else None
    with open_input(read_from, options, settings, as_rows=table is not None) as (source, rows):
        if rows and rows.table.remark:
            report(rows.table.remark)
        checkpoint = check_model(settings, weights=False)
        recipe = rows.recipe_sha256 if rows else None
        model, (settings, adapters) = settings.model, with_adapters(settings, checkpoint)
        digests = {"" if name in settings.names else name: each.digest for name, each in adapters.items()}
        origin = Origin(source.sha256, model, checkpoint.identity, recipe, digests)
        ledger = Ledger(source.total, source.count)
        opening = table.open_results(ledger, origin) if table else open_output(write_to, ledger, origin)
        with opening as output:
            tally, lines = Tally(output, write_to, "row" if rows else "line"), source.lines(ledger.is_missing)
            for line in lines:  # no cluster is started unless some line needs it
                if line.refusal is None:
                    run(itertools.chain([line], lines), tally, settings, checkpoint, adapters, report)
                    break
                tally.add(failure(line, line.refusal))
            output.finish()
            if table and rows:
                report("Writing the table")
                tally.notes += table.write(rows, source, output)
    if source.count < source.total:
        tally.notes.append(f"Run it without --limit for the other {source.total - source.count:,}.")
    return tally


def _check_apart(read_from: Address, write_to: Address) -> None:
    if write_to.is_same_file(read_from):
        raise SetupError("it is the input")
    if write_to.canonical.startswith(read_from.canonical + "/") and write_to.path.lower().endswith(
        PARQUET_SUFFIXES
    ):
        raise SetupError("it lies in the input's folder, so the next run would read it as input")


def application_name(output: Address) -> str:
    """Derived from the output's address, so that a rerun replaces the application that a killed job left."""
    stem = re.sub(r"[^a-z0-9]+", "-", output.canonical.rpartition("/")[2].lower())[:40]
    return f"batch-{stem}-{hashlib.sha256(os.fsencode(output.canonical)).hexdigest()[:8]}"


def _with_job_cluster(settings: Settings) -> Settings:
    """Under `ray job submit`, join the job's cluster. RAY_ADDRESS alone is not trusted: it may be stale."""
    if settings.ray_address is not None or "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return settings
    refuse_given(settings, ["metrics_port"], "in a Ray job: that cluster has its own metrics port")
    return replace(settings, ray_address=os.environ["RAY_ADDRESS"])
