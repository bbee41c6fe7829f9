"""Ends the driver when its private cluster dies, so that a supervisor can start both again.

Nothing restarts the cluster's raylet or GCS, and without them a call to Ray may never return. So the driver's
main thread cannot be relied on to notice, or to exit.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from sameseed.deployments.cluster.janitor import Janitor, is_alive

VITAL_PROCESSES = ("gcs_server", "raylet")
POLL_SECONDS = 0.5
GRACE_SECONDS = (
    1.5  # a signal to the whole process group ends the cluster, and the driver then exits by itself
)
EXIT_STATUS = 2


@contextmanager
def exiting_if_the_cluster_dies(janitor: Janitor) -> Iterator[None]:
    vital = {each.name(): each for each in psutil.Process().children() if each.name() in VITAL_PROCESSES}
    leaving = threading.Event()

    def watch() -> None:
        while not leaving.wait(POLL_SECONDS):
            janitor.watch_new_processes()  # now, since a dead raylet's workers are no longer our descendants
            if (cause := _cause_of_death(vital)) and not leaving.wait(GRACE_SECONDS):
                print(f"sameseed: The private Ray cluster has died: {cause}.", file=sys.stderr, flush=True)
                janitor.clean_up()
                os._exit(EXIT_STATUS)

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()


def _cause_of_death(vital: dict[str, psutil.Process]) -> str | None:
    import ray

    for name in VITAL_PROCESSES:
        if not is_alive(vital[name]):
            return f"its {name} has ended"
    return None if all(node["Alive"] for node in ray.nodes()) else "its raylet no longer answers"
