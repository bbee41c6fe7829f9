"""The tests in device/, under Triton's interpreter. `make test-interpreter` runs this."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_device_tests_pass(tmp_path):
    """Triton reads TRITON_INTERPRET once, on import, so they get a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path / 'tmp'}"]
    ended = subprocess.run(
        [*command, Path(__file__).parent / "device"],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "skipped" not in ended.stdout
