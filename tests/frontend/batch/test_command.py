"""The command, in the cases that need no cluster."""

import sys

import pytest

from sameseed import cli
from sameseed.commands import batch
from sameseed.deployments.batch import job
from tests.support.batches import Echo, jsonl, run


@pytest.fixture
def sameseed(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch, "interrupt_on_signals", lambda: None)
    (tmp_path / "in").write_text(jsonl([{"prompt": "a"}, {"prompt": "b"}]))

    def sameseed(*arguments):
        monkeypatch.setattr(sys, "argv", ["sameseed", "batch", *arguments, "--model", str(model)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    return sameseed


@pytest.mark.parametrize(("statuses", "expected"), [({}, 0), ({"a": 400}, 1), ({"a": 400, "b": 404}, 2)])
def test_the_exit_status_covers_the_lines_of_earlier_runs(sameseed, model, statuses, expected):
    run(model, "in", "out", Echo(statuses))
    status, said = sameseed("in", "out")
    assert status == expected
    assert f"2 lines: {2 - expected} succeeded, {expected} failed" in said


@pytest.mark.parametrize(
    ("statuses", "expected"), [({}, 0), ({"a": 400}, 0), ({"a": 500}, 1), ({"a": 400, "b": 404}, 2)]
)
def test_with_bad_lines_allowed_only_what_a_rerun_could_mend_or_no_success_fails(
    sameseed, model, monkeypatch, statuses, expected
):
    tally = run(model, "in", "out", Echo(statuses))
    monkeypatch.setattr(job, "run_batch", lambda *_, **__: tally)
    assert sameseed("in", "out", "--allow-bad-lines")[0] == expected


def test_a_file_of_the_wrong_kind_is_explained(sameseed, tmp_path):
    (tmp_path / "in").write_text("id,prompt\n1,Hello\n")
    status, said = sameseed("in", "out")
    assert status == 2
    assert "Line 1: The body is not valid JSON" in said


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing", "out"], "The input 'missing' cannot be used: no such file"),
        ([".", "out"], "The input '.' cannot be used: it is a folder without .parquet files"),
        (["nowhere://in", "out"], "Protocol not known: nowhere"),
        (["in", "in"], "it is the input"),
        (["in", "."], "not a regular file"),
        (["in", "out.jsonl.gz"], "plain file"),
        (["in", "-"], "plain file"),
        (["in", "out", "--config", "port.yaml"], "port has no effect in a batch job"),
        (["in", "out", "--template", "{text}"], "no column 'text', which --template names"),
        (["in", "out", "--prompt-template", "{text}"], "no column 'text', which --prompt-template names"),
        (["in", "out", "--system", "{text}"], "no column 'text', which --system names"),
        (["in", "out", "--id-column", "id"], "no column 'id', which --id-column names"),
        (["in", "out", "--system", "Hi", "--prompt-template", "{a}"], "takes no --template or --system"),
        (["in", "out", "--separator", "ab"], "--separator must be tab or one character"),
        (["in", "out", "--header-line", "9"], "line 9 holds no header"),
        (["in", "out", "--no-quotes"], """Its columns are '{"prompt": "a"}'"""),
        (["in", "out", "--encoding", "hex"], "--encoding 'hex' is unknown"),
        (["in", "out", "--limit", "0"], "--limit"),
        (["in", "out.xlsx"], "workbooks are not written"),
        (["in.xlsx", "out"], "Save the sheet as CSV"),
        ([".", "out.parquet"], "it lies in the input's folder"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(sameseed, tmp_path, arguments, reason):
    (tmp_path / "port.yaml").write_text("port: 9000")
    status, said = sameseed(*arguments)
    assert (status, said.count("\n")) == (2, 1)
    assert reason in said
