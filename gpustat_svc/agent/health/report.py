"""The findings about the GPUs' health, for GetConfig and `doctor`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc._base.text import short_list
from gpustat_svc.agent import conditions
from gpustat_svc.agent.health import xids
from gpustat_svc.agent.health.history import Policy
from gpustat_svc.agent.health.verdicts import makes_unhealthy
from gpustat_svc.agent.store.records import Records
from gpustat_svc.model.devices import MAKE_HEALTH_UNKNOWN, is_late
from gpustat_svc.model.findings import note, warning
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding
from gpustat_svc.v1.snapshot_pb2 import (
    MISSING_REASON_DENIED,
    MISSING_REASON_DISABLED,
    Gpu,
    Snapshot,
)


def node_findings(header: Snapshot) -> Iterator[Finding]:
    """Yield an error for each fault of the node."""
    for fault in header.conditions:
        words = {"code": fault.code, "message": fault.message, "fix": fault.remedy}
        yield Finding(severity=SEVERITY_ERROR, subject="node", **words)


def gpu_findings(gpus: Sequence[Gpu], policy: Policy, records: Records) -> Iterator[Finding]:
    """Yield a finding for each condition. It is an error if it keeps work off the GPU unasked."""
    for gpu in gpus:
        subject = f"GPU {gpu.index}"
        for condition in gpu.health.conditions:
            code = condition.code
            is_passing_xid = xids.number_in(code) is not None and code not in records.faults(
                gpu.uuid
            )
            is_excused = is_passing_xid or code == ConditionCode.CORDONED
            is_error = code in MAKE_HEALTH_UNKNOWN or (
                makes_unhealthy(policy, code) and not is_excused
            )
            yield Finding(
                code=code,
                severity=SEVERITY_ERROR if is_error else SEVERITY_WARNING,
                subject=subject,
                message=f"{subject}: {condition.message}",
                fix=condition.remedy,
            )
        if is_late(gpu):
            yield note(Code.NOT_CHECKED, subject, f"{subject} could not be read.", "Try again.")


def vanished_finding(gpu: Gpu) -> Finding:
    """Return the finding for a GPU that failed, and that the driver has not listed since."""
    message = f"{gpu.uuid}, which was GPU {gpu.index}, failed and is no longer listed."
    lost = conditions.GPU_LOST
    return Finding(
        code=lost.code, severity=SEVERITY_ERROR, subject=gpu.uuid, message=message, fix=lost.remedy
    )


def unclear_lines_finding(path: Path, count: int) -> Finding:
    # A line is not quoted, because it may be about a hidden GPU.
    message = f"{count:,} line(s) of {path} seem to report an XID, but were not understood."
    fix = "Read them with `grep -i xid`. Log in a plain form, as dmesg or `journalctl -k` does."
    return warning(Code.XID_NOT_UNDERSTOOD, str(path), message, fix)


def unheard_xid_findings(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield a note for each reason why NVML does not deliver all XIDs of some GPUs."""
    by_reason: dict[str, list[str]] = {}
    for gpu in gpus:
        if reason := _why_unheard(gpu):
            by_reason.setdefault(reason, []).append(str(gpu.index))
    for reason, indices in by_reason.items():
        subject = f"GPU {short_list(indices)}"
        message = f"XIDs on {subject} can go unnoticed, because {reason}."
        fix = "Let the server read the host's kernel log, with --kernel-log."
        yield note(Code.XIDS_UNHEARD, subject, message, fix)


def _why_unheard(gpu: Gpu) -> str | None:
    reasons = {missing.field: missing.reason for missing in gpu.missing}
    if proc.in_gvisor():
        return "gVisor does not pass on the driver's events"
    if reasons.get("health.recent_xids") == MISSING_REASON_DISABLED:
        return "the events sampler is disabled"
    if "health.recent_xids" in reasons:
        return "NVML does not offer them here"
    # The privilege that lets a process read a MIG parent's memory also gives it every XID. See
    # nvmlEventSetWait_v2 in nvml.h.
    if gpu.mig_enabled and reasons.get("memory") == MISSING_REASON_DENIED:
        return "an unprivileged process is not told of those on MIG devices"
    return None
