import os
from pathlib import Path

import pytest

# torch's idle threads would spin on the cores that the engine and the servers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

RAY_FOLDERS = {"api", "ops", "shipping"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` has two workers. One runs the Ray clusters, one at a time, and mostly waits for them."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.xdist_group("ray" if folder in RAY_FOLDERS else "local"))


@pytest.fixture(scope="session", autouse=True)
def _yield_to_the_clusters():
    if os.environ.get("PYTEST_CURRENT_TEST", "").endswith("@local (setup)"):
        os.nice(10)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
