"""Says how much an `Event` matters, and puts it into words."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from gpustat_svc._base.errors import Code, ConditionCode, EventCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.model.usage import used_bytes, workload_name
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING, Severity
from gpustat_svc.v1.snapshot_pb2 import Process

LEASE_WARNINGS = (EventCode.LEASE_OVERRUN, EventCode.LEASE_INTRUDED)

_RECOVERIES = frozenset(
    {"HEALTHY", EventCode.FAULTS_CLEARED, EventCode.DRIVER_RECOVERED, EventCode.UNCORDONED}
)
_WARNINGS = frozenset({"DEGRADED", "UNKNOWN", EventCode.IDLE_TOO_LONG, *LEASE_WARNINGS})
# These are the XIDs that version 0.2.0 takes to be fatal. Later ones give each XID its severity.
_FATAL_XIDS = (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
_FATAL_CODES = frozenset({ConditionCode.GPU_UNAVAILABLE, *(f"XID_{xid}" for xid in _FATAL_XIDS)})
# A cordon is listed after a GPU's other conditions, so with these words it is the only one.
_ONLY_CORDONED = "The GPU's health is UNHEALTHY. CORDONED: "
_PROCESSES_ARE: dict[str, str] = {
    EventCode.LEASE_OVERRUN: "Under the lease",
    EventCode.IDLE_TOO_LONG: "Idle",
}


def severity_of(event: pb.Event) -> Severity.ValueType:
    """Return an event's severity. If it has none, as in version 0.2.0, this goes by its code."""
    if event.severity:
        return event.severity
    if event.code in _WARNINGS:
        return SEVERITY_WARNING
    if event.kind == pb.EVENT_KIND_XID:
        stops_work = event.code in _FATAL_CODES
    elif event.kind == pb.EVENT_KIND_HEALTH:
        stops_work = not event.message.startswith(_ONLY_CORDONED)
    else:
        is_expected = event.code in (Code.PAUSED, Code.NVML_STARTING)
        stops_work = event.kind == pb.EVENT_KIND_OUTAGE and not is_expected
    return SEVERITY_ERROR if stops_work and not is_recovery(event) else SEVERITY_INFO


def is_recovery(event: pb.Event) -> bool:
    """Return whether an event ends some trouble."""
    return event.code in _RECOVERIES


def describe_event(event: pb.Event) -> str:
    """Return an event's message, with its processes and its duration."""
    return " ".join(_sentences(event))


def _sentences(event: pb.Event) -> Iterator[str]:
    duration = timedelta(seconds=event.duration.seconds)
    processes = "; ".join(map(_describe, event.processes))
    if event.kind == pb.EVENT_KIND_PROCESS:
        yield f"{processes}, seen for {duration}."
    else:
        yield event.message
        if event.code == EventCode.LEASE_INTRUDED:
            yield from _intruders_use(event.processes)
        elif processes:
            yield f"{_PROCESSES_ARE.get(event.code, 'On the GPU')}: {processes}."
        if event.HasField("duration") and event.kind != pb.EVENT_KIND_IDLE:  # Its message has it.
            yield f"It lasted {duration}."
    if event.mig_uuid:
        yield f"On {event.mig_uuid}."


def _intruders_use(processes: Sequence[Process]) -> Iterator[str]:
    """Yield the intruders' memory and workloads. The event's message already has their names."""
    size = used_bytes(processes)
    workloads = short_list(filter(None, (workload_name(p.workload) for p in processes)))
    if details := ", ".join(filter(None, [format_mib(size) if size else "", workloads])):
        yield f"Outside the lease: {details}."


def _describe(process: Process) -> str:
    """Return words such as "python3 (PID 4121, user alice, peak 2,048 MiB)"."""
    details = (
        f"PID {process.pid}",
        process.user and f"user {process.user}",
        workload_name(process.workload),
        f"peak {format_mib(process.used_bytes)}" if process.used_bytes else "",
    )
    return f"{process.name or 'A process'} ({', '.join(filter(None, details))})"
