import functools
import os
import signal
from pathlib import Path

import pytest

# torch's idle threads would spin on the cores that the engine and the servers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

RAY_FOLDERS = {"api", "deployments", "released", "shipping"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` has two workers. One runs the Ray clusters, one at a time, and mostly waits for them."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.xdist_group("ray" if folder in RAY_FOLDERS else "local"))


def pytest_sessionstart():
    # A run started in the background inherits an ignored SIGINT, and so would the commands that it tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    group = item.get_closest_marker("xdist_group")
    if "PYTEST_XDIST_WORKER" in os.environ and group.args == ("local",):
        os.nice(max(0, 10 - os.nice(0)))  # the clusters' tests take longer, so they get the cores first


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from harness.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tokenizer_named():
    from tests.support.vocabularies import load_tokenizer

    return functools.cache(load_tokenizer)


@pytest.fixture(scope="session")
def vocabulary_named(tokenizer_named, tmp_path_factory):
    from tests.support.vocabularies import load_vocabulary

    return functools.cache(lambda name: load_vocabulary(name, tokenizer_named, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def gpt2(vocabulary_named):
    return vocabulary_named("gpt2")


@pytest.fixture(scope="session")
def small(vocabulary_named):
    return vocabulary_named("bytes")


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "key"
    path.write_text("42\n")
    return str(path)
