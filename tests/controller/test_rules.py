"""The rules for conditions, Events and taints, in this process."""

import pytest

from gpustat_svc.cluster.controller.device_taints import (
    SliceDevice,
    TaintRule,
    parse_devices,
    wanted_rules,
)
from gpustat_svc.cluster.controller.verdicts import delayed, events, wanted_condition
from gpustat_svc.cluster.kube import agents
from gpustat_svc.cluster.kube.agents import AgentStatus
from gpustat_svc.v1 import snapshot_pb2 as pb

HEALTH = {
    "well": {"state": pb.HEALTH_STATE_HEALTHY},
    "slow": {"state": pb.HEALTH_STATE_DEGRADED, "conditions": [{"code": "POWER_BRAKE"}]},
    "sick": {"state": pb.HEALTH_STATE_UNHEALTHY, "conditions": [{"code": "XID_79"}]},
    "late": {"state": pb.HEALTH_STATE_UNKNOWN},
    "blind": {"state": pb.HEALTH_STATE_UNKNOWN, "conditions": [{"code": "HEALTH_CHECK_FAILED"}]},
    "locked": {"state": pb.HEALTH_STATE_UNKNOWN, "conditions": [{"code": "FAULTS_UNKNOWN"}]},
}
NODE_FAULTS = {"missing": {"code": "GPU_MISSING"}, "sxid": {"code": "SXID_20034"}}
PROBLEMS = {"away": agents.UNREACHABLE, "outage": agents.NO_DRIVER}


def gpus(words):
    states = (word for word in words.split() if word in HEALTH)
    return [pb.Gpu(index=n, uuid=f"GPU-{n}", health=HEALTH[s]) for n, s in enumerate(states)]


@pytest.mark.parametrize(
    ("history", "statuses", "reasons"),
    [
        ("well, slow, late, well", "False False False False", ""),
        ("late, well", "Unknown False", ""),
        ("well, blind, well away", "False Unknown Unknown", ""),
        ("sick, late, sick, slow", "True True True False", "GpuUnhealthy GpuRecovered"),
        ("sick, sick away, late outage, sick", "True Unknown Unknown True", "GpuUnhealthy"),
        ("sick, well away, well", "True Unknown False", "GpuUnhealthy GpuRecovered"),
        ("well, sick outage", "False True", "GpuUnhealthy"),
        ("well late, sick late, sick sick", "Unknown True True", "GpuUnhealthy GpuUnhealthy"),
        ("well sick, well", "True False", "GpuUnhealthy"),
        ("well, well missing, well", "False True False", "GpuUnhealthy GpuRecovered"),
        ("well, late missing, late missing", "False True True", "GpuUnhealthy"),
        ("well missing, late, well missing", "True True True", "GpuUnhealthy"),
        ("well missing, away, late missing", "True Unknown True", "GpuUnhealthy"),
        ("well, late sxid outage", "False True", "GpuUnhealthy"),
        ("missing, outage, missing", "True Unknown True", "GpuUnhealthy"),
        ("well, well missing away", "False Unknown", ""),
        ("well sxid, locked, well sxid", "True Unknown True", "GpuUnhealthy"),
        ("well sxid, blind", "True Unknown", "GpuUnhealthy GpuRecovered"),
        ("well well sxid, sick late, sick well sxid", "True True True", "GpuUnhealthy " * 2),
        ("well sick, well missing", "True True", "GpuUnhealthy " * 2),
        ("well sxid missing, well sxid", "True True", "GpuUnhealthy " * 2 + "GpuRecovered"),
    ],
)
def test_conditions_and_events_follow_a_nodes_history(history, statuses, reasons):
    condition, seen, recorded = None, [], []
    for step in history.split(", "):
        faults = [NODE_FAULTS[word] for word in step.split() if word in NODE_FAULTS]
        snapshot = pb.Snapshot(gpus=gpus(step), conditions=faults)
        status = AgentStatus(snapshot, PROBLEMS.get(step.split()[-1], ""))
        before = condition.unhealthy if condition else {}
        condition = wanted_condition(status, condition)
        assert wanted_condition(status, condition) == condition
        seen.append(condition.status)
        recorded += [event.reason for event in events(before, condition.unhealthy, status)]
    assert (seen, recorded) == (statuses.split(), reasons.split())


@pytest.mark.parametrize(
    ("before", "after", "seconds", "status"),
    [
        ("well", "well away", 4, "False"),
        ("well", "well away", 6, "Unknown"),
        ("sick", "sick away", 15, "True"),
        ("sick", "late outage", 299, "True"),
        ("sick", "sick away", 301, "Unknown"),
        ("sick well", "well blind", 6, "Unknown"),
    ],
)
def test_a_node_is_unknown_after_a_wait_that_is_longer_if_a_fault_may_last(
    before, after, seconds, status
):
    current = wanted_condition(AgentStatus(pb.Snapshot(gpus=gpus(before)), ""), None)
    later = AgentStatus(pb.Snapshot(gpus=gpus(after)), PROBLEMS.get(after.split()[-1], ""))
    assert delayed(wanted_condition(later, current), current, seconds).status == status


def test_a_cordons_reason_stays_text_and_fits_in_an_event():
    (gpu,) = gpus("sick")
    gpu.health.conditions[0].message = "x\nGPU 7 (GPU-7): " + "é" * 2000
    condition = wanted_condition(AgentStatus(pb.Snapshot(gpus=[gpu]), ""), None)
    assert list(condition.unhealthy) == ["GPU-0"]
    assert len(condition.message.encode()) <= 1024


def test_a_fault_of_the_node_stays_text_and_fits_in_an_event():
    fault = {"code": "A: b\n" + "é" * 200, "message": "x\nNode: C: \nGPU 7 (GPU-7): " + "é" * 2000}
    condition = wanted_condition(AgentStatus(pb.Snapshot(conditions=[fault]), ""), None)
    assert list(condition.unhealthy.values()) == [condition.message]
    assert len(condition.message.encode()) <= 1024


def test_a_cordon_does_not_hide_a_fault_of_the_node():
    (gpu,) = gpus("sick")
    gpu.health.conditions[0].code = "CORDONED"
    for faults, reason in (([], "GpuCordoned"), ([NODE_FAULTS["missing"]], "GpuFault")):
        status = AgentStatus(pb.Snapshot(gpus=[gpu], conditions=faults), "")
        assert wanted_condition(status, None).reason == reason


@pytest.mark.parametrize(
    ("health", "published", "existing", "wanted"),
    [
        ("sick well", {"a": 1, "b": 0}, {}, {"b": 0}),
        ("slow late blind", {"a": 0, "b": 1, "c": 2}, {}, {}),
        ("late", {"a": 0}, {"a": 0}, {"a": 0}),
        ("", {"a": 0}, {"a": 0}, {"a": 0}),
        ("sick", {}, {"a": 0}, {"a": 0}),
        ("well", {}, {"a": 0}, {}),
        ("sick well", {"a": 1, "b": 0}, {"a": 0}, {"b": 0}),
        ("well", {"a": 0}, {"a": 5}, {}),
    ],
    ids=["by UUID", "usable", "unknown", "no agent", "no slices", "healed", "moved", "replaced"],
)
def test_rules_follow_the_gpus(health, published, existing, wanted):
    def rules(numbers):
        return {TaintRule("n", "n", name, f"GPU-{number}") for name, number in numbers.items()}

    devices = [SliceDevice("n", name, f"GPU-{number}", "") for name, number in published.items()]
    assert wanted_rules("n", gpus(health), devices, rules(existing)) == rules(wanted)


def test_a_mig_device_without_a_parent_attribute_is_found_through_the_agent():
    (gpu,) = gpus("sick")
    gpu.mig_devices.add(uuid="MIG-1")
    entry = {"name": "m", "basic": {"attributes": {"gpu.nvidia.com/uuid": {"string": "MIG-1"}}}}
    devices = list(parse_devices({"spec": {"pool": {"name": "n"}, "devices": [entry]}}))
    assert (rules := wanted_rules("n", [gpu], devices, ())) == {TaintRule("n", "n", "m", "GPU-0")}
    assert wanted_rules("n", [], devices, rules) == rules
