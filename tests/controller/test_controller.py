"""The controller's objects on a real API server, while agents and the server come and go."""

import signal
import time

import pytest

from tests.controller import dra, nodes
from tests.controller.patches import (
    beat_quickly_and_keep_faults,
    give_up_on_calls_quickly,
    react_quickly,
)
from tests.double.machine import Error, Mig, uuid_of
from tests.extender import objects
from tests.extender.control_plane import NAMESPACE, RULES, SLICES
from tests.harness import TIMEOUT_SECONDS, eventually, fetch, refused, run
from tests.node_faults import SXID, kernel_log, raise_sxid

pytestmark = [pytest.mark.xdist_group("control plane"), pytest.mark.timeout(180)]


def wait_for_condition(plane, node, status, **fields):
    """Return the node's condition, once it has this status and these other fields."""
    wanted = {"status": status, **fields}.items()
    return eventually(lambda: (found := dra.condition(plane, node)).items() >= wanted and found)


def test_the_condition_follows_the_agent_and_is_written_only_on_a_change(cluster):
    plane, node = cluster.plane, cluster.add_node(2)
    ready = {"type": "Ready", "status": "True"}
    plane.call("PATCH", f"/api/v1/nodes/{node.name}/status", {"status": {"conditions": [ready]}})
    plain = plane.call("POST", "/api/v1/nodes", objects.node("cpu", "127.0.1.9", {}))
    cluster.start_controller(patch=react_quickly)
    wait_for_condition(plane, node, "False")
    writes = dra.write_count(plane)
    time.sleep(1)  # Several snapshots arrive in this time.
    assert dra.write_count(plane) == writes > 0

    node.raise_xid(1)
    line = f"GPU 1 ({node.machine.gpus[1].uuid}): XID_79: The driver reported XID 79"
    assert wait_for_condition(plane, node, "True")["message"].startswith(line)
    node.agent.stop()
    unknown = wait_for_condition(plane, node, "Unknown")
    assert (unknown["reason"], line in unknown["message"]) == ("AgentUnreachable", True)
    node.start_agent()
    wait_for_condition(plane, node, "True")
    ((reason, message),) = dra.events(plane)
    assert (reason, message.startswith(line)) == ("GpuUnhealthy", True)
    assert "XID_79" in plane.kubectl("describe", "node", node.name).partition("Events:")[2]

    # The condition goes with the node's GPUs, and no other is touched.
    gone = {"capacity": {"nvidia.com/gpu": None}, "allocatable": {"nvidia.com/gpu": None}}
    plane.call("PATCH", f"/api/v1/nodes/{node.name}/status", {"status": gone})
    eventually(lambda: not dra.condition(plane, node))
    (kept,) = plane.call("GET", f"/api/v1/nodes/{node.name}")["status"]["conditions"]
    assert (kept["type"], plane.call("GET", "/api/v1/nodes/cpu")) == ("Ready", plain)


def test_a_faulty_node_stays_so_while_its_agent_is_away_and_its_heartbeat_goes_on(cluster):
    plane, node, never = cluster.plane, cluster.add_node(), cluster.add_node(agent=False)
    controller = cluster.start_controller(nodes.HTTP, patch=beat_quickly_and_keep_faults)
    node.raise_xid()
    before = wait_for_condition(plane, node, "True")
    up = {f"agent_up {node.name}": 1, f"agent_up {never.name}": 0, "synced": 1, "failing_writes": 0}
    assert nodes.gauges(controller).items() >= up.items()
    node.agent.stop()
    eventually(lambda: nodes.gauges(controller)[f"agent_up {node.name}"] == 0)
    beats = set()
    eventually(lambda: beats.add(dra.condition(plane, node)["lastHeartbeatTime"]) or len(beats) > 3)
    assert dra.condition(plane, node) | {"lastHeartbeatTime": before["lastHeartbeatTime"]} == before
    assert len(dra.events(plane)) == 1


def test_taints_cover_mig_devices_and_outlast_the_agent_and_the_slices(cluster):
    plane, node = cluster.plane, cluster.add_node(2, agent=False)
    parent, other = node.machine.gpus
    parent.enable_mig({0: (mig := Mig(uuid_of(0, "MIG")))})
    node.machine.save()
    node.start_agent()
    devices = [
        dra.device("gpu-0-mig-a", uuid=mig.uuid, parentUUID=parent.uuid),
        dra.device("gpu-0-mig-b", parentUUID=parent.uuid),
        dra.device("gpu-1", uuid=other.uuid),
    ]
    dra.publish(plane, node.name, devices)
    foreign = {
        "metadata": {
            "name": "theirs",
            "labels": {"app.kubernetes.io/managed-by": "gpustat-svc-controller"},
        },
        "spec": {
            "deviceSelector": {"device": "other"},
            "taint": {"key": "a", "effect": "NoSchedule"},
        },
    }
    plane.call("POST", RULES, foreign)
    cluster.start_controller("--taint-devices", patch=react_quickly)
    node.raise_xid()
    expected = ["gpu-0-mig-a", "gpu-0-mig-b", "other"]
    eventually(lambda: dra.tainted(plane) == expected)
    rules = plane.call("GET", RULES)["items"]
    assert {rule["spec"]["taint"]["effect"] for rule in rules} == {"NoSchedule"}

    node.agent.stop()
    plane.call("DELETE", SLICES)
    wait_for_condition(plane, node, "Unknown")
    assert plane.call("GET", RULES)["items"] == rules
    node.start_agent()
    dra.publish(plane, node.name, devices)
    wait_for_condition(plane, node, "True")
    plane.call("DELETE", f"{RULES}/{rules[0]['metadata']['name']}")
    eventually(lambda: dra.tainted(plane) == expected)
    plane.call("DELETE", f"/api/v1/nodes/{node.name}")
    eventually(lambda: dra.tainted(plane) == ["other"])


def test_a_recovery_while_the_controller_is_away_is_caught_up_with(cluster):
    plane, node = cluster.plane, cluster.add_node()
    dra.publish_gpus(plane, node)
    controller = cluster.start_controller("--taint-devices")
    node.raise_xid()
    eventually(lambda: dra.events(plane))
    controller.terminate()
    assert controller.wait(TIMEOUT_SECONDS) == 0
    node.agent.sync_state()
    assert run("clear-faults", "0", **node.machine.environment).returncode == 0
    cluster.start_controller("--taint-devices")
    eventually(lambda: len(dra.events(plane)) == 2)
    assert (dra.tainted(plane), dra.condition(plane, node)["status"]) == ([], "False")


def test_a_fault_of_the_node_is_recorded_once_and_taints_no_gpu(cluster):
    plane, node = cluster.plane, cluster.add_node(2, agent=False)
    dra.publish_gpus(plane, node)
    node.start_agent("--expect-gpus", 3, *kernel_log(node.machine))
    controller = cluster.start_controller("--taint-devices", patch=react_quickly)
    message = wait_for_condition(plane, node, "True", reason="GpuFault")["message"]
    assert message == f"Node: GPU_MISSING: {node.agent.fresh().conditions[0].message}"
    assert eventually(lambda: dra.events(plane)) == [("GpuUnhealthy", message)]

    controller.terminate()
    assert controller.wait(TIMEOUT_SECONDS) == 0
    cluster.start_controller("--taint-devices", patch=react_quickly)
    node.agent.stop()
    assert message in wait_for_condition(plane, node, "Unknown")["message"]
    node.start_agent(*kernel_log(node.machine))
    wait_for_condition(plane, node, "False")

    node.machine.break_calls(Error.DRIVER_NOT_LOADED)
    wait_for_condition(plane, node, "Unknown", reason="DriverUnavailable")
    raise_sxid(node.machine)
    in_outage = wait_for_condition(plane, node, "True")["message"]
    assert in_outage.startswith(f"Node: {SXID}: ")
    assert eventually(lambda: dra.events(plane)[2:] and dra.events(plane)) == [
        ("GpuUnhealthy", message),
        ("GpuRecovered", "The node's fault GPU_MISSING has ended."),
        ("GpuUnhealthy", in_outage),
    ]
    assert dra.tainted(plane) == []


def test_neither_a_simulated_agent_nor_a_dead_driver_is_called_healthy(cluster):
    plane, simulated, broken = cluster.plane, cluster.add_node(agent=False), cluster.add_node()
    simulated.start_agent("--simulate")
    broken.machine.break_calls(Error.DRIVER_NOT_LOADED)
    controller = cluster.start_controller(patch=react_quickly)
    # An agent that is slow to give its first answer is Unknown too, for another reason.
    wait_for_condition(plane, simulated, "Unknown", reason="AgentSimulated")
    outage = wait_for_condition(plane, broken, "Unknown", reason="DriverUnavailable")
    assert "DRIVER_NOT_LOADED" in outage["message"]
    controller.kill()
    cluster.start_controller("--allow-simulated")
    wait_for_condition(plane, simulated, "False")


def test_it_rides_out_an_api_server_that_hangs_or_refuses(cluster):
    plane, node = cluster.plane, cluster.add_node(2)
    dra.publish_gpus(plane, node)
    controller = cluster.start_controller(
        "--taint-devices", nodes.HTTP, patch=give_up_on_calls_quickly
    )
    wait_for_condition(plane, node, "False")
    plane.api_server.send_signal(signal.SIGSTOP)
    try:
        node.raise_xid()
        eventually(lambda: "cannot be reached" in controller.log.read_text())
    finally:
        plane.api_server.send_signal(signal.SIGCONT)
    eventually(lambda: dra.tainted(plane) == ["gpu-0"] and dra.events(plane))

    plane.kubectl("delete", "clusterrolebinding", f"{NAMESPACE}-gpustat-controller-taints")
    try:
        as_controller = f"--as=system:serviceaccount:{NAMESPACE}:gpustat-controller"
        eventually(
            lambda: "devicetaint" not in plane.kubectl("auth", "can-i", "--list", as_controller)
        )
        node.raise_xid(1)
        eventually(lambda: "forbidden" in controller.log.read_text() and len(dra.events(plane)) > 1)
        assert nodes.gauges(controller)["failing_writes"] == 1
    finally:
        plane.install()
    eventually(lambda: dra.tainted(plane) == ["gpu-0", "gpu-1"])
    assert len(dra.events(plane)) == 2


def test_it_waits_for_an_api_server_and_says_if_that_has_no_device_taints(cluster):
    plane, node = cluster.plane, cluster.add_node()
    plane.api_server.kill()
    plane.api_server.wait()
    try:
        port = f"--agent-port={cluster.agent_port}"
        tainting = plane.controller(cluster, port, "--taint-devices")
        as_in_chart = ("--taint-devices", "--wait-for-device-taints", nodes.HTTP)
        patient = plane.controller(cluster, port, *as_in_chart, patch=react_quickly)
        eventually(lambda: "Cannot start yet" in patient.log.read_text())
        assert fetch(f"{nodes.url_of(patient)}/healthz") == (200, "ok\n")
        assert nodes.gauges(patient)["synced"] == 0
        plane.start_api_server(with_dra=False)
        wait_for_condition(plane, node, "False")
        assert tainting.wait(TIMEOUT_SECONDS) == 2
        assert "serves no version of devicetaintrules" in tainting.log.read_text().splitlines()[-1]
        assert "No device is tainted for now, because" in patient.log.read_text()
        assert nodes.gauges(patient).items() >= {"device_taints_served": 0, "synced": 1}.items()
    finally:
        plane.api_server.kill()
        plane.api_server.wait()
        plane.start_api_server()
    dra.publish_gpus(plane, node)
    node.raise_xid()
    eventually(lambda: dra.tainted(plane) == ["gpu-0"])
    assert nodes.gauges(patient)["device_taints_served"] == 1


def test_an_owner_without_taints_is_refused():
    assert "no effect without --taint-devices" in refused("controller", "--taint-owner=a")
