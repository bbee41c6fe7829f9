import os
import signal
import subprocess
from contextlib import suppress

import psutil

from harness.servers import COMMAND, free_port, survivors, wait_for


def test_ctrl_c_during_the_start_leaves_no_process_and_no_file(tiny_model):
    command = [*COMMAND, "serve", tiny_model, "--port", str(free_port())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:

        def once_workers_start():
            with suppress(psutil.NoSuchProcess):
                processes = psutil.Process(server.pid).children(recursive=True)
                return any(process.ppid() != server.pid for process in processes) and processes

        try:
            processes = wait_for(once_workers_start)
            folder = next(each for each in processes if each.name() == "raylet").environ()["RAY_TMPDIR"]
        finally:
            os.killpg(server.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in server.communicate(timeout=120)[1]
    assert (server.returncode, survivors(processes), os.path.exists(folder)) == (0, [], False)  # noqa: PTH110
