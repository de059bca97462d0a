"""Renders the output of `events`."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import Group
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.tenants import workload_name
from gpustat_svc.text import format_mib
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Process

_STYLES = {
    pb.EVENT_KIND_XID: "bold red",
    pb.EVENT_KIND_HEALTH: "yellow",
    pb.EVENT_KIND_OUTAGE: "magenta",
    pb.EVENT_KIND_CORDON: "cyan",
}


def events_view(events: Sequence[pb.Event]) -> Group:
    """Return one line for each event, oldest first."""
    # These are not a table, because laying out one of 100,000 rows takes minutes.
    code_width = max((len(event.code) for event in events), default=0)
    lines = [
        Text("  ").join(
            [
                text(cells.local_time(event.event_time), "dim"),
                text(f"GPU {event.index}" if event.uuid else "node "),
                text(event.code.ljust(code_width), _STYLES.get(event.kind, "")),
                text(" ".join(_sentences(event))),
            ]
        )
        for event in events
    ]
    return Group(*lines or [text("There are no events in that time.")])


def _sentences(event: pb.Event) -> Iterator[str]:
    duration = timedelta(seconds=event.duration.seconds)
    processes = "; ".join(map(_describe, event.processes))
    if event.kind == pb.EVENT_KIND_PROCESS:
        yield f"{processes}, seen for {duration}."
    else:
        yield event.message
        if processes:
            yield f"On the GPU: {processes}."
        if event.HasField("duration"):
            yield f"It lasted {duration}."
    if event.mig_uuid:
        yield f"On {event.mig_uuid}."


def _describe(process: Process) -> str:
    """Return words such as "python3 (PID 4121, user alice, peak 2,048 MiB)"."""
    details = (
        f"PID {process.pid}",
        process.user and f"user {process.user}",
        workload_name(process.workload),
        f"peak {format_mib(process.used_bytes)}" if process.used_bytes else "",
    )
    return f"{process.name or 'A process'} ({', '.join(filter(None, details))})"
