"""Installs and upgrades a release of its own on a real API server."""

import base64
import shutil
import subprocess

import pytest

from tests.deploy.chart import OWN_SECRETS, helm
from tests.extender.control_plane import CHART, NAMESPACE, WITH_SCHEDULER
from tests.harness import eventually
from tests.prerequisites import lacking, program
from tests.state.test_rollback import RELEASE_COMMIT

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]

CORE = f"/api/v1/namespaces/{NAMESPACE}"


@pytest.fixture
def upgrade(control_plane):
    """A function that installs or upgrades the release `second`, and returns helm's output."""
    yield lambda *options, chart=CHART: control_plane.helm(
        "upgrade", "--install", "second", chart, *options
    )
    control_plane.helm("uninstall", "second", "--ignore-not-found")


@pytest.fixture
def released_chart(tmp_path):
    root = CHART.parents[2]
    command = [program("git"), "archive", f"{RELEASE_COMMIT}:{CHART.relative_to(root)}"]
    archive = subprocess.run(command, cwd=root, capture_output=True)
    if archive.returncode:
        lacking(f"The repository's history does not have commit {RELEASE_COMMIT}.")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    return tmp_path


def secret(plane, side):
    data = plane.call("GET", f"{CORE}/secrets/second-{side}-tls")["data"]
    return {name: base64.b64decode(text) for name, text in data.items()}


def test_an_upgrade_from_the_release_needs_no_new_value(control_plane, upgrade, released_chart):
    features = ("controller", "metrics", "metrics.dashboard", "networkPolicy")
    options = [*WITH_SCHEDULER, *(f"--set={name}.enabled=true" for name in features)]
    upgrade(*options, chart=released_chart)
    agent, client = secret(control_plane, "agent"), secret(control_plane, "client")
    upgrade("--reuse-values")  # The API server would refuse a change of a selector.
    assert secret(control_plane, "client") == client
    now = secret(control_plane, "agent")
    assert now["tls.key"] == agent["tls.key"]
    assert now["ca.crt"] == agent["ca.crt"] + now["prometheus-ca.crt"]
    assert secret(control_plane, "prometheus")["ca.crt"] == client["ca.crt"]


def test_the_operators_objects_need_no_new_value(released_chart):
    """This server has no PodMonitors, so the templates are only rendered, on the old values."""
    new_values = shutil.ignore_patterns("values.yaml")
    shutil.copytree(CHART, released_chart, ignore=new_values, dirs_exist_ok=True)
    values = "--set=metrics.enabled=true,metrics.operator=true,controller.enabled=true"
    text = helm("template", "second", released_chart, OWN_SECRETS, values)
    assert (text.count("kind: PodMonitor"), text.count("> 120 #")) == (2, 1)


def test_prometheus_gets_a_new_certificate_when_its_secret_is_deleted(control_plane, upgrade):
    def secrets():
        return [secret(control_plane, side) for side in ("agent", "client", "prometheus")]

    upgrade("--set=metrics.enabled=true")
    agent, client, scraper = secrets()
    upgrade("--reuse-values")
    assert secrets() == [agent, client, scraper]
    control_plane.call("DELETE", f"{CORE}/secrets/second-prometheus-tls")
    upgrade("--reuse-values")
    new_agent, new_client, new_scraper = secrets()
    assert (new_client, new_scraper["tls.key"] == scraper["tls.key"]) == (client, False)
    old_ca, new_ca = agent["prometheus-ca.crt"], new_agent["prometheus-ca.crt"]
    assert new_agent["ca.crt"] == agent["ca.crt"].replace(old_ca, new_ca) != agent["ca.crt"]


def test_the_notes_warn_if_device_taints_are_not_served(control_plane, upgrade):
    options = (OWN_SECRETS, "--set=controller.enabled=true,controller.taintDevices=true")
    warning = "serves no DeviceTaintRules"
    assert warning in helm("install", "second", CHART, "--dry-run=client", *options)
    notes = upgrade(*options)
    assert "daemonset/second-agent" in notes
    assert warning not in notes


def test_tainted_nodes_get_agents_and_a_rollout_passes_one_that_never_starts(cluster, upgrade):
    """The test acts as the kubelets, and makes each pod ready unless its node is dead."""
    plane, effects = cluster.plane, ("NoSchedule", "NoExecute")
    for number in range(5):
        taints = [{"key": "example.com/own", "effect": effects[number % 2]}]
        metadata = {"name": f"node{number}", "labels": {"second": "yes"}}
        plane.call("POST", "/api/v1/nodes", {"metadata": metadata, "spec": {"taints": taints}})
    pods = f"{CORE}/pods?labelSelector=app.kubernetes.io/instance=second"
    cluster.callback(plane.call, "DELETE", f"{pods}&gracePeriodSeconds=0")

    def run_kubelets(dead_node):
        """Return the tags of the pods' images."""
        items = plane.call("GET", pods)["items"]
        for pod in items:
            is_alive = dead_node not in str(pod["spec"]["affinity"])
            status = {"conditions": [{"type": "Ready", "status": str(is_alive)}]}
            plane.send("PATCH", f"{CORE}/pods/{pod['metadata']['name']}/status", {"status": status})
        return [pod["spec"]["containers"][0]["image"].partition(":")[2] for pod in items]

    plane.start_stock("kube-controller-manager", cluster, "--controllers=daemonset-controller")
    placement = "--set=agent.runtimeClassName=,agent.nodeSelector.second=yes"
    upgrade(OWN_SECRETS, placement, "--set=image.tag=a")
    eventually(lambda: run_kubelets("node2") == ["a"] * 5, 60)
    upgrade("--reuse-values", "--set=image.tag=b")
    eventually(lambda: run_kubelets("node2") == ["b"] * 5, 60)
