"""`sameseed batch`."""

from typing import Annotated, Any

import typer
from msgspec.structs import replace

from sameseed.commands.flags import with_settings
from sameseed.commands.terminal import interrupt_on_signals, say
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import names_in
from sameseed.core.settings.configuration import KEYS, read_environment, refuse_outside
from sameseed.frontend.batch.options import InputOptions

SOME_FAILED, NONE_RAN, INTERRUPTED = 1, 2, 130


def _for_tables(metavar: str, description: str, **bounds: Any) -> Any:
    return typer.Option(metavar=metavar, help=description, rich_help_panel="Tables", **bounds)


@with_settings(names_in(Scope.BATCH))
def batch(
    requests: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="CSV, TSV, Parquet or JSONL: a path, an address such as s3://..., or -."
        ),
    ],
    results: Annotated[
        str,
        typer.Argument(
            metavar="OUTPUT",
            help="A path or an address. A .csv, .tsv or .parquet gets the rows with their replies, "
            "and any other name JSONL results.",
        ),
    ],
    settings: Settings,
    template: Annotated[
        str | None,
        _for_tables("TEXT|FILE", "The user's message, with {name} for a row's cell in that column."),
    ] = None,
    system: Annotated[
        str | None, _for_tables("TEXT|FILE", "A system message, written like a template.")
    ] = None,
    prompt_template: Annotated[
        str | None, _for_tables("TEXT|FILE", "A template for a bare prompt, in place of a chat.")
    ] = None,
    id_column: Annotated[
        str | None, _for_tables("NAME", "The column that gives each row its custom_id.")
    ] = None,
    model_column: Annotated[
        str | None,
        _for_tables("NAME", "The column that names each row's adapter. An empty cell is the base."),
    ] = None,
    separator: Annotated[
        str | None,
        _for_tables("CHARACTER", "What divides a CSV's cells. Default: a comma, a semicolon or a tab."),
    ] = None,
    header_line: Annotated[
        int | None, _for_tables("N", "The line of a CSV's header. Default: the one with the names.", min=1)
    ] = None,
    no_quotes: Annotated[
        bool,
        typer.Option(
            "--no-quotes", help="The CSV quotes no cells, so a quote is only text.", rich_help_panel="Tables"
        ),
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The input's encoding, such as cp1252, if not UTF-8.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Run only the first N rows. A later run keeps their results."),
    ] = None,
    allow_bad_lines: Annotated[
        bool,
        typer.Option("--allow-bad-lines", help="Exit with 0 if some lines succeed and the rest get a 4xx."),
    ] = False,
) -> None:
    """Answer each row of a table, or each line of a file of requests. Run it again to resume."""
    from sameseed.deployments.batch.job import run_batch
    from sameseed.frontend.batch.results import Outcome

    options = InputOptions(
        template,
        system,
        prompt_template,
        id_column,
        separator,
        header_line,
        encoding,
        limit,
        no_quotes,
        model_column,
    )
    interrupt_on_signals()
    try:
        tally = run_batch(requests, results, _for_a_batch(settings), say, options=options)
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
    inherited = read_environment().keys() & KEYS  # on a node that also serves HTTP, every process has them
    settings = replace(settings, **dict.fromkeys(inherited, ()))
    refuse_outside(settings, Scope.BATCH, "in a batch job, which serves no HTTP")
    return replace(settings, request_timeout=None)  # or a line could time out while it only waits for a slot
