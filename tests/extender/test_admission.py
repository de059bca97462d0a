"""The admission rule, run in-process on Pods, Nodes and snapshots."""

import random
from datetime import datetime, timezone

import pytest

from gpustat_svc.cluster.extender.admission import check_admission
from gpustat_svc.cluster.extender.budgets import DeviceBudget, tightest
from gpustat_svc.cluster.extender.node_capacity import AgentReport, NodeCapacity, compute_capacity
from gpustat_svc.cluster.extender.rejection import RetryOn
from gpustat_svc.cluster.kube.gpu_objects import parse_gpu_memory, parse_node, parse_pod
from gpustat_svc.v1.snapshot_pb2 import COMPUTE_MODE_PROHIBITED, HEALTH_STATE_HEALTHY, Snapshot
from tests.double.machine import GIB, MIB
from tests.extender import objects
from tests.sharing.kubelet import GPU

NOW = 1_800_000_000
MIG = "nvidia.com/mig-1g.10gb"


def pod(name, gib=8, started=None, **details):
    """Return a parsed pod. `started` is in seconds after the kubelet's list was taken."""
    item = objects.pod(name, f"{gib}Gi" if gib else None, **details)
    item["metadata"]["uid"] = f"uid-{name}"
    if started is not None:
        start = datetime.fromtimestamp(NOW + started, timezone.utc)
        item["status"] = {"startTime": f"{start:%Y-%m-%dT%H:%M:%SZ}"}
    return parse_pod(item, None)


def snapshot(gpu_count=2, replica_count=10, kubelet=True):
    """Return a snapshot with 32 GiB usable on each GPU."""
    reading = Snapshot()
    for index in range(gpu_count):
        gpu = reading.gpus.add(
            index=index, uuid=f"GPU-{index}", health={"state": HEALTH_STATE_HEALTHY}
        )
        gpu.memory.total_bytes, gpu.memory.reserved_bytes = 33 * GIB, GIB
        if replica_count:
            gpu.sharing.replica_count, gpu.sharing.resource_name = replica_count, GPU
        if kubelet:
            gpu.sharing.placement_time.seconds = NOW
    return reading


def add_tenant(reading, index, name, replicas=1, used=0, uid=""):
    workload = {"pod_namespace": "default", "pod_name": name, "pod_uid": uid}
    tenants = reading.gpus[index].sharing.tenants
    tenants.add(workload=workload, replica_count=replicas, used_bytes=used * GIB)


def capacity(reading, pods=(), allocatable=None, labelled=None):
    allocatable = allocatable or sum(gpu.sharing.replica_count for gpu in reading.gpus)
    node = parse_node(objects.node("node", "127.0.0.1", allocatable, labelled))
    return compute_capacity(node, pods, AgentReport(reading, None) if reading else AgentReport())


def largest_fit(reading, *pods):
    """Return the most GiB that a new pod may declare."""
    result = capacity(reading, pods)
    fitting = (gib for gib in range(1, 34) if not check_admission(pod("new", gib), result))
    return max(fitting, default=0)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("8000", 8000 * MIB), (" 8Gi\n", 8 * GIB), ("1.5Gi", 1536 * MIB), ("8G", 8 * 10**9)],
        *[
            (bad, None)
            for bad in ("", "0", "0Gi", "-1", "1.5", "8k", "500m", "8gi", "8e9", "\uff18")
        ],
    ],
)
def test_the_annotation_is_a_number_of_mib_or_a_quantity_with_a_unit(text, size):
    assert parse_gpu_memory(text) == size


def test_counts_are_read_as_the_api_server_writes_them():
    node = objects.node("node", "::1", {GPU: "8k", MIG: "0", "nvidia.com/gpumem": "3"}, "many")
    assert parse_node(node)[1:] == ("::1", {GPU: 8000}, {GPU: 8000}, {})
    for one in ("+1", "1.", "1e+0", "1E00", "10e-1", "1000m", ".001k", "0" * 99 + "1"):
        assert pod("p", count=one).replicas == {GPU: 1}, one
    for many in ("1e00000", "9" * 1_200_000, "9" * 1_200_000 + "x"):
        assert pod("p", count=many).replicas[GPU] > 10**18


def test_replicas_of_init_containers_are_reused_but_those_of_sidecars_are_not():
    def container(count, **more):
        return {"resources": {"limits": {GPU: str(count)}}, **more}

    assert pod("p", initContainers=[container(3)]).replicas == {GPU: 3}
    assert pod("p", count=2, initContainers=[container(1)]).replicas == {GPU: 2}
    sidecar = container(1, restartPolicy="Always")
    assert pod("p", count=2, initContainers=[sidecar]).replicas == {GPU: 3}
    assert pod("p", initContainers=[sidecar, container(3)]).replicas == {GPU: 4}


@pytest.mark.parametrize(
    ("agent", "allocatable", "labelled", "shared"),
    [
        (None, 100, 1, True),
        (None, 2, 2, False),
        (None, 2, None, True),  # Neither the labels nor the agent can rule it out.
        (None, {f"{GPU}.shared": 8}, 2, True),
        (None, {GPU: 1, MIG: 7}, 2, True),  # The label does not count MIG devices.
        (None, {"example.com/fpga": 8}, None, False),
        (snapshot(2, 4), 8, 8, True),  # The label is wrong.
        (snapshot(2, 1), 2, None, False),
        (snapshot(2, 0, kubelet=False), 2, None, False),
        (snapshot(2, 1, kubelet=False), 8, None, True),  # The agent's config is outdated.
    ],
)
def test_which_nodes_are_shared(agent, allocatable, labelled, shared):
    result = capacity(agent, (), allocatable, labelled)
    assert result.shared == bool(check_admission(pod("new", None), result)) == shared


def test_unhealthy_replicas_do_not_make_a_node_unshared():
    node = objects.node("node", "127.0.0.1", 2, 2)
    node["status"]["capacity"] = {GPU: "4"}
    assert compute_capacity(parse_node(node), (), AgentReport()).shared


def test_rejections_are_retried_on_a_timer_if_the_node_may_be_unshared():
    def retry_on(agent, allocatable, labelled):
        result = capacity(agent, (), allocatable, labelled)
        return check_admission(pod("new", None), result).retry_on

    assert retry_on(None, 100, 1) == retry_on(snapshot(1, 100), 100, None) == RetryOn.POD_UPDATED
    assert retry_on(None, 1, None) == retry_on(snapshot(1, 100), 1, 1) == RetryOn.BACKOFF


def test_one_unusable_gpu_rejects_pods_for_the_whole_node():
    prohibited, unknown = snapshot(), snapshot()
    prohibited.gpus[1].compute_mode = COMPUTE_MODE_PROHIBITED
    unknown.gpus[1].ClearField("memory")
    assert "Prohibited (GPU 1)" in str(check_admission(pod("new"), capacity(prohibited)))
    assert "memory is unknown (GPU 1)" in str(check_admission(pod("new"), capacity(unknown)))
    odd = capacity(snapshot(replica_count=0), (), {GPU: 20, MIG: 1})
    assert f"no device behind {MIG}" in str(check_admission(pod("new", resource=MIG), odd))


def test_a_node_is_rejected_if_its_agent_does_not_show_every_gpu():
    assert "it shows 2 of 4" in str(capacity(snapshot(), (), 20, 4).rejection)
    assert "20 of 40 replicas" in str(capacity(snapshot(), (), 40).rejection)


def test_a_placement_counts_only_if_read_after_the_start_and_unambiguous():
    reading = snapshot()
    add_tenant(reading, 0, "a")
    add_tenant(reading, 1, "b")
    a = pod("a", started=-5)
    assert largest_fit(reading, a, pod("b", started=-1)) == 24
    for unplaced in (pod("b"), pod("b", started=0), pod("b", started=9)):
        assert largest_fit(reading, a, unplaced) == 16
    add_tenant(reading, 0, "b")  # This is an earlier pod of the same name.
    assert largest_fit(reading, a, pod("b", started=-5)) == 16
    reading = snapshot()
    add_tenant(reading, 0, "a")
    add_tenant(reading, 1, "b", uid="another")
    assert largest_fit(reading, a, pod("b", started=-5)) == 16


def test_memory_is_charged_for_each_replica():
    reading = snapshot(replica_count=2)
    assert largest_fit(reading, pod("a", count=2)) == largest_fit(reading, pod("a", count=4)) == 16
    too_large = pod("new", 17, count=2)
    assert check_admission(too_large, capacity(reading)).retry_on == RetryOn.POD_UPDATED
    add_tenant(reading, 0, "a")
    add_tenant(reading, 1, "a")
    assert largest_fit(reading, pod("a", count=2, started=-5)) == 24


def test_a_pod_costs_the_greater_of_declared_and_used_memory_and_other_use_is_added():
    reading, a = snapshot(1), pod("a", started=-5)
    add_tenant(reading, 0, "a", used=5, uid=a.uid)
    assert largest_fit(reading, a) == largest_fit(reading, pod("a")) == 24
    assert largest_fit(reading, pod("a", None, started=-5)) == 27
    sharing = reading.gpus[0].sharing
    sharing.tenants[0].used_bytes = 10 * GIB
    sharing.unattributed_bytes = 2 * GIB
    sharing.tenants.add(lease_holder="x", leased_bytes=4 * GIB, used_bytes=GIB)
    assert largest_fit(reading, a) == 16
    sharing.tenants.add(lease_holder="x", whole_device=True)
    assert largest_fit(reading, a) == 0


def test_a_rejection_says_when_to_retry():
    def retry_on(reading, *pods):
        return check_admission(pod("new", 20), capacity(reading, pods)).retry_on

    assert retry_on(snapshot(1), pod("a", 20)) == RetryOn.POD_REMOVED
    assert retry_on(snapshot(2), pod("a", 8), pod("b", 8)) == RetryOn.BACKOFF
    reading = snapshot(2)
    reading.gpus[0].sharing.unattributed_bytes = 20 * GIB
    assert retry_on(reading) == RetryOn.BACKOFF
    add_tenant(reading, 1, "a")
    assert retry_on(reading, pod("a", 20, started=-5)) == RetryOn.POD_REMOVED


def test_mig_devices_have_their_own_budgets_and_pass_if_they_are_not_shared():
    reading = snapshot()
    mig_gpu = reading.gpus[1]
    mig_gpu.mig_enabled, mig_gpu.sharing.replica_count, mig_gpu.sharing.resource_name = True, 0, ""
    device = mig_gpu.mig_devices.add(
        uuid="MIG-1", gpu_instance_id=1, memory={"total_bytes": 10 * GIB}
    )
    device.sharing.replica_count, device.sharing.resource_name = 1, MIG
    result = capacity(reading, (), {GPU: 10, MIG: 1})
    assert not check_admission(pod("new", None, resource=MIG), result)
    device.sharing.replica_count = 2
    result = capacity(reading, [pod("a", resource=MIG)], {GPU: 10, MIG: 2})
    assert "MIG-1 on GPU 1 has 2048Mi" in str(check_admission(pod("new", resource=MIG), result))
    assert not check_admission(pod("new", 32), result)


def test_the_tightest_budgets_give_the_same_result_as_all_budgets():
    rng, verdicts = random.Random(0), set()

    def random_budget():
        loads = sorted(rng.randrange(24) * GIB for _ in range(3))
        resources = rng.choice([(GPU,), (GPU,), (MIG,), (GPU, MIG)])
        return DeviceBudget(
            "", rng.choice([24, 40]) * GIB, None, rng.choice([1, 4]), resources, *loads
        )

    for _ in range(2000):
        budgets = [random_budget() for _ in range(rng.randrange(1, 12))]
        replicas = {GPU: rng.randrange(3), MIG: rng.randrange(2)}
        new = pod("new", rng.randrange(1, 16))._replace(replicas=replicas)
        with_all, with_tightest = (
            check_admission(new, NodeCapacity(True, budgets=some))
            for some in (budgets, tightest(budgets))
        )
        assert (with_tightest and with_tightest.retry_on) == (with_all and with_all.retry_on)
        verdicts.add(with_all and with_all.retry_on)
    assert verdicts == {None, *RetryOn}


@pytest.mark.parametrize("seed", range(3))
def test_no_gpu_is_over_committed_with_random_placements_and_late_snapshots(seed):
    rng, clock = random.Random(seed), 0
    pods, placements, reading, peak = {}, {}, snapshot(3), 0
    for _ in range(3000):
        clock += rng.choice([0, 0, 1])
        name = rng.choice("abcdefghij")  # There are few names, so they are reused.
        if rng.random() < 0.2:
            reading = snapshot(3)
            for gpu in reading.gpus:
                gpu.sharing.placement_time.seconds = NOW + clock
                for held, indices in placements.items():
                    if gpu.index in indices:
                        add_tenant(reading, gpu.index, held, indices.count(gpu.index))
        elif name not in pods:
            new = pod(name, rng.choice([4, 8, 15]), count=rng.choice([1, 1, 2]))
            if not check_admission(new, capacity(reading, pods.values())):
                pods[name] = new
        elif name not in placements:
            placements[name] = [rng.randrange(3) for _ in range(pods[name].replicas[GPU])]
            pods[name] = pods[name]._replace(start_time=NOW + clock)
            loads = [
                sum(pods[n].memory * at.count(i) for n, at in placements.items()) for i in range(3)
            ]
            assert max(loads) <= 32 * GIB
            peak = max(peak, sum(loads))
        elif rng.random() < 0.3:
            del pods[name], placements[name]
    assert peak > 48 * GIB
