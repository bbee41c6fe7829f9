import functools
import os
import signal

import pytest

# torch's idle threads would spin on the cores that the engine and the servers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Tests elsewhere that need a cluster carry the `ray` mark themselves.
RAY_PATHS = ("tests/deployments/cluster/", "tests/released/test_files.py", "tests/released/test_server.py")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would otherwise start with the group that has most tests


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, the Ray tests are one group, which goes first and runs one cluster at a time.

    The rest are grouped by folder, to share package fixtures, and go to whichever worker is free.
    """
    for item in items:
        if item.nodeid.startswith(RAY_PATHS):
            item.add_marker(pytest.mark.ray)
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: not item.get_closest_marker("ray"))
        for item in items:
            group = "ray" if item.get_closest_marker("ray") else item.module.__package__
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_sessionstart():
    # A run started in the background inherits an ignored SIGINT, and so would the commands that it tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if "PYTEST_XDIST_WORKER" in os.environ and not item.get_closest_marker("ray"):
        os.nice(max(0, 10 - os.nice(0)))  # the Ray tests cannot be split, so they get the cores first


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
