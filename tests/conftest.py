import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
