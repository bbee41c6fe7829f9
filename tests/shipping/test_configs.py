import re
import textwrap

import pytest
import yaml
from ray.serve import Application
from ray.serve.schema import ServeDeploySchema

from harness.servers import ROOT
from sameseed.core.errors import SetupError
from sameseed.core.settings.configuration import check_values, make_settings, read_config
from sameseed.deployments import app, metrics
from sameseed.deployments.cluster import SERVE_TUNING

CONFIGS = sorted(set((ROOT / "configs").glob("*.yaml")) - {ROOT / "configs/kustomization.yaml"})
every_config = pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)


def read(path):
    with path.open() as file:  # as `serve run` and `serve deploy` do
        return yaml.safe_load(file)


def keys_left_out(given, parsed):
    """Ray's schema lets most unknown keys pass."""
    if isinstance(given, list):
        return [key for pair in zip(given, parsed, strict=True) for key in keys_left_out(*pair)]
    if not isinstance(given, dict):
        return []
    inner = [key for name in given if name in parsed for key in keys_left_out(given[name], parsed[name])]
    return [name for name in given if name not in parsed] + inner


@every_config
def test_a_config_fits_rays_schema_and_our_settings(path, tiny_model):
    config = read(path)
    assert keys_left_out(config, ServeDeploySchema.model_validate(config).model_dump(warnings=False)) == []
    (application,) = config["applications"]
    assert application["import_path"] == f"{app.build.__module__}:{app.build.__name__}"
    make_settings(**application["args"])

    ingress = app.build(application["args"] | {"model": str(tiny_model), "max_model_len": None})
    bound = [each for each in ingress._bound_deployment.init_args if isinstance(each, Application)]
    overridden = {deployment["name"] for deployment in application.get("deployments", [])}
    assert overridden <= {deployment._bound_deployment.name for deployment in (ingress, *bound)}


@every_config
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(path, tmp_path, encoding):
    """Ray reads the whole file. Our own reader gets its `args` block, saved as a file of settings."""
    block = re.search(r"^    args:.*\n((?: {6}.*\n|\n)+)", path.read_text(), re.MULTILINE)[1]
    (tmp_path / path.name).write_text(textwrap.dedent(block), encoding, newline="\r\n")
    assert read_config(tmp_path / path.name) == check_values(read(path)["applications"][0]["args"])


def test_a_misspelt_key_is_named():
    text = (ROOT / "configs/gpu.yaml").read_text().replace("max_slots", "max_slot").replace("port:", "prot:")
    config = yaml.safe_load(text)
    assert keys_left_out(config, ServeDeploySchema.model_validate(config).model_dump(warnings=False)) == [
        "prot"
    ]
    with pytest.raises(SetupError, match=r"'max_slot' is not a setting.*Did you mean max_slots"):
        app.build(config["applications"][0]["args"])


def test_the_pods_are_tuned_as_a_local_cluster_is():
    variables = dict(
        re.findall(r"^(\w+)=(.*)$", (ROOT / "k8s/base/shared/ray.env").read_text(), re.MULTILINE)
    )
    assert SERVE_TUNING.items() <= variables.items()


def test_the_dashboard_asks_only_for_metrics_that_we_export(monkeypatch):
    exported = set()
    for kind, suffix in {"Gauge": "", "Counter": "_total", "Histogram": "_bucket"}.items():
        monkeypatch.setattr(
            metrics, kind, lambda name, *_, end=suffix, **__: exported.add(f"ray_{name}{end}")
        )
    metrics.CallerMetrics(), metrics.EngineMetrics()
    asked = set(re.findall(r"ray_\w+", (ROOT / "k8s/monitoring/dashboard.json").read_text()))
    assert set() < asked <= exported
