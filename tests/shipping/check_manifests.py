"""Run by .ci/shipping, which provides kustomize and KubeRay's schemas."""

import functools
import importlib.metadata
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft4Validator

from harness.servers import ROOT
from sameseed import cli
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.batch import job

SERVICES, JOBS = ["cpu", "gpu", "gpu-sharded"], ["cpu-batch", "gpu-batch"]


@functools.cache
def render(folder):
    rendered = subprocess.check_output(["kustomize", "build", ROOT / "k8s" / folder], timeout=120)
    return list(yaml.safe_load_all(rendered))


def one(overlay, *kinds):
    (found,) = [each for each in render(f"overlays/{overlay}") if each["kind"] in kinds]
    return found


def cluster_of(overlay):
    spec = one(overlay, "RayService", "RayJob")["spec"]
    return spec.get("rayClusterConfig") or spec["rayClusterSpec"]


def groups_of(overlay):
    cluster = cluster_of(overlay)
    return {"head": cluster["headGroupSpec"]} | {
        each["groupName"]: each for each in cluster["workerGroupSpecs"]
    }


def container(group):
    return group["template"]["spec"]["containers"][0]


def closed(schema):
    """Refuse unknown fields, which Kubernetes would drop."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    is_record = schema.get("type") == "object" and "properties" in schema
    return ({"additionalProperties": False} if is_record else {}) | {k: closed(v) for k, v in schema.items()}


@functools.cache
def validator(kind):
    path = Path(os.environ["KUBERAY_CRDS"], f"ray.io_{kind.lower()}s.yaml")
    versions = yaml.load(path.read_bytes(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = [each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1"]
    return Draft4Validator(closed(schema))


def schema_errors(manifest):
    return [
        f"{error.json_path}: {error.message}" for error in validator(manifest["kind"]).iter_errors(manifest)
    ]


def test_these_checks_cover_every_overlay():
    assert sorted(path.name for path in (ROOT / "k8s/overlays").iterdir()) == sorted(SERVICES + JOBS)


@pytest.mark.skipif(not os.environ.get("KUBERAY_CRDS"), reason="KUBERAY_CRDS is not set")
@pytest.mark.parametrize("overlay", SERVICES + JOBS)
def test_an_overlay_fits_kuberays_schema_and_a_misspelt_field_would_not(overlay):
    manifest = one(overlay, "RayService", "RayJob")
    assert schema_errors(manifest) == []
    misspelt = json.loads(json.dumps(manifest).replace("mountPath", "mountPaht"))
    assert any("'mountPaht' was unexpected" in error for error in schema_errors(misspelt))


@pytest.mark.parametrize("overlay", SERVICES + JOBS)
def test_the_pods_have_the_image_and_what_they_refer_to(overlay):
    cluster, groups = cluster_of(overlay), groups_of(overlay)
    assert cluster["rayVersion"] == importlib.metadata.version("ray")
    assert cluster["authOptions"] == {"mode": "token"}
    on_gpus = overlay.startswith("gpu")
    tag = f":{importlib.metadata.version('sameseed')}-{'cuda' if on_gpus else 'cpu'}"
    guarded = one(overlay, "NetworkPolicy")["spec"]["podSelector"]["matchLabels"]
    for name, group in groups.items():
        assert container(group)["image"].endswith(tag)
        assert (
            container(group)["envFrom"][0]["configMapRef"]["name"]
            == one(overlay, "ConfigMap")["metadata"]["name"]
        )
        assert guarded.items() <= group["template"]["metadata"]["labels"].items()
        assert ("nvidia.com/gpu" in container(group)["resources"]["limits"]) == (on_gpus and name == "engine")
        if on_gpus:
            claim = group["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
            assert claim == one(overlay, "PersistentVolumeClaim")["metadata"]["name"]


@pytest.mark.parametrize("overlay", SERVICES + JOBS)
def test_calls_within_the_cluster_bypass_an_http_proxy(overlay):
    variables = one(overlay, "ConfigMap")["data"]
    assert variables["grpc_proxy"] == ""
    assert {"localhost", "127.0.0.1", ".svc"} <= set(variables["no_proxy"].split(","))


@pytest.mark.parametrize("overlay", SERVICES)
def test_a_service_has_the_shipped_config_and_room_and_time_for_it(overlay):
    spec, groups = one(overlay, "RayService")["spec"], groups_of(overlay)
    assert spec["serveConfigV2"] == (ROOT / f"configs/{overlay}-autoscaled.yaml").read_text()
    (application,) = yaml.safe_load(spec["serveConfigV2"])["applications"]
    settings = make_settings(**application["args"])

    assert groups["engine"]["maxReplicas"] > settings.max_replicas  # an update needs a spare
    gpus = container(groups["engine"])["resources"]["limits"].get("nvidia.com/gpu", 1)
    assert int(gpus) == settings.tensor_parallel_size
    ingresses = settings.max_ingress_replicas or settings.ingress_replicas
    assert groups["ingress"]["maxReplicas"] >= 2 * ingresses
    offered = json.loads(*shlex.split(groups["ingress"]["rayStartParams"]["resources"]))
    for deployment in application["deployments"]:
        assert deployment.get("ray_actor_options", {}).get("resources", {}).items() <= offered.items()

    node_drain = int(one(overlay, "ConfigMap")["data"]["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    for name in ("engine", "ingress"):
        grace = groups[name]["template"]["spec"]["terminationGracePeriodSeconds"]
        assert settings.request_timeout < settings.drain_timeout < node_drain < grace
        mounted = {each["mountPath"] + "/key" for each in container(groups[name])["volumeMounts"]}
        assert settings.watermark_key_file in {None, *mounted}
    assert settings.request_timeout < spec["rayClusterDeletionDelaySeconds"]


@pytest.mark.parametrize("overlay", SERVICES)
def test_clients_reach_only_the_ingress_pods(overlay):
    (port,) = one(overlay, "RayService")["spec"]["serveService"]["spec"]["ports"]
    ports = {
        name: {each["name"] for each in container(group)["ports"]}
        for name, group in groups_of(overlay).items()
    }
    assert [name for name in ports if port["targetPort"] in ports[name]] == ["ingress"]
    assert port["name"] not in ports["head"]


@pytest.mark.parametrize("overlay", JOBS)
def test_a_jobs_entrypoint_is_a_command_that_we_accept(overlay, monkeypatch):
    def stop_at_the_start(source, output, settings, report, options):
        raise typer.Exit(settings.max_replicas)

    monkeypatch.setattr(job, "run_batch", stop_at_the_start)
    program, *arguments = shlex.split(one(overlay, "RayJob")["spec"]["entrypoint"])
    assert program == "sameseed"
    assert "--allow-bad-lines" in arguments  # or KubeRay would run the job again for one bad line
    assert cli.app(arguments, standalone_mode=False) == groups_of(overlay)["engine"]["maxReplicas"]


def test_monitoring_finds_every_pod_of_the_service():
    found = {each["kind"]: each for each in render("monitoring")}
    assert json.loads(found["ConfigMap"]["data"]["sameseed.json"])["panels"]
    monitor = found["PodMonitor"]["spec"]
    for group in groups_of("gpu").values():
        assert monitor["selector"]["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()
        assert monitor["podMetricsEndpoints"][0]["port"] in [
            each["name"] for each in container(group)["ports"]
        ]
