"""The taint of sick nodes and its limit, on a real API server."""

import pytest

from gpustat_svc.cluster.controller.settings import parse_taint_limit
from tests.controller import dra, nodes
from tests.controller.nodes import HTTP, TAINT, gauges, taints
from tests.controller.patches import (
    CONFLICT_COUNT,
    add_a_taint_after_each_early_read,
    react_quickly,
)
from tests.double.machine import Error
from tests.extender import objects
from tests.harness import eventually, refused, run
from tests.node_faults import kernel_log, raise_sxid

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]


def clear_faults(node):
    node.agent.sync_state()
    assert run("clear-faults", "0", **node.machine.environment).returncode == 0


def reasons(plane):
    return [reason for reason, _message in dra.events(plane)]


def test_the_taint_lasts_from_a_fault_to_its_end_whoever_restarts(cluster):
    plane, node = cluster.plane, cluster.add_node(2)
    theirs = [{"key": "team", "effect": "NoSchedule"}, TAINT | {"effect": "PreferNoSchedule"}]
    plane.call("PATCH", f"/api/v1/nodes/{node.name}", {"spec": {"taints": theirs}})
    controller = cluster.start_controller("--taint-nodes", patch=react_quickly)
    node.raise_xid()
    eventually(lambda: taints(plane, node) == [*theirs, TAINT])

    node.agent.stop()
    controller.kill()
    tainted = nodes.get(plane, node)
    cluster.start_controller("--taint-nodes", patch=react_quickly)
    eventually(lambda: dra.condition(plane, node).get("status") == "Unknown")
    node.start_agent()
    eventually(lambda: dra.condition(plane, node)["status"] == "True")
    assert all(TAINT in each["spec"]["taints"] for each in plane.history("/api/v1/nodes", tainted))

    plane.kubectl("taint", "node", node.name, "gpustat-svc/unhealthy:NoSchedule-")
    eventually(lambda: TAINT in taints(plane, node))
    clear_faults(node)
    eventually(lambda: taints(plane, node) == theirs)


def test_taints_that_others_add_between_its_read_and_its_write_are_kept(cluster):
    plane, node = cluster.plane, cluster.add_node()
    cluster.start_controller("--taint-nodes", patch=add_a_taint_after_each_early_read)
    node.raise_xid()
    eventually(lambda: TAINT in taints(plane, node))
    others = [f"other{number}" for number in range(CONFLICT_COUNT)]
    assert [taint["key"] for taint in taints(plane, node)] == [*others, TAINT["key"]]


def test_a_missing_gpu_taints_its_node_and_a_stalled_or_dead_driver_does_not(cluster):
    plane, stalled, dead = cluster.plane, cluster.add_node(2), cluster.add_node()
    (missing := cluster.add_node(agent=False)).start_agent("--expect-gpus", 2)
    cluster.start_controller("--taint-nodes", "--max-tainted-nodes=3", patch=react_quickly)
    eventually(lambda: dra.condition(plane, stalled).get("status") == "False")
    dead.machine.break_calls(Error.DRIVER_NOT_LOADED)
    with stalled.machine.broken("hang"):
        for node in (stalled, dead):
            eventually(lambda n=node: dra.condition(plane, n).get("reason") == "DriverUnavailable")
        assert [taints(plane, node) for node in (stalled, dead, missing)] == [[], [], [TAINT]]


def test_the_limit_holds_taints_back_and_says_so_until_there_is_room(cluster):
    plane, (first, second) = cluster.plane, (cluster.add_node() for _ in range(2))
    controller = cluster.start_controller("--taint-nodes", HTTP, patch=react_quickly)
    first.raise_xid()
    eventually(lambda: taints(plane, first))
    second.raise_xid()
    eventually(lambda: sorted(reasons(plane)) == ["GpuUnhealthy"] * 2 + ["TaintWithheld"])
    words = f"{second.name} has a sick GPU and still gets new pods. It is not tainted, because "
    assert f"ERROR   {words}--max-tainted-nodes=10% allows only 1." in controller.log.read_text()
    expected = {f"node_tainted {first.name}", f"taint_withheld {second.name}", "max_tainted_nodes"}
    assert gauges(controller).items() >= dict.fromkeys(expected, 1).items()

    # A new controller counts the taint that is there already.
    controller.kill()
    controller = cluster.start_controller("--taint-nodes", HTTP, patch=react_quickly)
    eventually(lambda: f"taint_withheld {second.name}" in gauges(controller))
    assert [taints(plane, node) for node in (first, second)] == [[TAINT], []]
    clear_faults(first)
    eventually(lambda: [taints(plane, node) for node in (first, second)] == [[], [TAINT]])
    assert not any("withheld" in name for name in gauges(controller))


def test_nodes_that_fall_sick_together_stay_within_the_limit(cluster):
    plane, node = cluster.plane, cluster.add_node()
    node.raise_xid()
    for number in range(29):  # All of these have the one agent.
        plane.call("POST", "/api/v1/nodes", objects.node(f"twin{number}", node.address, 1))
    cluster.start_controller("--taint-nodes")
    eventually(lambda: reasons(plane).count("GpuUnhealthy") == 30)
    items = plane.call("GET", "/api/v1/nodes")["items"]
    assert sum("taints" in item["spec"] for item in items) == 3


def test_device_taints_spare_a_node_only_if_they_cover_the_cause(cluster):
    plane = cluster.plane
    covered = cluster.add_node(2, replica_count=0, labelled=False, agent=False)
    covered.start_agent(*kernel_log(covered.machine))
    with_plugin = cluster.add_node(2)
    options = ("--taint-nodes", "--taint-devices", "--max-tainted-nodes=100%")
    cluster.start_controller(*options, patch=react_quickly)
    before = nodes.get(plane, covered)
    for node in (covered, with_plugin):
        dra.publish_gpus(plane, node)
        eventually(lambda node=node: dra.condition(plane, node).get("status") == "False")
        node.raise_xid()
    eventually(lambda: len(dra.events(plane)) == 2)
    assert (dra.tainted(plane), taints(plane, with_plugin)) == (["gpu-0"] * 2, [TAINT])
    assert not any(each["spec"].get("taints") for each in plane.history("/api/v1/nodes", before))
    raise_sxid(covered.machine)
    eventually(lambda: taints(plane, covered) == [TAINT])


@pytest.mark.parametrize(
    ("text", "node_count", "limit"), [("10%", 200, 20), ("10%", 19, 1), ("1%", 3, 1), ("5", 2, 5)]
)
def test_a_percentage_is_rounded_down_but_not_to_zero(text, node_count, limit):
    assert parse_taint_limit(text).of(node_count) == limit


@pytest.mark.parametrize("text", ["0", "0%", "101%", "-1", "2.5", "ten", "%"])
def test_a_limit_that_is_none_is_refused(text):
    with pytest.raises(ValueError, match="neither a number of at least 1, nor a percentage"):
        parse_taint_limit(text)


def test_options_that_would_do_nothing_are_refused():
    assert "without --taint-nodes" in refused("controller", "--max-tainted-nodes=5")
    assert "without --taint-devices" in refused("controller", "--wait-for-device-taints")
