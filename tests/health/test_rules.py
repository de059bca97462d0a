"""The tables of health rules, in-process."""

import pytest

from gpustat_svc.agent.health import rules, xids
from gpustat_svc.agent.health.fabric import fabric_condition
from gpustat_svc.v1 import snapshot_pb2 as pb

FAILED, UNSUPPORTED = pb.MISSING_REASON_FAILED, pb.MISSING_REASON_UNSUPPORTED
DENIED, TIMED_OUT = pb.MISSING_REASON_DENIED, pb.MISSING_REASON_TIMED_OUT


def test_every_xid_has_a_remedy_that_is_more_than_to_look_it_up():
    remedies = {xid: xids.condition(xid, fatal=False).remedy for xid in range(1, 200)}
    assert all(remedy and "look it up" not in remedy for remedy in remedies.values())
    assert len({remedies[xid] for xid in (13, 31, 43, 45, 54, 94, 199)}) == 7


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
