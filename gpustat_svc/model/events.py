"""Puts an `Event` into words."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.model.usage import used_bytes, workload_name
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Process

LEASE_WARNINGS = (EventCode.LEASE_OVERRUN, EventCode.LEASE_INTRUDED)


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
            place = "Under the lease" if event.code == EventCode.LEASE_OVERRUN else "On the GPU"
            yield f"{place}: {processes}."
        if event.HasField("duration"):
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
