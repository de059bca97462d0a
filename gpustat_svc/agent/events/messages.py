"""Builds the `Event` messages that the recorders store."""

from gpustat_svc.model.events import severity_of
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process

MAX_PROCESSES = 64


def new_event(
    gpu: Gpu | None, kind: pb.EventKind.ValueType, code: str, message: str, remedy: str = ""
) -> pb.Event:
    """Return an event of a GPU or else of the node, with the usual severity of its code."""
    event = pb.Event(kind=kind, code=code, message=message, remedy=remedy)
    event.severity = severity_of(event)
    if gpu:
        event.uuid, event.index = gpu.uuid, gpu.index
    return event


def set_duration(event: pb.Event, seconds: float) -> None:
    event.duration.FromMilliseconds(round(max(0, seconds) * 1000))


def process_entry(seen: Process, used_bytes: int) -> Process:
    """Return what an event says of a process."""
    process = Process(pid=seen.pid, mig_uuid=seen.mig_uuid, used_bytes=used_bytes or None)
    if seen.HasField("name"):
        process.name, process.user = seen.name, seen.user
    if seen.HasField("workload"):
        process.workload.CopyFrom(seen.workload)
    if seen.HasField("start_time"):
        process.start_time.CopyFrom(seen.start_time)
    return process


def is_same_process(one: Process, other: Process) -> bool:
    """Return whether two sightings within one boot are of one process, as far as that shows."""
    # A start time is counted from the time of the boot, which moves when the clock is adjusted.
    starts = one.start_time.seconds, other.start_time.seconds
    return one.pid == other.pid and (not all(starts) or max(starts) - min(starts) <= 2)
