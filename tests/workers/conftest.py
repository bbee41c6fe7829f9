import pytest

from tests.support.engines import load, resized


@pytest.fixture(scope="session")
def loaded(tiny_model):
    return load(tiny_model, kv_cache_tokens=2048)


@pytest.fixture
def engine(loaded):
    return resized(loaded)
