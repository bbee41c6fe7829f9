from dataclasses import replace

import pytest

from harness.servers import ray_cluster


@pytest.fixture(scope="package")
def cluster():
    with ray_cluster() as running:
        yield running


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def either(request, client):
    """The module's client, once unstreamed and once streamed."""
    return replace(client, stream=request.param)
