"""The tables of health rules, in-process."""

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, LogLine
from gpustat_svc.agent.health import rules, xids
from gpustat_svc.agent.health.fabric import fabric_condition
from gpustat_svc.agent.health.history import GpuHistory
from gpustat_svc.agent.health.stored_faults import ResetSigns, StoredFaults
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.health.snapshots import DEGRADED, HEALTHY, UNHEALTHY

FAILED, UNSUPPORTED = pb.MISSING_REASON_FAILED, pb.MISSING_REASON_UNSUPPORTED
DENIED, TIMED_OUT = pb.MISSING_REASON_DENIED, pb.MISSING_REASON_TIMED_OUT


@pytest.fixture
def history():
    return GpuHistory(
        xids.FATAL_XIDS, StoredFaults("GPU-a", StateStore(None, "host", Clock()), "boot")
    )


def add_xid(history, code, seconds, from_log=False):
    line = LogLine(1, "", False) if from_log else None
    return history.add_event(DriverEvent("GPU-a", code, int(seconds * 1e9), seconds, line))


def state_at(history, seconds, joules=None, earlier=None):
    gpu = pb.Gpu(power={"energy_joules": joules})
    earlier = history.faults.by_code if earlier is None else earlier
    history.faults.add_reading(
        gpu, seconds * 10**9, ResetSigns(joules, False), earlier, node_has_mig=False
    )
    history.add_reading(gpu, seconds * 10**9)
    history.advance_to(seconds)
    return history.health(None).state


@pytest.mark.parametrize(
    ("codes", "state"),
    [
        ([46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158], UNHEALTHY),
        ([8, 11, 13, 25, 31, 32, 39, 41, 60, 68, 69, 80, 86, 94, 96, 105, 109, 126, 139], HEALTHY),
        ([14, 37, 38, 43, 44, 45, 63, 66, 92, 93, 106, 121, 137, 152, 154, 157, 161], HEALTHY),
        ([54, 78, 142, 144, 150, 159, 171], DEGRADED),
    ],
)
def test_each_xid_has_its_words_and_its_effect(codes, state):
    for code in codes:
        history = GpuHistory(
            xids.FATAL_XIDS, StoredFaults("GPU-a", StateStore(None, "", Clock()), "")
        )
        add_xid(history, code, 0)
        assert (code, state_at(history, 1)) == (code, state)
        assert xids.meaning(code) != xids.meaning(999)


def test_other_xids_degrade_for_ten_minutes_after_the_last(history):
    add_xid(history, 999, 0)
    add_xid(history, 999, 100)
    assert [state_at(history, at) for at in (101, 699, 700)] == [DEGRADED, DEGRADED, HEALTHY]


def test_time_alone_never_clears_a_fatal_xid(history):
    add_xid(history, 79, 0)
    assert state_at(history, 365 * 86400) == UNHEALTHY


def test_repeats_of_one_xid_count_once_a_second(history):
    assert [add_xid(history, 31, at) for at in (0, 0, 0, 1, 1)] == [True, False, False, True, False]


def test_each_xid_that_both_sources_report_counts_once(history):
    reports = [(0, False), (3, True), (5, True), (5.1, False), (7, False), (30, True)]
    counted = [add_xid(history, 31, at, from_log) for at, from_log in reports]
    assert counted == [True, False, True, False, True, True]


def test_a_reading_cannot_clear_a_fault_from_after_it_began(history):
    state_at(history, 0, joules=100)
    add_xid(history, 79, 1)
    assert state_at(history, 2, joules=99, earlier={}) == UNHEALTHY
    assert state_at(history, 3, joules=101) == UNHEALTHY
    assert state_at(history, 4, joules=100.5) == HEALTHY


@pytest.mark.parametrize(
    ("mask", "summary", "code", "words"),
    [
        (0, 0, None, ""),
        (0x1AA, 1, None, ""),
        (0x1AA | 1 << 12 | 1 << 14 | 1 << 18, 1, None, ""),
        (0x1A9, 0, "FABRIC_DEGRADED", "bandwidth"),
        (0x1A6, 0, "FABRIC_FAILED", "route is being recovered"),
        (0x19A, 0, "FABRIC_FAILED", "route is unhealthy"),
        (0x16A, 0, "FABRIC_FAILED", "access timeout"),
        (0x2AA, 0, "FABRIC_FAILED", "configured incorrectly"),
        (0x9AA, 0, "FABRIC_FAILED", "configured incorrectly"),
        (0x1AA | 2 << 12, 0, "FABRIC_DEGRADED", "partition"),
        (0x1AA | 2 << 14, 0, "FABRIC_DEGRADED", "fabric manager"),
        (0x1AA | 3 << 18, 0, "FABRIC_DEGRADED", "capacity"),
        (0x1AA, 2, "FABRIC_FAILED", "no cause"),
        (0x1AA, 3, "FABRIC_DEGRADED", "no cause"),
    ],
)
def test_the_fabrics_health_mask(mask, summary, code, words):
    found = fabric_condition(pb.Fabric(state=3, health_mask=mask, health_summary=summary))
    assert (found and found.code) == code
    assert not found or words in found.message


@pytest.mark.parametrize(
    ("action", "words", "awaits_reset"),
    [
        (1, "a GPU reset", True),
        (2, "reboot of the node", True),
        (3, "peer-to-peer", None),
        (4, "drained and reset", True),
        (5, "IMEX", None),
        (6, "PCIe bus", True),
        (7, "reboot of the system", True),
        (8, "recovery action 8", None),
    ],
)
def test_every_recovery_action_is_named(action, words, awaits_reset):
    gpu = pb.Gpu(errors={"recovery_action": action})
    (condition,) = rules.conditions_of(gpu)
    assert words in condition.message
    assert rules.awaits_reset(gpu) is awaits_reset


@pytest.mark.parametrize(
    ("ecc", "rows", "action", "throttling", "is_unknown"),
    [
        (FAILED, FAILED, FAILED, FAILED, True),
        (FAILED, TIMED_OUT, None, None, True),
        (UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, FAILED, True),
        (FAILED, None, None, None, False),
        (DENIED, DENIED, None, None, False),
        (UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, False),
    ],
)
def test_when_failing_queries_make_health_unknown(ecc, rows, action, throttling, is_unknown):
    reasons = {
        "errors.ecc_uncorrected_count": ecc,
        "errors.remapped_rows": rows,
        "errors.recovery_action": action,
        "clocks.throttle_reasons": throttling,
    }
    gpu = pb.Gpu(missing=[{"field": f, "reason": r} for f, r in reasons.items() if r])
    assert [c.code for c in rules.conditions_of(gpu)] == ["HEALTH_CHECK_FAILED"] * is_unknown
