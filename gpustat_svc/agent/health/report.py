"""The findings about the GPUs' health, for GetConfig and `doctor`."""

from collections.abc import Iterator, Sequence

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc._base.text import short_list
from gpustat_svc.agent import conditions
from gpustat_svc.agent.health.tracker import HealthTracker
from gpustat_svc.model.devices import is_late
from gpustat_svc.model.findings import note
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_DENIED, MISSING_REASON_DISABLED, Gpu


def condition_findings(gpus: Sequence[Gpu], tracker: HealthTracker) -> Iterator[Finding]:
    """Yield a finding for each condition. It is an error if it keeps work off the GPU unasked."""
    for gpu in gpus:
        subject = f"GPU {gpu.index}"
        for condition in gpu.health.conditions:
            code = condition.code
            is_error = code == ConditionCode.HEALTH_CHECK_FAILED or (
                tracker.history(gpu).is_unhealthy(code) and code != ConditionCode.CORDONED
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
