"""How `make gpu-report` fails. CI runs the whole report at toy sizes."""

import os
import subprocess
import sys

from harness.servers import ROOT


def report(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--output", folder / "report.md", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=False)
    return done.returncode, (folder / "report.md").read_text()


def test_having_no_gpu_is_a_failure(tmp_path):
    status, text = report(tmp_path, "--seconds", "9000", "--only", "machine")
    assert status == 1
    assert "This needs a GPU, and torch finds none." in text


def test_a_part_that_runs_out_of_time_fails_and_the_next_is_still_tried(tmp_path):
    status, text = report(tmp_path, "--toy", "--seconds", "0.1", "--only", "promise", "engine")
    assert status == 1
    assert text.count("FAILED by running out of time") == 2
    assert text.endswith("FAILED: promise, engine.\n")
