import shutil

import fsspec
import pytest

from sameseed.core.errors import SetupError
from sameseed.deployments.batch.job import application_name
from sameseed.frontend.batch.addresses import Address
from tests.support.batches import Cut, Echo, jsonl, results, run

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


def cut_short(model, source, output, echo):
    with pytest.raises(BaseExceptionGroup) as raised:
        run(model, source, output, echo)
    assert raised.group_contains(Cut)


def test_a_rerun_does_only_the_missing_lines_and_those_with_a_5xx(model, source, output):
    cut_short(model, source, output, Echo({"2": 400, "3": 503}, cut_after=6))
    tally = run(model, source, output, echo := Echo({"8": 500}))
    assert echo.prompts == ["3", "7", "8", "9", "10"]
    assert statuses(output) == [200, 400, 200, 200, 200, 200, 200, 500, 200, 200]
    assert "10 lines: 8 succeeded, 2 failed" in tally.summary()
    assert rerun(model, source, output) == ["8"]
    assert statuses(output) == [200, 400] + [200] * 8
    assert rerun(model, source, output) == []


@pytest.mark.parametrize(("lost", "redone"), [(1, []), (2, ["10"]), (40, ["10"])])
def test_a_torn_last_line_is_done_again(model, source, tmp_path, lost, redone):
    run(model, source, output := tmp_path / "out")
    whole = output.read_bytes()
    output.write_bytes(whole[:-lost])
    assert rerun(model, source, output) == redone
    assert output.read_bytes() == whole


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
