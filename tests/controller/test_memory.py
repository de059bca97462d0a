"""How much GPU memory a node advertises: the rule, and then the controller on an API server."""

import pytest

from gpustat_svc.cluster.controller.memory import Advertisement, PodMemory, wanted_advertisement
from gpustat_svc.cluster.kube import agents
from gpustat_svc.cluster.kube.agents import AgentStatus
from gpustat_svc.cluster.kube.gpu_objects import parse_node
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.controller import dra, nodes
from tests.controller.nodes import RESOURCE, advertised
from tests.controller.patches import react_quickly
from tests.double.machine import MIB, Mig, memory, uuid_of
from tests.extender import objects
from tests.extender.cluster import PODS, RESERVED_MIB, TOTAL_MIB
from tests.extender.control_plane import NAMESPACE
from tests.harness import eventually
from tests.sharing.kubelet import GPU

SIZE = TOTAL_MIB - RESERVED_MIB
AWAY = AgentStatus(None, agents.UNREACHABLE)
NOTHING = Advertisement()
OVERCOMMITTED = {"key": "gpustat-svc/overcommitted", "effect": "NoSchedule"}


def pod(requested=0, replicas=0, **annotations):
    """Return a pod. An underscore in an annotation's name stands for a hyphen."""
    manifest = objects.pod("pod", None, replicas)
    manifest["metadata"]["annotations"] = {k.replace("_", "-"): v for k, v in annotations.items()}
    if requested:
        manifest["spec"]["containers"][0]["resources"]["limits"][RESOURCE] = str(requested)
    return manifest


def agent(*sizes, **fields):
    """Return the status of an agent whose GPUs have these sizes. None is one that is unreadable."""
    figures = (
        {"total_bytes": (n + 500) * MIB, "reserved_bytes": 500 * MIB} if n else {} for n in sizes
    )
    return AgentStatus(pb.Snapshot(gpus=[{"memory": each} for each in figures], **fields), "")


def both(size, amount):
    return Advertisement(size, amount, amount)


def wanted(status, pods=(), current=NOTHING, advertised=100, labelled=1):
    node = parse_node(objects.node("node", "", advertised, labelled))
    return wanted_advertisement(node, status, list(map(PodMemory.of, pods)), current)


@pytest.mark.parametrize(
    ("pods", "amount"),
    [
        ([], 32_000),
        ([pod(8000, gpu_memory="8000")] * 4, 32_000),
        ([pod(gpu_memory="8000"), pod(gpu_memory="4Gi", replicas=1)], 32_000 - 8000 - 4096),
        ([pod(gpu_memory="8000", replicas=2)], 16_000),
        ([pod(gpu_memory="8000", gpu_fraction_num_devices="3")], 8000),
        ([pod(1000, gpu_memory="8000")], 25_000),
        ([pod(gpu_fraction="0.25")], 24_000),
        ([pod(1000, gpu_fraction="0.25")], 32_000),
        ([pod(gpu_memory="40000")], 0),
        ([pod(gpu_memory="30000"), pod(8000)], 8000),
        ([pod(20_000)] * 2, 32_000),
        ([pod(**{"nvidia.com/container.main.gpu_memory.request": "20Gi"})], 32_000 - 20_480),
        ([pod(replicas=1), pod(gpu_memory="lots"), pod(gpu_fraction="nan")], 32_000),
    ],
)
def test_it_is_the_size_less_what_no_scheduler_counts_and_at_least_the_requests(pods, amount):
    assert wanted(agent(32_000), pods) == both(32_000, amount)


@pytest.mark.parametrize(
    ("status", "known_size", "size"),
    [
        (agent(80_000, 16_000), None, 16_000),
        (agent(80_000, 80_000), 16_000, 80_000),
        (agent(80_000, None), None, 0),
        (agent(80_000, None), 16_000, 16_000),
        (agent(8000, None), 16_000, 8000),
        (agent(80_000), 16_000, 16_000),
        (agent(80_000, 80_000, filtering_active=True), 16_000, 16_000),
        (AWAY, 16_000, 16_000),
        (AWAY, None, 0),
    ],
)
def test_the_size_is_the_smallest_gpus_and_grows_only_when_all_are_seen(status, known_size, size):
    assert wanted(status, current=both(known_size, known_size), labelled=2) == both(size, size)


@pytest.mark.parametrize(
    ("status", "advertised", "labelled", "is_shared"),
    [
        (agent(32_000), 1, 1, False),
        (agent(32_000), 1, None, False),
        (agent(32_000), 4, None, True),
        (AWAY, 4, 1, True),
        (agent(*[32_000] * 7, None), 8, 7, None),
        (agent(32_000, None), 2, 1, None),
        (AWAY, 8, 7, None),
        (agent(*[5000] * 7), 7, 1, False),
        (AWAY, 1, 1, False),
        (AWAY, 4, None, None),
        (agent(32_000), 0, 1, None),
        (agent(32_000, conditions=[{"code": "GPU_MISSING"}]), 2, None, None),
    ],
)
def test_a_node_gains_or_loses_it_only_on_evidence(status, advertised, labelled, is_shared):
    for current in (NOTHING, both(32_000, 32_000)):
        has_it = wanted(status, (), current, advertised, labelled) != NOTHING
        assert has_it == (current != NOTHING if is_shared is None else is_shared)


def test_only_pods_that_run_raise_it_above_the_size():
    current, running = both(32_000, 32_000), pod(8000) | {"status": {"phase": "Running"}}
    assert wanted(agent(32_000), [running] * 4 + [pod(8000)], current) == current
    assert wanted(agent(32_000), [running] * 5, current) == both(32_000, 40_000)


def test_a_mig_device_that_is_not_shared_does_not_limit_a_gpu_that_is():
    status = agent(32_000, 40_000)
    whole, parent = status.snapshot.gpus
    whole.sharing.replica_count = 10
    mig = parent.mig_devices.add(memory={"total_bytes": 5000 * MIB}, sharing={"replica_count": 1})
    assert wanted(status).size == 32_000
    mig.sharing.replica_count = 2
    assert wanted(status).size == 5000


def test_a_node_that_is_no_longer_shared_keeps_what_its_pods_request():
    assert wanted(agent(32_000), [pod(8000)], both(32_000, 32_000), 1) == both(None, 8000)
    assert wanted(agent(32_000), [pod(8000)], NOTHING, 1) == NOTHING


@pytest.mark.xdist_group("control plane")
@pytest.mark.timeout(180)
def test_it_follows_the_pods_and_outlasts_the_agent_the_plugin_and_the_controller(cluster):
    plane, node, unshared = cluster.plane, cluster.add_node(2), cluster.add_node(2, 1)
    mig = cluster.add_node(agent=False)
    mig.machine.gpus[0].enable_mig({0: Mig(uuid_of(0, "MIG"), memory=memory(5001 * MIB, 0, 0))})
    mig.machine.save()
    mig.start_agent()

    def wait_for(amount, size=str(SIZE)):
        eventually(lambda: advertised(plane, node) == (size, str(amount), str(amount)))

    def bind(name, manifest):
        manifest["metadata"]["name"], manifest["spec"]["nodeName"] = name, node.name
        plane.call("POST", PODS, manifest)

    controller = cluster.start_controller("--advertise-memory", patch=react_quickly)
    wait_for(SIZE)
    eventually(lambda: advertised(plane, mig) == ("5001",) * 3)
    bind("old", pod(gpu_memory="8000"))
    bind("new", pod(8001, gpu_memory="8001"))
    wait_for(SIZE - 8000)

    # The scheduler would refill each gap in an amount that is too high, so the node is closed.
    bind("large", pod(gpu_memory="20000"))
    wait_for(8001)
    eventually(lambda: nodes.taints(plane, node) == [OVERCOMMITTED])
    cluster.delete_pod("large")
    wait_for(SIZE - 8000)
    eventually(lambda: not nodes.taints(plane, node))

    # A kubelet that registers anew may set every extended resource to zero.
    node.agent.stop()
    controller.kill()
    for name in (GPU, RESOURCE):
        nodes.set_resource(plane, node, name, 0)
    cluster.start_controller("--advertise-memory", patch=react_quickly)
    wait_for(SIZE - 8000)
    cluster.set_status("old", phase="Succeeded")
    wait_for(SIZE)

    nodes.set_resource(plane, node, GPU, 2)
    wait_for(8001, size=None)
    cluster.delete_pod("new")
    eventually(lambda: not any(advertised(plane, node)))
    assert dra.condition(plane, unshared)["status"] == "False"
    assert not any(advertised(plane, unshared))


@pytest.mark.xdist_group("control plane")
@pytest.mark.timeout(180)
def test_health_is_reported_while_the_pods_may_not_be_listed(cluster):
    plane, node = cluster.plane, cluster.add_node()
    plane.install("--set=controller.advertiseMemory=false")
    try:
        as_controller = f"--as=system:serviceaccount:{NAMESPACE}:gpustat-controller"
        eventually(lambda: "pods" not in plane.kubectl("auth", "can-i", "--list", as_controller))
        options = ("--advertise-memory", "--taint-nodes")
        controller = cluster.start_controller(*options, patch=react_quickly)
        node.raise_xid()
        eventually(lambda: nodes.taints(plane, node) == [nodes.TAINT])
        assert "Going on without the pods for now, because" in controller.log.read_text()
        assert not any(advertised(plane, node))
    finally:
        plane.install()
    eventually(lambda: advertised(plane, node) == (str(SIZE),) * 3)
