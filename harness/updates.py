"""Updates a running server from a Serve config, as `serve deploy` and KubeRay do."""

import json
import shutil
import subprocess
import sys
import time

from harness.servers import ROOT, START_SECONDS


def deploy(cluster, **settings):
    """Wait for the update to end, and return Serve's status: RUNNING or DEPLOY_FAILED."""
    command = [sys.executable, "-m", __name__, cluster.address, json.dumps(settings, default=str)]
    said = subprocess.check_output(
        command, env=cluster.environment, cwd=ROOT, text=True, timeout=START_SECONDS
    )
    return said.split()[-1]


def with_unloadable_weights(model, folder):
    """A copy of a model in which only the engine finds a fault: a matrix has another shape than declared."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    config["intermediate_size"] += 8
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _deploy(address, settings):
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    ray.init(address, log_to_driver=False, logging_level="ERROR")
    application = {"name": "sameseed", "import_path": "sameseed.deployments.app:build", "args": settings}
    # The call behind `serve deploy`, which itself needs the dashboard that a private cluster lacks.
    _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
    while (status := serve.status().applications["sameseed"].status) not in ("RUNNING", "DEPLOY_FAILED"):
        time.sleep(0.25)
    print(status.value)


if __name__ == "__main__":
    _deploy(sys.argv[1], json.loads(sys.argv[2]))
