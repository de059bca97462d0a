"""A real kube-scheduler, with and without the extender."""

import random

import pytest

from tests.extender import objects
from tests.extender.cluster import PODS, RESERVED_MIB, TOTAL_MIB
from tests.harness import TIMEOUT_SECONDS, eventually

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]

FIVE = [f"pod{number}" for number in range(5)]


def test_the_stock_scheduler_binds_all_five(cluster):
    cluster.add_node(agent=False)
    cluster.add_pods(*FIVE)
    cluster.start_scheduler()
    assert set(cluster.settled(5)[0]) == set(FIVE)


def test_four_are_bound_and_the_fifth_waits_for_a_deletion_even_across_a_restart(cluster):
    cluster.add_node()
    cluster.add_pods(*FIVE)
    cluster.start_extender()
    cluster.start_scheduler()
    bound, (fifth,) = cluster.settled(4)
    reason = "1 node(s) had too much gpu-memory declared by other pods (GPU 0 has 87Mi of 32087Mi"
    assert reason in cluster.plane.kubectl("describe", "pod", fifth)
    cluster.delete_pod(bound.popitem()[0])
    assert fifth in cluster.settled(4)[0]

    cluster.extender.kill()
    cluster.add_pods("late")
    cluster.settled(4, "SchedulerError")
    cluster.start_extender()
    cluster.settled(4)
    cluster.set_status(fifth, phase="Succeeded")
    assert "late" in cluster.settled(5)[0]
    cluster.extender.terminate()
    assert cluster.extender.wait(TIMEOUT_SECONDS) == 0


def test_a_node_without_time_slicing_schedules_as_before(cluster):
    cluster.add_node(2, 1, agent=False)
    cluster.add_node(1, 1, labelled=False)
    cluster.add_pods("bare", memory=None)
    cluster.add_pods("huge", "huge2", "huge3", memory="900Gi")
    cluster.add_pods("no-gpu", count=0, memory="nonsense")
    cluster.start_extender()
    cluster.start_scheduler()
    assert len(cluster.settled(4, saying="2 Insufficient nvidia.com/gpu")[1]) == 1


@pytest.mark.parametrize("picking", ["fullest", "at random"])
def test_neither_of_two_gpus_is_over_committed_whatever_the_kubelet_picks(cluster, picking):
    node, chance = cluster.add_node(2), random.Random(4)
    sizes = {f"pod{number}": chance.choice([6000, 8000, 11_000]) for number in range(9)}
    for name, size in sizes.items():
        cluster.add_pods(name, memory=str(size))
    cluster.start_extender()
    cluster.start_scheduler()
    places, peak = {}, 0

    def loads():
        return [sum(sizes[n] for n, at in places.items() if at is gpu) for gpu in node.machine.gpus]

    def play_the_kubelet():
        """Tells whether every pod is either running or has been refused for good."""
        bound, waiting = cluster.state()
        for name in bound.keys() - places.keys():
            choice = loads().index(max(loads())) if picking == "fullest" else chance.randrange(2)
            places[name] = node.machine.gpus[choice]
            assert max(loads()) <= TOTAL_MIB - RESERVED_MIB
            node.start_pod(name, places[name])
        room = TOTAL_MIB - RESERVED_MIB - max(loads())
        return all(why == "Unschedulable" and sizes[n] > room for n, (why, _) in waiting.items())

    for _ in range(3):
        eventually(play_the_kubelet, 2 * TIMEOUT_SECONDS)
        peak = max(peak, sum(loads()))
        for name in list(places)[:2]:
            del places[name], node.kubelet.pods[f"default/{name}"]
            cluster.delete_pod(name)
    # Where the pods are spread, knowing their places lets in more than one GPU could hold.
    assert (peak > TOTAL_MIB) == (picking == "at random")


def test_room_that_only_the_agent_sees_is_found_without_a_cluster_event(cluster):
    node = cluster.add_node(agent=False)
    cluster.add_pods("patient")
    cluster.start_extender()
    cluster.start_scheduler()
    cluster.settled(0, "SchedulerError", "agent that cannot be reached")
    node.use(30_000)
    node.start_agent()
    cluster.settled(0, "SchedulerError", "in use or leased (GPU 0 has 2087Mi")
    with node.agent.client.lease(2000 << 20), node.agent.client.lease(1 << 20):
        cluster.settled(0, "SchedulerError", "in use or leased (GPU 0 has 86Mi")
    node.use(0)
    cluster.settled(1)


def test_a_pod_is_told_how_to_declare_and_is_bound_once_it_does(cluster):
    cluster.add_node()
    cluster.add_pods("bare", memory=None)
    cluster.add_pods("typo", memory="8 gigs")
    cluster.start_extender()
    cluster.start_scheduler()
    messages = {name: text for name, (_why, text) in cluster.settled(0)[1].items()}
    assert "the pod needs a gpu-memory annotation" in messages["bare"]
    assert "annotation '8 gigs' is not a size" in messages["typo"]
    cluster.plane.call(
        "PATCH", f"{PODS}/bare", {"metadata": {"annotations": {"gpu-memory": "8Gi"}}}
    )
    assert list(cluster.settled(1)[0]) == ["bare"]


def test_every_node_of_a_large_cluster_is_judged(cluster):
    """By default, the scheduler would stop looking at the first hundred."""
    address = cluster.add_node().address
    cluster.plane.call("DELETE", "/api/v1/nodes/node1")
    for number in range(100, 205):
        cluster.plane.call("POST", "/api/v1/nodes", objects.node(f"n{number}", address, 100, 1))
    cluster.add_pods("huge", memory="900Gi")
    cluster.start_extender()
    cluster.start_scheduler()
    cluster.settled(0, saying="105 node(s) had a shared GPU that is too small")


def test_pods_are_evicted_only_where_that_lets_the_new_one_in(cluster):
    cluster.add_node(1, 2)
    cluster.add_pods("a", "b", memory="15000", nodeName="node1")
    cluster.add_pods("bare", memory=None, priorityClassName="high")
    cluster.add_pods("large", memory="20000", priorityClassName="high")
    cluster.start_extender()
    cluster.start_scheduler()
    cluster.settled(2, saying="Insufficient nvidia.com/gpu")
    cluster.add_pods("small", memory="15000", priorityClassName="high")
    (victim,) = eventually(cluster.evicted)
    pods = {pod["metadata"]["name"]: pod for pod in cluster.plane.call("GET", PODS)["items"]}
    assert not any("nominatedNodeName" in pods[name]["status"] for name in ("bare", "large"))
    for name in ("large", victim):
        cluster.delete_pod(name)
    eventually(lambda: "small" in cluster.state()[0])


def test_a_shared_node_in_trouble_does_not_stop_preemption_on_another(cluster):
    cluster.add_node(1, 1, agent=False)
    shared = cluster.add_node(agent=False)
    cluster.add_pods("low", memory=None, nodeName="node1")
    cluster.add_pods("vip", priorityClassName="high")
    cluster.start_extender()
    cluster.start_scheduler()
    assert eventually(cluster.evicted) == ["low"]
    cluster.delete_pod("low")
    assert cluster.settled(1)[0] == {"vip": "node1"}

    # This one cannot use the first node, so it evicts nobody, and must still be tried again.
    cluster.delete_pod("vip")
    cluster.add_pods("low", memory=None, nodeName="node1")
    cluster.plane.kubectl("label", "node", shared.name, "wanted=yes")
    cluster.add_pods("picky", priorityClassName="high", nodeSelector={"wanted": "yes"})
    for reason in ("Unschedulable", "SchedulerError"):
        cluster.settled(1, reason)
    shared.start_agent()
    assert cluster.settled(2)[0]["picky"] == "node2"
