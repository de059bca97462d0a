"""The chart and the sidecar example on a real API server.

There is no kubelet, so their containers run as plain processes.
"""

import base64
import json
import os
import ssl
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import EVERYTHING, VALUE_SETS, helm, pod_spec, render
from tests.double.machine import Error
from tests.extender.cluster import Cluster
from tests.extender.control_plane import CHART, NAMESPACE
from tests.harness import Server, environment, eventually, fetch, first_json, run
from tests.launcher import COMMAND
from tests.sharing.samples import CONFIG

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]


@pytest.mark.parametrize("options", VALUE_SETS)
def test_the_api_server_accepts_the_chart(control_plane, tmp_path, options):
    (file := tmp_path / "all.yaml").write_text(helm("template", "x", CHART, *options))
    assert "daemonset" in control_plane.kubectl("apply", "--dry-run=server", "-f", file)


def test_an_upgrade_keeps_the_certificates(control_plane):
    path = f"/api/v1/namespaces/{NAMESPACE}/secrets/gpustat-agent-tls"
    before = control_plane.call("GET", path)["data"]
    control_plane.install("--set=tls.serverName=other")
    assert control_plane.call("GET", path)["data"] == before
    assert "--tls-server-name=gpustat-agent" in control_plane.helm("get", "manifest", "gpustat")


def write_secret(secret, directory):
    directory.mkdir(exist_ok=True)
    for file, data in secret["data"].items():
        (directory / file).write_bytes(base64.b64decode(data))


class Container:
    """A container's arguments and variables, with each mount path replaced by a local directory."""

    def __init__(self, spec, name, root, objects=None, **replacements):
        self.spec = next(
            c for c in spec["containers"] + spec.get("initContainers", []) if c["name"] == name
        )
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self.paths = replacements
        for mount in self.spec["volumeMounts"]:
            secret = volumes[mount["name"]].get("secret", {}).get("secretName")
            (directory := root / (secret or mount["name"])).mkdir(exist_ok=True)
            self.paths.setdefault(mount["mountPath"], str(directory))
            if secret:
                write_secret(objects["Secret", secret], directory)
        self.arguments = [self._localize(argument) for argument in self.spec["args"]]
        given = self.spec.get("env", ())
        self.variables = {v["name"]: self._localize(v.get("value", "node1")) for v in given}

    def probe(self, kind):
        """Return whether the liveness or startup probe succeeds."""
        program, *arguments = self.spec[f"{kind}Probe"]["exec"]["command"]
        path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
        command = None if program == "gpustat-svc" else [program]
        return run(*arguments, command=command, PATH=path, **self.variables).returncode == 0

    def _localize(self, text):
        for original, local in self.paths.items():
            text = text.replace(original, local)
        return text


def test_the_charts_containers_work_together_over_its_certificates(control_plane):
    with Cluster(control_plane) as cluster:
        root = Path(cluster.enter_context(tempfile.TemporaryDirectory()))
        node = cluster.add_node(agent=False)
        objects = render(*EVERYTHING, f"--set=agent.port={cluster.agent_port}")
        replacements = {"0.0.0.0:9400": "127.0.0.1:0", "0.0.0.0": node.address}
        replacements["/run/pod-resources"] = str(node.kubelet.path.parent)
        agent = Container(pod_spec(objects, "DaemonSet"), "agent", root, objects, **replacements)
        (root / "device-plugin/any").write_text(CONFIG.replace("4", "100"))
        variables = node.machine.environment | agent.variables
        server = Server(root / "log", *agent.arguments[1:], **variables)
        cluster.callback(server.stop)
        assert all(map(agent.probe, ("startup", "liveness")))
        state = json.loads(run("config", "--json", **agent.variables).stdout)["time_slicing"]
        assert state["strategy"] == "SHARING_STRATEGY_TIME_SLICING"

        extender = Container(pod_spec(objects, "Deployment"), "extender", root, objects)
        cluster.start_extender(*extender.arguments[1:])
        cluster.add_pods("a", "b", memory=None)
        cluster.start_scheduler()
        cluster.wait_for(1, message="the pod needs 20480Mi")

        write_secret(objects["Secret", "gpustat-prometheus-tls"], root / "gpustat-prometheus-tls")

        def scrape(secret):
            tls = ssl.create_default_context(cafile=root / "gpustat-client-tls/ca.crt")
            tls.check_hostname = False
            tls.load_cert_chain(root / secret / "tls.crt", root / secret / "tls.key")
            return fetch(f"https://{server.http_address}/metrics", tls=tls)[1]

        assert 'Hostname="node1"' in scrape("gpustat-client-tls")
        assert 'Hostname="node1"' in scrape("gpustat-prometheus-tls")
        with pytest.raises(OSError, match=r"."):  # An agent's key is not valid for a client.
            scrape("gpustat-agent-tls")
        assert run("cordon", "0", **agent.variables).returncode == 0
        eventually(lambda: "CORDONED" in run("show", **agent.variables).stdout)
        assert (root / "state/state.db").exists()
        node.machine.break_calls("crash")
        eventually(lambda: run("show", **agent.variables).returncode)
        # Only the probes decide whether a pod is ready, and a rollout waits for that.
        kinds = [key.removesuffix("Probe") for key in agent.spec if key.endswith("Probe")]
        assert {kind: agent.probe(kind) for kind in kinds} == {"startup": True, "liveness": True}
        node.machine.break_calls(Error.LIB_RM_VERSION_MISMATCH)
        eventually(lambda: not agent.probe("liveness"))


def test_the_sidecar_example_serves_its_program(control_plane, machine, socket_path):
    file = CHART.parents[1] / "sidecar.yaml"
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    control_plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    control_plane.kubectl("create", "--dry-run=server", "-f", file)
    spec = yaml.safe_load(file.read_text())["spec"]
    sidecar, program = (
        Container(spec, name, socket_path.parent) for name in ("gpustat", "program")
    )
    machine.save()
    variables = sidecar.variables | machine.environment
    server = Server(socket_path.with_name("log"), *sidecar.arguments[1:], **variables)
    try:
        assert sidecar.probe("startup")
        answer = first_json([COMMAND, *program.arguments], env=environment(**program.variables))
        assert len(answer["snapshot"]["gpus"]) == 4
    finally:
        server.stop()
