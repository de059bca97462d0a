"""The rule itself, from pods, nodes and snapshots as they arrive."""

import random
from datetime import datetime, timezone

import pytest

from gpustat_svc.extender.admission import check_admission
from gpustat_svc.extender.budgets import DeviceBudget, tightest
from gpustat_svc.extender.node_capacity import AgentReport, NodeCapacity, compute_capacity
from gpustat_svc.extender.rejection import RetryOn
from gpustat_svc.kube.objects import parse_gpu_memory, parse_node, parse_pod
from gpustat_svc.v1.snapshot_pb2 import COMPUTE_MODE_PROHIBITED, HEALTH_STATE_HEALTHY, Snapshot
from tests.double.machine import GIB, MIB
from tests.extender import objects
from tests.sharing.kubelet import GPU

NOW = 1_800_000_000
MIG = "nvidia.com/mig-1g.10gb"


def pod(name, gib=8, started=None, **details):
    item = objects.pod(name, f"{gib}Gi" if gib else None, **details)
    item["metadata"]["uid"] = f"uid-{name}"
    if started is not None:
        start = datetime.fromtimestamp(NOW + started, timezone.utc)
        item["status"] = {"startTime": f"{start:%Y-%m-%dT%H:%M:%SZ}"}
    return parse_pod(item, None)


def snapshot(gpu_count=2, replica_count=10, kubelet=True):
    """With 32 GiB usable on each GPU."""
    made = Snapshot()
    for index in range(gpu_count):
        gpu = made.gpus.add(
            index=index, uuid=f"GPU-{index}", health={"state": HEALTH_STATE_HEALTHY}
        )
        gpu.memory.total_bytes, gpu.memory.reserved_bytes = 33 * GIB, GIB
        if replica_count:
            gpu.sharing.replica_count, gpu.sharing.resource_name = replica_count, GPU
        if kubelet:
            gpu.sharing.placement_time.seconds = NOW
    return made


def hold(made, index, name, replicas=1, used=0, uid=""):
    workload = {"pod_namespace": "default", "pod_name": name, "pod_uid": uid}
    tenants = made.gpus[index].sharing.tenants
    tenants.add(workload=workload, replica_count=replicas, used_bytes=used * GIB)


def capacity(made, pods=(), allocatable=None, labelled=None):
    allocatable = allocatable or sum(gpu.sharing.replica_count for gpu in made.gpus)
    node = parse_node(objects.node("node", "127.0.0.1", allocatable, labelled))
    return compute_capacity(node, pods, AgentReport(made, None) if made else AgentReport())


def budget(made, *pods):
    """The most GiB that a new pod may declare."""
    stands = capacity(made, pods)
    return max(
        (gib for gib in range(1, 34) if not check_admission(pod("new", gib), stands)), default=0
    )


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
def test_declared_sizes(text, size):
    assert parse_gpu_memory(text) == size


def test_counts_are_read_as_the_api_server_writes_them():
    node = objects.node("node", "::1", {GPU: "8k", MIG: "0", "nvidia.com/gpumem": "3"}, "many")
    assert parse_node(node)[1:] == ("::1", {GPU: 8000}, {GPU: 8000}, {})
    for one in ("+1", "1.", "1e+0", "1E00", "10e-1", "1000m", ".001k", "0" * 99 + "1"):
        assert pod("p", count=one).replicas == {GPU: 1}, one
    for many in ("1e00000", "9" * 1_200_000, "9" * 1_200_000 + "x"):
        assert pod("p", count=many).replicas[GPU] > 10**18


def test_init_containers_hand_on_their_replicas_and_sidecars_keep_them():
    def needing(count, **more):
        return {"resources": {"limits": {GPU: str(count)}}, **more}

    assert pod("p", initContainers=[needing(3)]).replicas == {GPU: 3}
    assert pod("p", count=2, initContainers=[needing(1)]).replicas == {GPU: 2}
    sidecar = needing(1, restartPolicy="Always")
    assert pod("p", count=2, initContainers=[sidecar]).replicas == {GPU: 3}
    assert pod("p", initContainers=[sidecar, needing(3)]).replicas == {GPU: 4}


@pytest.mark.parametrize(
    ("agent", "allocatable", "labelled", "shared"),
    [
        (None, 100, 1, True),
        (None, 2, 2, False),
        (None, 2, None, True),  # Neither can tell.
        (None, {f"{GPU}.shared": 8}, 2, True),
        (None, {GPU: 1, MIG: 7}, 2, True),  # The label does not count MIG devices.
        (None, {"example.com/fpga": 8}, None, False),
        (snapshot(2, 4), 8, 8, True),  # The label is wrong.
        (snapshot(2, 1), 2, None, False),
        (snapshot(2, 0, kubelet=False), 2, None, False),
        (snapshot(2, 1, kubelet=False), 8, None, True),  # The agent's config is old.
    ],
)
def test_which_nodes_are_shared(agent, allocatable, labelled, shared):
    stands = capacity(agent, (), allocatable, labelled)
    assert stands.shared == bool(check_admission(pod("new", None), stands)) == shared


def test_unhealthy_replicas_do_not_make_a_node_unshared():
    node = objects.node("node", "127.0.0.1", 2, 2)
    node["status"]["capacity"] = {GPU: "4"}
    assert compute_capacity(parse_node(node), (), AgentReport()).shared


def test_no_refusal_lasts_where_the_node_may_prove_unshared():
    def retry_on(agent, allocatable, labelled):
        return check_admission(
            pod("new", None), capacity(agent, (), allocatable, labelled)
        ).retry_on

    assert retry_on(None, 100, 1) == retry_on(snapshot(1, 100), 100, None) == RetryOn.POD_UPDATED
    assert retry_on(None, 1, None) == retry_on(snapshot(1, 100), 1, 1) == RetryOn.BACKOFF


def test_one_gpu_that_cannot_be_used_closes_the_node():
    prohibited, unknown = snapshot(), snapshot()
    prohibited.gpus[1].compute_mode = COMPUTE_MODE_PROHIBITED
    unknown.gpus[1].ClearField("memory")
    assert "Prohibited (GPU 1)" in str(check_admission(pod("new"), capacity(prohibited)))
    assert "memory is unknown (GPU 1)" in str(check_admission(pod("new"), capacity(unknown)))
    odd = capacity(snapshot(replica_count=0), (), {GPU: 20, MIG: 1})
    assert f"no device behind {MIG}" in str(check_admission(pod("new", resource=MIG), odd))


def test_an_agent_that_lacks_some_gpus_is_not_believed():
    assert "it shows 2 of 4" in str(capacity(snapshot(), (), 20, 4).rejection)
    assert "20 of 40 replicas" in str(capacity(snapshot(), (), 40).rejection)


def test_a_placement_counts_only_if_read_after_the_start_and_unambiguous():
    made = snapshot()
    hold(made, 0, "a")
    hold(made, 1, "b")
    a = pod("a", started=-5)
    assert budget(made, a, pod("b", started=-1)) == 24
    for doubtful in (pod("b"), pod("b", started=0), pod("b", started=9)):
        assert budget(made, a, doubtful) == 16
    hold(made, 0, "b")  # Its predecessor of the same name.
    assert budget(made, a, pod("b", started=-5)) == 16
    made = snapshot()
    hold(made, 0, "a")
    hold(made, 1, "b", uid="another")
    assert budget(made, a, pod("b", started=-5)) == 16


def test_memory_is_charged_for_each_replica():
    made = snapshot(replica_count=2)
    assert budget(made, pod("a", count=2)) == budget(made, pod("a", count=4)) == 16
    assert check_admission(pod("new", 17, count=2), capacity(made)).retry_on == RetryOn.POD_UPDATED
    hold(made, 0, "a")
    hold(made, 1, "a")
    assert budget(made, pod("a", count=2, started=-5)) == 24


def test_a_pod_costs_the_greater_of_what_it_declares_and_uses_and_all_else_counts_too():
    made, a = snapshot(1), pod("a", started=-5)
    hold(made, 0, "a", used=5, uid=a.uid)
    assert budget(made, a) == budget(made, pod("a")) == 24
    assert budget(made, pod("a", None, started=-5)) == 27
    sharing = made.gpus[0].sharing
    sharing.tenants[0].used_bytes = 10 * GIB
    sharing.unattributed_bytes = 2 * GIB
    sharing.tenants.add(lease_holder="x", leased_bytes=4 * GIB, used_bytes=GIB)
    assert budget(made, a) == 16
    sharing.tenants.add(lease_holder="x", whole_device=True)
    assert budget(made, a) == 0


def test_a_refusal_tells_what_could_end_it():
    def retry_on(made, *pods):
        return check_admission(pod("new", 20), capacity(made, pods)).retry_on

    assert retry_on(snapshot(1), pod("a", 20)) == RetryOn.POD_REMOVED
    assert retry_on(snapshot(2), pod("a", 8), pod("b", 8)) == RetryOn.BACKOFF
    made = snapshot(2)
    made.gpus[0].sharing.unattributed_bytes = 20 * GIB
    assert retry_on(made) == RetryOn.BACKOFF
    hold(made, 1, "a")
    assert retry_on(made, pod("a", 20, started=-5)) == RetryOn.POD_REMOVED


def test_mig_devices_are_rooms_of_their_own_and_pass_if_they_are_not_shared():
    made = snapshot()
    divided = made.gpus[1]
    divided.mig_enabled, divided.sharing.replica_count, divided.sharing.resource_name = True, 0, ""
    device = divided.mig_devices.add(
        uuid="MIG-1", gpu_instance_id=1, memory={"total_bytes": 10 * GIB}
    )
    device.sharing.replica_count, device.sharing.resource_name = 1, MIG
    assert not check_admission(
        pod("new", None, resource=MIG), capacity(made, (), {GPU: 10, MIG: 1})
    )
    device.sharing.replica_count = 2
    stands = capacity(made, [pod("a", resource=MIG)], {GPU: 10, MIG: 2})
    assert "MIG-1 on GPU 1 has 2048Mi" in str(check_admission(pod("new", resource=MIG), stands))
    assert not check_admission(pod("new", 32), stands)


def test_the_tightest_rooms_decide_as_all_of_them_would():
    chance, verdicts = random.Random(0), set()

    def any_room():
        loads = sorted(chance.randrange(24) * GIB for _ in range(3))
        resources = chance.choice([(GPU,), (GPU,), (MIG,), (GPU, MIG)])
        return DeviceBudget(
            "", chance.choice([24, 40]) * GIB, None, chance.choice([1, 4]), resources, *loads
        )

    for _ in range(2000):
        budgets = [any_room() for _ in range(chance.randrange(1, 12))]
        replicas = {GPU: chance.randrange(3), MIG: chance.randrange(2)}
        new = pod("new", chance.randrange(1, 16))._replace(replicas=replicas)
        every, few = (
            check_admission(new, NodeCapacity(True, budgets=some))
            for some in (budgets, tightest(budgets))
        )
        assert (few and few.retry_on) == (every and every.retry_on)
        verdicts.add(every and every.retry_on)
    assert verdicts == {None, *RetryOn}


@pytest.mark.parametrize("seed", range(3))
def test_no_history_over_commits_whatever_the_kubelet_picks_and_however_late_the_agent_is(seed):
    chance, clock = random.Random(seed), 0
    pods, places, made, most = {}, {}, snapshot(3), 0
    for _ in range(3000):
        clock += chance.choice([0, 0, 1])
        name = chance.choice("abcdefghij")  # So that names are reused.
        if chance.random() < 0.2:
            made = snapshot(3)
            for gpu in made.gpus:
                gpu.sharing.placement_time.seconds = NOW + clock
                for held, indices in places.items():
                    if gpu.index in indices:
                        hold(made, gpu.index, held, indices.count(gpu.index))
        elif name not in pods:
            new = pod(name, chance.choice([4, 8, 15]), count=chance.choice([1, 1, 2]))
            if not check_admission(new, capacity(made, pods.values())):
                pods[name] = new
        elif name not in places:
            places[name] = [chance.randrange(3) for _ in range(pods[name].replicas[GPU])]
            pods[name] = pods[name]._replace(start_time=NOW + clock)
            loads = [
                sum(pods[n].memory * at.count(i) for n, at in places.items()) for i in range(3)
            ]
            assert max(loads) <= 32 * GIB
            most = max(most, sum(loads))
        elif chance.random() < 0.3:
            del pods[name], places[name]
    assert most > 48 * GIB
