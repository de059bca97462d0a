"""A real kube-scheduler, with and without the extender."""

import random
from itertools import pairwise

import pytest

from tests.extender import objects, patches
from tests.extender.cluster import PODS, RESERVED_MIB, TOTAL_MIB
from tests.harness import TIMEOUT_SECONDS, eventually
from tests.sharing.patches import poll_sources_quickly

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]

FIVE = [f"pod{number}" for number in range(5)]


def test_the_stock_scheduler_binds_all_five(cluster):
    cluster.add_node(agent=False)
    cluster.add_pods(*FIVE)
    cluster.start_scheduler()
    assert set(cluster.wait_for(5)[0]) == set(FIVE)


def test_four_are_bound_and_the_fifth_waits_for_a_deletion_even_across_a_restart(cluster):
    cluster.add_node()
    cluster.add_pods(*FIVE)
    cluster.start_extender()
    cluster.start_scheduler(slow_bindings=True)
    bound, (fifth,) = cluster.wait_for(4)
    reason = "1 node(s) had too much gpu-memory declared by other pods (GPU 0 has 87Mi of 32087Mi"
    assert reason in cluster.plane.kubectl("describe", "pod", fifth)
    cluster.delete_pod(bound.popitem()[0])
    assert fifth in cluster.wait_for(4)[0]

    cluster.extender.kill()
    cluster.add_pods("late")
    cluster.wait_for(4, "SchedulerError")
    cluster.start_extender()
    cluster.wait_for(4)
    cluster.set_status(fifth, phase="Succeeded")
    assert "late" in cluster.wait_for(5)[0]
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
    assert len(cluster.wait_for(4, message="2 Insufficient nvidia.com/gpu")[1]) == 1


@pytest.mark.parametrize("policy", ["fullest", "at random"])
def test_neither_of_two_gpus_is_over_committed_whatever_the_kubelet_picks(cluster, policy):
    node, rng = cluster.add_node(2, agent=False), random.Random(4)
    node.start_agent(patch=poll_sources_quickly)
    sizes = {f"pod{number}": rng.choice([6000, 8000, 11_000]) for number in range(9)}
    for name, size in sizes.items():
        cluster.add_pods(name, memory=str(size))
    cluster.start_extender(patch=patches.poll_agents_quickly)
    cluster.start_scheduler(slow_bindings=True)
    placements, peak = {}, 0

    def loads():
        gpus = node.machine.gpus
        return [sum(sizes[n] for n, at in placements.items() if at is gpu) for gpu in gpus]

    def start_bound_pods():
        """Act as the kubelet, and return whether every pod is running or cannot fit."""
        bound, waiting = cluster.state()
        for name in bound.keys() - placements.keys():
            choice = loads().index(max(loads())) if policy == "fullest" else rng.randrange(2)
            placements[name] = node.machine.gpus[choice]
            assert max(loads()) <= TOTAL_MIB - RESERVED_MIB
            node.start_pod(name, placements[name])
        free = TOTAL_MIB - RESERVED_MIB - max(loads())
        return all(why == "Unschedulable" and sizes[n] > free for n, (why, _) in waiting.items())

    for _ in range(3):
        eventually(start_bound_pods, 2 * TIMEOUT_SECONDS)
        peak = max(peak, sum(loads()))
        for name in list(placements)[:2]:
            del placements[name], node.kubelet.pods[f"default/{name}"]
            cluster.delete_pod(name)
    # When pods are spread, known placements let the node admit more than one GPU holds.
    assert (peak > TOTAL_MIB) == (policy == "at random")


def test_a_pod_is_retried_when_memory_is_freed_without_a_cluster_event(cluster):
    node = cluster.add_node(agent=False)
    cluster.add_pods("pending")
    cluster.start_extender(patch=patches.poll_agents_quickly)
    cluster.start_scheduler()
    cluster.wait_for(0, "SchedulerError", "agent that cannot be reached")
    node.set_used_mib(30_000)
    node.start_agent()
    cluster.wait_for(0, "SchedulerError", "in use or leased (GPU 0 has 2087Mi")
    with node.agent.client.lease(2000 << 20), node.agent.client.lease(1 << 20):
        cluster.wait_for(0, "SchedulerError", "in use or leased (GPU 0 has 86Mi")
    node.set_used_mib(0)
    cluster.wait_for(1)


def test_a_pod_without_a_valid_annotation_is_rejected_until_it_gets_one(cluster):
    cluster.add_node()
    cluster.add_pods("bare", memory=None)
    cluster.add_pods("typo", memory="8 gigs")
    cluster.start_extender()
    cluster.start_scheduler()
    messages = {name: text for name, (_why, text) in cluster.wait_for(0)[1].items()}
    assert "the pod needs a gpu-memory annotation" in messages["bare"]
    assert "annotation '8 gigs' is not a size" in messages["typo"]
    cluster.plane.call(
        "PATCH", f"{PODS}/bare", {"metadata": {"annotations": {"gpu-memory": "8Gi"}}}
    )
    assert list(cluster.wait_for(1)[0]) == ["bare"]


def test_every_node_of_a_large_cluster_is_filtered(cluster):
    """By default, the scheduler would pass only the first 100 feasible nodes to the extender."""
    address = cluster.add_node().address
    cluster.plane.call("DELETE", "/api/v1/nodes/node1")
    for number in range(100, 205):
        cluster.plane.call("POST", "/api/v1/nodes", objects.node(f"n{number}", address, 100, 1))
    cluster.add_pods("huge", memory="900Gi")
    cluster.start_extender()
    cluster.start_scheduler()
    cluster.wait_for(0, message="105 node(s) had a shared GPU that is too small")


def test_pods_are_evicted_only_where_that_lets_the_new_one_in(cluster):
    cluster.add_node(1, 2)
    cluster.add_pods("a", "b", memory="15000", nodeName="node1")
    cluster.add_pods("bare", memory=None, priorityClassName="high")
    cluster.add_pods("large", memory="20000", priorityClassName="high")
    cluster.start_extender()
    cluster.start_scheduler()
    cluster.wait_for(2, message="Insufficient nvidia.com/gpu")
    cluster.add_pods("small", memory="15000", priorityClassName="high")
    (victim,) = eventually(cluster.evicted)
    pods = {pod["metadata"]["name"]: pod for pod in cluster.plane.call("GET", PODS)["items"]}
    assert not any("nominatedNodeName" in pods[name]["status"] for name in ("bare", "large"))
    for name in ("large", victim):
        cluster.delete_pod(name)
    eventually(lambda: "small" in cluster.state()[0])


def test_an_unreachable_agent_does_not_stop_preemption_on_another_node(cluster):
    cluster.add_node(1, 1, agent=False)
    shared = cluster.add_node(agent=False)
    cluster.add_pods("low", memory=None, nodeName="node1")
    cluster.add_pods("vip", priorityClassName="high")
    cluster.start_extender(patch=patches.poll_agents_quickly)
    cluster.start_scheduler()
    assert eventually(cluster.evicted) == ["low"]
    cluster.delete_pod("low")
    assert cluster.wait_for(1)[0] == {"vip": "node1"}

    # The next pod cannot use the first node, so it evicts nothing, but must still be retried.
    cluster.delete_pod("vip")
    cluster.add_pods("low", memory=None, nodeName="node1")
    label = {"metadata": {"labels": {"wanted": "yes"}}}
    cluster.plane.call("PATCH", f"/api/v1/nodes/{shared.name}", label)
    (picky,) = cluster.add_pods("picky", priorityClassName="high", nodeSelector={"wanted": "yes"})

    def was_retried_after_a_plain_rejection():
        # The pod is Unschedulable for only milliseconds at a time, which polling would miss.
        versions = cluster.plane.history(PODS, picky)
        reasons = (c.get("reason") for pod in versions for c in pod["status"].get("conditions", ()))
        return ("Unschedulable", "SchedulerError") in pairwise(reasons)

    eventually(was_retried_after_a_plain_rejection)
    assert cluster.state()[0] == {"low": "node1"}
    shared.start_agent()
    assert cluster.wait_for(2)[0]["picky"] == "node2"
