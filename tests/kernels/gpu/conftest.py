import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# They need a GPU or the interpreter, so they run only when named: by `make test-gpu`, or below.
collect_ignore = ["device"]
if not find_spec("triton"):  # it exists only for Linux
    collect_ignore += ["test_report.py", "test_start.py", "test_under_the_interpreter.py"]


@pytest.fixture(scope="package", autouse=True)
def interpreter_run(request, tmp_path_factory):
    """The tests in device/, under the interpreter, and the file of their output.

    Triton reads TRITON_INTERPRET once, on import, so they get a process of their own. It starts with this
    folder's first test and works beside the others.
    """
    if not any(item.path.name == "test_under_the_interpreter.py" for item in request.session.items):
        yield None
        return
    folder = tmp_path_factory.mktemp("interpreter")
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={folder / 'tmp'}"]
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [*command, Path(__file__).parent / "device"],
            env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    yield process, folder / "output"
    process.kill()
    process.wait()
