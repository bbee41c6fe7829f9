import shutil
from pathlib import Path

import fsspec
import pandas as pd
import pytest

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.tables import writers
from tests.support.batches import Cut, Echo, jsonl, results, run

TEXTS = list("abcdef")


@pytest.fixture(autouse=True)
def _source(_in_a_fresh_folder):
    pd.DataFrame({"note": "old", "text": TEXTS}).to_csv("in.csv", index=False)


@pytest.fixture(params=["", "memory:/"], ids=["file", "store"])
def output(request, tmp_path):
    return f"{request.param}{tmp_path}/new/out.csv"


def column(output, name="reply"):
    return list(pd.read_csv(output, keep_default_na=False)[name])


def exists(address):
    store, path = fsspec.url_to_fs(address)
    return store.exists(path)


def test_the_table_appears_when_every_row_has_a_result_and_a_rerun_mends_a_5xx(job, output):
    with pytest.raises(BaseExceptionGroup):
        job("in.csv", output, Echo({"b": 400}, cut_after=3))
    assert not exists(output)
    tally = job("in.csv", output, echo := Echo({"e": 503}))
    assert (echo.prompts, column(output)) == (list("def"), ["a", "", "c", "d", "", "f"])
    assert f"6 rows: 4 succeeded, 2 failed. Results are in {output}\n" in tally.summary()
    job("in.csv", output, echo := Echo())
    assert (echo.prompts, column(output)) == (["e"], ["a", "", "c", "d", "e", "f"])
    assert column(output, "error") == ["", "Line 3: It went wrong.", "", "", "", ""]


def test_a_limit_gives_the_first_rows_and_the_full_run_keeps_them(job, output):
    job("in.csv", output, limit=2)
    assert column(output) == column(output, "text") == TEXTS[:2]
    job("in.csv", output, echo := Echo())
    assert (echo.prompts, column(output)) == (TEXTS[2:], TEXTS)
    job("in.csv", output, echo := Echo(), limit=1)
    assert (echo.prompts, column(output)) == ([], TEXTS[:1])


def test_an_interruption_while_the_table_is_written_leaves_the_one_before(job, output):
    def cell_or_cut(value):
        if value == "e":
            raise Cut
        return value

    job("in.csv", output, limit=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writers, "_cell", cell_or_cut)
        with pytest.raises(Cut):
            job("in.csv", output)
    assert column(output) == TEXTS[:2]
    assert not exists(f"{output}.results/table.draft")
    job("in.csv", output, echo := Echo())
    assert (echo.prompts, column(output)) == ([], TEXTS)


@pytest.mark.parametrize(
    "change", [{"template": "{text}!"}, {"system": "Be brief."}, {"defaults": {"max_tokens": 9, "seed": 2}}]
)
def test_another_template_or_other_defaults_are_another_job(job, output, change):
    job("in.csv", output, defaults={"max_tokens": 9, "seed": 1})
    with pytest.raises(SetupError, match=r"another template or other .* Remove it and its \.results folder"):
        job("in.csv", output, **{"defaults": {"max_tokens": 9, "seed": 1}} | change)
    job("in.csv", output, echo := Echo(), defaults={"seed": 1, "max_tokens": 9})
    assert (echo.prompts, column(output)) == ([], TEXTS)


def test_only_the_cells_that_make_the_requests_decide_whether_it_is_the_same_input(job, output):
    job("in.csv", output)
    pd.DataFrame({"Text": TEXTS, "note": "new"}).to_parquet("in.parquet")
    job("in.parquet", output, echo := Echo())
    assert (echo.prompts, column(output, "note")) == ([], ["new"] * 6)
    pd.DataFrame({"text": TEXTS[::-1]}).to_parquet("in.parquet")
    with pytest.raises(SetupError, match="another input"):
        job("in.parquet", output)


@pytest.mark.parametrize("when", ["before any run", "after a run", "during a run"])
def test_a_table_that_this_job_did_not_write_is_left_alone(job, output, when):
    def edit():
        with fsspec.open(output, "w") as file:
            file.write("reply\nmine\n")

    def edit_and_answer(*arguments):
        edit()
        Echo()(*arguments)

    if when != "before any run":
        job("in.csv", output, limit=1)
    if when != "during a run":
        edit()
    with pytest.raises(SetupError, match="was edited or is not this job's"):
        job("in.csv", output, edit_and_answer if when == "during a run" else pytest.fail)
    assert column(output) == ["mine"]


def test_rows_that_are_sorted_under_the_job_do_not_get_each_others_replies(job):
    def answer_and_sort(*arguments):
        Echo()(*arguments)
        pd.DataFrame({"note": "old", "text": TEXTS[::-1]}).to_csv("in.csv", index=False)

    with pytest.raises(SetupError, match="changed while the job ran"):
        job("in.csv", "out.csv", answer_and_sort)
    assert not exists("out.csv")


def test_a_job_that_wrote_jsonl_under_a_tables_name_goes_on_with_it(model):
    Path("in.jsonl").write_text(jsonl({"prompt": text} for text in TEXTS))
    run(model, "in.jsonl", "old", flags={"limit": 2})
    for suffix in ("", ".origin.json"):
        shutil.move(f"old{suffix}", f"old.csv{suffix}")
    run(model, "in.jsonl", "old.csv", echo := Echo())
    assert (echo.prompts, len(results("old.csv"))) == (TEXTS[2:], 6)
