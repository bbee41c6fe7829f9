"""After an upgrade of Ray, these name what has moved, without starting a cluster."""

import ast
import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import ray

from harness.servers import ROOT
from sameseed.deployments import ray_private
from sameseed.deployments.cluster import cluster

# Each private function that we call or private argument that we pass, with the parameters that we use.
SIGNATURES = {
    "ray._common.tls_utils:add_port_to_grpc_server": ["server", "address"],
    "ray.experimental.internal_kv:_internal_kv_put": ["key", "value", "overwrite", "namespace"],
    "ray.experimental.internal_kv:_internal_kv_get": ["key", "namespace"],
    "ray.experimental.internal_kv:_internal_kv_del": ["key", "del_by_prefix", "namespace"],
    "ray.experimental.internal_kv:_internal_kv_list": ["prefix", "namespace"],
    "ray.serve:delete": ["_blocking"],
    "ray.serve.context:_get_global_client": ["raise_if_no_controller_running"],
    "ray.serve.handle:DeploymentHandle.options": ["_by_reference", "response_serialization"],
    "ray.serve._private.client:ServeControllerClient.http_config.fget": [],
    "ray.serve._private.client:ServeControllerClient.shutdown_cached_handles_async": [],
    "ray.serve._private.controller:ServeController.get_proxy_location": [],
}
# What no signature shows. The last is the call that we patch: if it moved, the patch would do nothing.
SOURCE_LINES = {
    "ray:init": ['kwargs.pop("_metrics_export_port"', 'kwargs.pop("_system_config"'],
    "ray.serve._private.client:ServeControllerClient.__init__": ["self._controller"],
    "ray.serve._private.replica": ["= add_port_to_grpc_server(self._server, "],
}


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES.items(), ids=list(SIGNATURES))
def test_a_private_function_takes_our_arguments(name, parameters):
    assert set(parameters) <= set(inspect.signature(pkgutil.resolve_name(name)).parameters)


@pytest.mark.parametrize(("name", "lines"), SOURCE_LINES.items(), ids=list(SOURCE_LINES))
def test_ray_still_reads_what_we_set(name, lines):
    source = inspect.getsource(pkgutil.resolve_name(name))
    assert [line for line in lines if line not in source] == []


def test_our_router_can_still_ask_serve_to_back_off():
    context = pkgutil.resolve_name("ray.serve._private.request_router.common:RequestRoutingContext")
    assert "should_backoff" in [field.name for field in dataclasses.fields(context)]


def test_ray_knows_every_variable_that_we_set():
    """Ray ignores a variable that it does not know. It prefixes RAY_ to the names of its C++ options."""
    ours = [*cluster.SERVE_TUNING, *cluster.IDLE_TUNING, *cluster.PLAIN_LOG, *cluster.PRIVATE]
    ours += re.findall(r"^(\w+)=", (ROOT / "k8s/base/shared/ray.env").read_text(), re.MULTILINE)
    unknown = {name if name.isupper() else name.removeprefix("RAY_") for name in ours} - {"PYTHONWARNINGS"}
    folder = Path(ray.__file__).parent
    python = [
        path
        for part in ("serve", "_private", "_common", "dashboard")
        for path in (folder / part).rglob("*.py")
    ]
    for path in [*python, folder / "_raylet.so"]:
        text = path.read_bytes()
        unknown = {name for name in unknown if name.encode() not in text}
    assert unknown == set()


def private_names(source):
    """Names with one leading underscore that the source imports, passes as keywords or reads from others."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(aliases):
                names.update(part for alias in aliases for part in alias.name.split("."))
            case ast.ImportFrom(module, aliases):
                names.update(module.split("."), (alias.name for alias in aliases))
            case ast.Attribute(ast.Name("self" | "os")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                names.add(name)
    return {name for name in names if re.match("_[^_]", name)}


def test_the_tables_above_cover_the_module():
    covered = set(re.findall(r"\w+", repr([SIGNATURES, SOURCE_LINES])))
    assert set() < private_names(inspect.getsource(ray_private)) <= covered


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray._private import worker",
        "from ray import _private",
        "a._private",
        "f(_private=1)",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert private_names(source) == {"_private"}


def test_no_other_module_reaches_for_a_private_name():
    """`lint-imports` keeps Ray out of the folders that are not searched here."""
    paths = [*(ROOT / "deployments").rglob("*.py"), *(ROOT / "sameseed").glob("*.py")]
    paths += (ROOT / "sameseed/commands").glob("*.py")
    found = {path.name: names for path in paths if (names := private_names(path.read_text()))}
    assert list(found) == ["ray_private.py"], found
