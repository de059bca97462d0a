"""Claims, on the stock scheduler, with real agents and a controller that has the chart's roles."""

import re
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest
import yaml

from tests.controller import dra, nodes
from tests.controller.patches import react_quickly
from tests.extender.cluster import PODS, FakeNode
from tests.extender.control_plane import CHART, NAMESPACE, RULES
from tests.harness import environment, eventually, run

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]


@pytest.fixture(scope="module", autouse=True)
def stock_cluster(control_plane):
    with ExitStack() as cleanup:
        control_plane.call("POST", "/apis/resource.k8s.io/v1/deviceclasses", dra.DEVICE_CLASS)
        control_plane.kubectl("apply", "-f", CHART.parents[1] / "claims.yaml")
        control_plane.stock_components(cleanup)
        yield


@pytest.fixture
def add_node(cluster):
    """A function that adds a node whose GPUs only NVIDIA's DRA driver advertises."""

    def add(gpu_count):
        node = cluster.add_node(gpu_count, replica_count=0, labelled=False)
        dra.publish_gpus(cluster.plane, node)
        return node

    yield add
    cluster.plane.call("DELETE", f"{PODS}?gracePeriodSeconds=0")
    eventually(lambda: not cluster.plane.call("GET", dra.CLAIMS)["items"], 60)


def add_pods(cluster, prefix, count, template="gpu-8000mi"):
    claims = [{"name": "gpu", "resourceClaimTemplateName": template}]
    container = {"name": "main", "image": "none", "resources": {"claims": [{"name": "gpu"}]}}
    for number in range(count):
        spec = {"resourceClaims": claims, "containers": [container]}
        cluster.plane.call("POST", PODS, {"metadata": {"name": f"{prefix}{number}"}, "spec": spec})


def wait_for_shares(cluster, bound_count):
    """Return how many shares each device has, once this many pods are bound and no other can be."""
    cluster.wait_for(bound_count, message="cannot allocate all claims")
    claims = cluster.plane.call("GET", dra.CLAIMS)["items"]
    allocations = (c["status"]["allocation"] for c in claims if "allocation" in c["status"])
    return Counter(result["device"] for a in allocations for result in a["devices"]["results"])


@pytest.mark.parametrize(("gpu_count", "pod_count"), [(1, 5), (8, 40)])
def test_each_gpu_takes_four_claims(cluster, add_node, gpu_count, pod_count):
    add_node(gpu_count)
    cluster.start_controller("--taint-devices")
    add_pods(cluster, "pod", pod_count)
    assert wait_for_shares(cluster, 4 * gpu_count) == {f"gpu-{n}": 4 for n in range(gpu_count)}


def test_a_claim_for_two_gpus_gets_distinct_ones(cluster, add_node):
    add_node(2)
    add_pods(cluster, "pod", 1, "two-gpus-8000mi")
    assert wait_for_shares(cluster, 1) == {"gpu-0": 1, "gpu-1": 1}


def test_the_manuals_pod_and_kubectl_commands_work(cluster, add_node):
    plane, node = cluster.plane, add_node(1)
    manual = (CHART.parents[2] / "docs/kubernetes.md").read_text()
    (pod,) = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    look, remove = re.findall(r"```sh\n(kubectl get .*?)```", manual, re.DOTALL)
    variables = environment(KUBECONFIG=str(plane.kubeconfig("admin")), HOME=str(plane.directory))

    def shell(script):
        return subprocess.check_output(["sh", "-ec", script], env=variables, text=True)

    shared, _healthy = cluster.add_node(), cluster.add_node(replica_count=1)
    controller = cluster.start_controller("--taint-devices", "--taint-nodes", "--advertise-memory")
    plane.call("POST", PODS, yaml.safe_load(pod))
    assert wait_for_shares(cluster, 1) == {"gpu-0": 1}
    node.raise_xid()
    eventually(lambda: dra.events(plane))
    assert shell(look).count("XID_79") == 2  # It is in the condition and in the Event.
    shared.raise_xid()
    eventually(lambda: nodes.taints(plane, shared) and all(nodes.advertised(plane, shared)))
    controller.kill()
    controller.wait()
    shell(remove)
    left = plane.kubectl("get", "nodes", "-o", "yaml")
    assert node.name in left
    assert not re.search("gpustat-svc/|GpuUnhealthy", left)


def test_the_stock_scheduler_avoids_a_tainted_node_and_evicts_nothing(cluster):
    plane, node = cluster.plane, cluster.add_node(4, replica_count=1)
    cluster.start_controller("--taint-nodes", patch=react_quickly)
    cluster.add_pods("early", memory=None, schedulerName="default-scheduler")
    cluster.wait_for(1)
    node.raise_xid()
    eventually(lambda: nodes.taints(plane, node))
    cluster.add_pods("late", memory=None, count=3, schedulerName="default-scheduler")
    cluster.wait_for(1, message="untolerated taint")
    command("clear-faults")(node)
    cluster.wait_for(2)
    assert cluster.evicted() == []


def reset(node):
    node.machine.gpus[0].millijoules = 1000
    node.machine.save()


def command(*arguments):
    def act(node):
        node.agent.sync_state()
        result = run(*arguments, "0", **node.machine.environment)
        assert result.returncode == 0, result.stderr

    return act


@pytest.mark.parametrize(
    ("sicken", "heal", "reason"),
    [
        (FakeNode.raise_xid, reset, "GpuFault"),
        (FakeNode.raise_xid, command("clear-faults"), "GpuFault"),
        (command("cordon"), command("uncordon"), "GpuCordoned"),
    ],
    ids=["reset", "clear-faults", "cordon"],
)
def test_pods_avoid_a_sick_gpu_until_it_recovers(cluster, add_node, sicken, heal, reason):
    plane, node = cluster.plane, add_node(2)
    controller = cluster.start_controller("--taint-devices", patch=react_quickly)
    # The scheduler tries a node's slices in no fixed order, so this pod has to name its GPU.
    add_pods(cluster, "early", 1, dra.template_for(plane, node.machine.gpus[0], cluster))
    assert wait_for_shares(cluster, 1) == {"gpu-0": 1}
    sicken(node)
    eventually(lambda: dra.events(plane))
    assert (dra.tainted(plane), dra.condition(plane, node)["reason"]) == (["gpu-0"], reason)
    add_pods(cluster, "late", 6)
    assert wait_for_shares(cluster, 5) == {"gpu-0": 1, "gpu-1": 4}

    # A new controller adopts the rule and repeats no Event. It then learns of the recovery.
    (rule,) = plane.call("GET", RULES)["items"]
    controller.kill()
    controller = cluster.start_controller("--taint-devices", patch=react_quickly)
    assert plane.history(RULES, rule) == []
    heal(node)
    assert wait_for_shares(cluster, 7) == {"gpu-0": 3, "gpu-1": 4}
    eventually(lambda: len(dra.events(plane)) > 1)
    assert [reason for reason, _message in dra.events(plane)] == ["GpuUnhealthy", "GpuRecovered"]
    assert (dra.tainted(plane), dra.condition(plane, node)["status"]) == ([], "False")
    assert cluster.evicted() == []


def test_an_uninstall_leaves_no_taint(cluster, add_node):
    plane, node = cluster.plane, add_node(1)
    owner = f"--taint-owner={NAMESPACE}-gpustat-controller-taints"
    assert owner in plane.helm("get", "manifest", "gpustat")
    cluster.start_controller("--taint-devices", owner)
    node.raise_xid()
    eventually(lambda: dra.tainted(plane))
    try:
        plane.helm("uninstall", "gpustat")
        eventually(lambda: not dra.tainted(plane), 60)
        assert not plane.call("GET", "/apis/coordination.k8s.io/v1/namespaces/gpu/leases")["items"]
    finally:
        plane.install()
