"""A Ray cluster of a head and two more nodes, all on this machine's loopback."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.servers import ROOT, START_SECONDS, free_port

BIN = Path(sys.executable).parent


@dataclass
class Nodes:
    process: subprocess.Popen
    dashboard: str
    environment: dict
    metrics_ports: list
    workers: list  # node ids

    def command(self, program, *arguments):
        """Run one of Ray's commands against this cluster, as a user would."""
        environment = self.environment | {
            "RAY_ADDRESS": self.dashboard,
            "RAY_DASHBOARD_ADDRESS": self.dashboard,
        }
        done = subprocess.run(
            [BIN / program, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=START_SECONDS,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def submit(self, job, *arguments):
        self.command("ray", "job", "submit", "--no-wait", "--submission-id", job, "--", *arguments)

    def job(self, job):
        return self._get(f"/api/jobs/{job}")

    def log(self, job):
        return self._get(f"/api/jobs/{job}/logs")["logs"]

    def applications(self):
        return self._get("/api/serve/applications/")["applications"]

    def engines(self, application):
        """The node of each running engine, by its process id."""
        deployments = self.applications().get(application, {}).get("deployments", {})
        replicas = deployments.get("EngineReplica", {}).get("replicas", [])
        return {each["pid"]: each["node_id"] for each in replicas if each["state"] == "RUNNING"}

    def remove(self, node):
        print(node, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()

    def _get(self, path):
        headers = {"authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(self.dashboard + path, None, headers)) as reply:
            return json.load(reply)


@contextmanager
def three_nodes(environment):
    environment = os.environ | environment | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], env=environment, cwd=ROOT, **pipes) as process:
        yield Nodes(process, *json.loads(process.stdout.readline()))  # closing its input ends the cluster


def _hold():
    from sameseed.deployments.cluster import private_environment

    parent, sys.stdout = sys.stdout, sys.stderr
    with private_environment():
        from ray.cluster_utils import Cluster

        port, metrics_ports = free_port(), [free_port() for _ in range(3)]
        cluster = Cluster()
        try:
            cluster.add_node(
                num_cpus=0,
                resources={"ingress": 1, "bias_cache": 1},
                include_dashboard=True,
                dashboard_host="127.0.0.1",
                dashboard_port=port,
                dashboard_agent_listen_port=free_port(),
                metrics_export_port=metrics_ports[0],
            )
            nodes = [cluster.add_node(num_cpus=1, metrics_export_port=each) for each in metrics_ports[1:]]
            workers = {node.node_id: node for node in nodes}
            facts = [f"http://127.0.0.1:{port}", dict(os.environ), metrics_ports, list(workers)]
            print(json.dumps(facts), file=parent, flush=True)
            for node in sys.stdin:
                cluster.remove_node(workers[node.strip()], allow_graceful=False)
                print("removed", file=parent, flush=True)
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


if __name__ == "__main__":
    _hold()
