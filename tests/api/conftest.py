"""A test runs on the local backend, unless `also_on_ray` or `only_on_ray` puts it behind `sameseed serve`.

Each model's module or folder defines the fixtures `local_server` and, if it needs one, `ray_server`.
"""

from dataclasses import replace

import pytest

from harness.servers import ray_cluster
from tests.api.client import Client

_RAY = pytest.param("ray", marks=pytest.mark.ray)
also_on_ray = pytest.mark.parametrize("server", ["local", _RAY], indirect=True)
only_on_ray = pytest.mark.parametrize("server", [_RAY], indirect=True)


@pytest.fixture(scope="package")
def cluster():
    with ray_cluster() as running:
        yield running


@pytest.fixture
def server(request):
    return request.getfixturevalue(f"{getattr(request, 'param', 'local')}_server")


@pytest.fixture
def client(server):
    return Client(server.url)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def either(request, client):
    """The client, once unstreamed and once streamed."""
    return replace(client, stream=request.param)
