"""`sameseed batch`."""

from typing import Annotated

import typer
from msgspec.structs import replace

from sameseed.commands.flags import with_settings
from sameseed.commands.terminal import interrupt_on_signals, say
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import names_in
from sameseed.core.settings.configuration import read_environment, refuse_outside

SOME_FAILED, NONE_RAN, INTERRUPTED = 1, 2, 130


@with_settings(names_in(Scope.BATCH))
def batch(
    requests: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="JSONL requests: a path, an address such as s3://..., or -."),
    ],
    results: Annotated[str, typer.Argument(metavar="OUTPUT", help="JSONL results: a path or an address.")],
    settings: Settings,
    allow_bad_lines: Annotated[
        bool,
        typer.Option("--allow-bad-lines", help="Exit with 0 if some lines succeed and the rest get a 4xx."),
    ] = False,
) -> None:
    """Answer a file of requests. Run it again to resume."""
    from sameseed.deployments.batch.job import run_batch
    from sameseed.frontend.batch.results import Outcome

    interrupt_on_signals()
    try:
        tally = run_batch(requests, results, _for_a_batch(settings), say)
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None
    print(tally.summary())
    ledger = tally.output.ledger
    if ledger.failed and ledger.failed == ledger.count:
        raise typer.Exit(NONE_RAN)
    if ledger.totals[Outcome.SERVER_ERROR] if allow_bad_lines else ledger.failed:
        raise typer.Exit(SOME_FAILED)


def _for_a_batch(settings: Settings) -> Settings:
    if "api_key" in read_environment():  # on a node that also serves HTTP, every process inherits it
        settings = replace(settings, api_key=())
    refuse_outside(settings, Scope.BATCH, "in a batch job, which serves no HTTP")
    return replace(settings, request_timeout=None)  # or a line could time out while it only waits for a slot
