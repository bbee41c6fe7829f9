import json
import resource
import shutil
from contextlib import contextmanager

import fsspec
import pytest

from sameseed.core.errors import SetupError
from sameseed.deployments.batch.job import application_name
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.results import make_result, read_result
from tests.support.batches import Echo, cut_short, jsonl, results, run

PROMPTS = [str(number) for number in range(1, 11)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text(jsonl({"prompt": prompt} for prompt in PROMPTS))
    return tmp_path / "in"


@pytest.fixture(params=["file", "store"])
def output(request, tmp_path):
    return f"{'memory:/' if request.param == 'store' else ''}{tmp_path}/new/out.jsonl"


def statuses(output):
    found = results(output)
    assert len(found) == len(PROMPTS)
    return [found[f"line-{prompt}"]["response"]["status_code"] for prompt in PROMPTS]


def rerun(model, source, output):
    run(model, source, output, echo := Echo())
    return echo.prompts


def test_a_rerun_does_only_the_missing_lines_and_those_with_a_5xx(model, source, output):
    cut_short(model, source, output, Echo({"2": 400, "3": 503}, cut_after=6))
    tally = run(model, source, output, echo := Echo({"8": 500}))
    assert echo.prompts == ["3", "7", "8", "9", "10"]
    assert statuses(output) == [200, 400, 200, 200, 200, 200, 200, 500, 200, 200]
    assert "10 lines: 8 succeeded, 2 failed" in tally.summary()
    assert rerun(model, source, output) == ["8"]
    assert statuses(output) == [200, 400] + [200] * 8
    assert rerun(model, source, output) == []


def test_a_limit_runs_the_first_lines_and_no_run_loses_anothers_results(model, source, output):
    tally = run(model, source, output, echo := Echo({"3": 500}), {"limit": 3})
    assert echo.prompts == PROMPTS[:3]
    assert "3 lines: 2 succeeded, 1 failed" in tally.summary()
    assert "without --limit for the other 7" in tally.summary()
    run(model, source, output, echo := Echo({"1": 500, "5": 500}), {"limit": 99})
    assert echo.prompts == PROMPTS[2:]
    assert "2 lines: 2 succeeded, 0 failed" in run(model, source, output, flags={"limit": 2}).summary()
    assert rerun(model, source, output) == ["5"]
    assert statuses(output) == [200] * 10


@pytest.mark.parametrize(("lost", "redone"), [(1, []), (2, ["10"]), (40, ["10"])])
def test_a_torn_last_line_is_done_again(model, source, tmp_path, lost, redone):
    run(model, source, output := tmp_path / "out")
    whole = output.read_bytes()
    output.write_bytes(whole[:-lost])
    inode = output.stat().st_ino
    assert rerun(model, source, output) == redone
    assert (output.read_bytes(), output.stat().st_ino) == (whole, inode)  # mended in place, with no copy


@contextmanager
def disk_with_room_for(size):
    """The kernel cuts short any write that would take a file past `size`, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_job_that_filled_the_disk_leaves_whole_lines_and_resumes_without_a_copy(model, source, tmp_path):
    output = tmp_path / "out"
    with disk_with_room_for(1000), pytest.raises(ExceptionGroup) as raised:
        run(model, source, output)
    assert raised.group_contains(SetupError, match="File too large")
    saved, inode = len(results(output)), output.stat().st_ino
    (tmp_path / "out.tidying").write_text("left by a run that was killed")
    assert rerun(model, source, output) == PROMPTS[saved:] != PROMPTS
    assert (statuses(output), output.stat().st_ino) == ([200] * 10, inode)
    assert not (tmp_path / "out.tidying").exists()


def test_a_retry_without_room_for_its_copy_says_how_much_it_needs_and_changes_nothing(model, tmp_path):
    (source := tmp_path / "in").write_text(jsonl({"prompt": each} for each in ("a", "x" * 2_500_000)))
    run(model, source, output := tmp_path / "out", Echo({"a": 503}))
    before = output.read_bytes(), set(tmp_path.iterdir())
    with disk_with_room_for(100_000), pytest.raises(SetupError, match="needs 6 MB free in its folder"):
        run(model, source, output)
    assert (output.read_bytes(), set(tmp_path.iterdir())) == before
    assert rerun(model, source, output) == ["a"]


def test_a_resume_under_another_fingerprint_names_both_and_counts_their_lines(model, source, output, capsys):
    cut_short(model, source, output, Echo({"2": 400}, cut_after=3, fingerprint="fp_old"))
    cut_short(model, source, output, Echo(cut_after=1, fingerprint="fp_old"))
    assert "Warning" not in capsys.readouterr().err
    tally = run(model, source, output, Echo(fingerprint="fp_new"))
    assert "system_fingerprint fp_new, but earlier results have fp_old (3 lines)" in capsys.readouterr().err
    for summary in (tally.summary(), run(model, source, output).summary()):
        assert "fp_old (3 lines)" in summary
        assert "fp_new (6 lines)" in summary


@pytest.mark.parametrize(
    ("body", "fingerprint"),
    [
        ({"system_fingerprint": "fp"}, "fp"),
        ({"meta_info": {"system_fingerprint": "fp"}}, "fp"),
        ([{"meta_info": {"system_fingerprint": "fp"}}] * 2, "fp"),
        ("only the text, kept by the user", None),
    ],
)
def test_a_results_fingerprint_is_found_in_each_routes_body(body, fingerprint):
    written = make_result(Line(1, 1, "a"), 200, json.dumps(body).encode())
    assert written.fingerprint == read_result(written.data).fingerprint == fingerprint


def test_in_a_store_the_output_appears_whole_and_its_parts_go(model, source, tmp_path):
    store, output = fsspec.filesystem("memory"), f"memory:/{tmp_path}/out"
    cut_short(model, source, output, Echo(cut_after=4))
    (part,) = store.find(f"{output}.parts")
    assert not store.exists(output)
    saved = store.cat_file(part)
    run(model, source, output)
    assert store.find(str(tmp_path)) == [f"{tmp_path}/out", f"{tmp_path}/out.origin.json"]

    store.pipe_file(part, saved)  # as if the job had died between joining its parts and removing them
    assert rerun(model, source, output) == []
    assert statuses(output) == [200] * 10
    assert not store.exists(part)


def test_results_whose_upload_failed_unseen_go_with_the_next(model, source, tmp_path):
    def answer_and_fail_to_save(lines, tally, *_):
        Echo()(lines, tally)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tally.output.address.store, "pipe_file", lambda *_: 1 / 0)
            with pytest.raises(SetupError):
                tally.output.save()

    run(model, source, output := f"memory:/{tmp_path}/out", answer_and_fail_to_save)
    assert statuses(output) == [200] * 10


def test_an_output_is_not_joined_from_parts_that_are_gone(model, source, tmp_path):
    def lose_the_earlier_part(*arguments):
        store.rm(f"{output}.parts", recursive=True)
        Echo()(*arguments)

    store, output = fsspec.filesystem("memory"), f"memory:/{tmp_path}/out"
    cut_short(model, source, output, Echo(cut_after=4))
    with pytest.raises(SetupError, match="parts are gone"):
        run(model, source, output, lose_the_earlier_part)
    assert not store.exists(output)
    assert rerun(model, source, output) == PROMPTS[:4]


def test_an_output_that_its_owner_has_rewritten_is_left_alone(model, source, output):
    run(model, source, output)
    with fsspec.open(output, "w") as file:
        file.write('{"text": "kept"}\n')
    with pytest.raises(SetupError, match="not a result of this batch"):
        run(model, source, output)
    with fsspec.open(output) as file:
        assert file.read() == b'{"text": "kept"}\n'


def test_a_failed_line_runs_again_once_its_result_is_removed(model, source, tmp_path):
    run(model, source, output := tmp_path / "out", Echo({"2": 404}))
    assert "Of those, 1 failed. To retry them" in run(model, source, output).summary()
    output.write_text(jsonl(each for each in results(output).values() if not each["error"]))
    assert rerun(model, source, output) == ["2"]


def test_the_results_of_another_input_or_model_are_refused_and_kept(model, source, output, tmp_path):
    run(model, source, output)
    before = results(output)
    other_model = shutil.copytree(model, tmp_path / "model")
    (other_model / "generation_config.json").write_text("{}")
    with pytest.raises(SetupError, match="holds results of model"):
        run(other_model, source, output)

    source.write_bytes(source.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert rerun(model, source, output) == []
    source.write_text(jsonl({"prompt": prompt} for prompt in reversed(PROMPTS)))
    with pytest.raises(SetupError, match="another input"):
        run(model, source, output)
    assert results(output) == before

    store, path = fsspec.url_to_fs(output)
    store.rm_file(path)
    assert rerun(model, source, output) == PROMPTS[::-1]


def test_a_file_that_no_batch_wrote_is_left_alone(model, source, output):
    with fsspec.open(output, "w") as file:
        file.write("my notes")
    with pytest.raises(SetupError, match="it exists"):
        run(model, source, output)
    with fsspec.open(output) as file:
        assert file.read() == b"my notes"


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_the_input_is_refused_as_the_output_under_any_name(model, source, tmp_path, link):
    getattr(tmp_path / "out", link)(source)
    with pytest.raises(SetupError, match="it is the input"):
        run(model, source, f"file://{tmp_path}/out")


def test_a_second_job_on_one_output_is_refused(model, source, tmp_path):
    def start_another(*_):
        run(model, source, tmp_path / "out")

    run(model, source, tmp_path / "out", Echo({"1": 500}))
    with pytest.raises(SetupError, match="another job is writing it"):
        run(model, source, tmp_path / "out", start_another)


def test_an_input_that_changes_under_the_job_stops_it(model, tmp_path):
    def truncate_and_go_on(*arguments):
        source.write_text("")
        Echo()(*arguments)

    (source := tmp_path / "in").write_text(jsonl([{"prompt": "x" * 100}] * 1000))
    with pytest.raises(ExceptionGroup) as raised:
        run(model, source, tmp_path / "out", truncate_and_go_on)
    assert raised.group_contains(SetupError, match="changed while the job ran")


def test_the_application_is_named_after_its_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = ["My #1.jsonl", f"{tmp_path}/a/../My #1.jsonl", "a/My #1.jsonl"]
    name, same, other = (application_name(Address.of("output", each)) for each in outputs)
    assert name.startswith("batch-my-1-jsonl-")
    assert name == same != other
