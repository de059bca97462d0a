"""Renders the output of `events`."""

from collections.abc import Mapping, Sequence

from rich.console import Group
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.model.events import describe_event
from gpustat_svc.v1 import events_pb2 as pb

_STYLES = {
    pb.EVENT_KIND_XID: "bold red",
    pb.EVENT_KIND_HEALTH: "yellow",
    pb.EVENT_KIND_OUTAGE: "magenta",
    pb.EVENT_KIND_CORDON: "cyan",
}


def events_view(events_by_node: Mapping[str, Sequence[pb.Event]]) -> Group:
    """Return one line for each event, oldest first. A line names its node, if that has a name."""
    events = [(node, event) for node, found in events_by_node.items() for event in found]
    if len(events_by_node) > 1:
        events.sort(key=lambda entry: entry[1].event_time.ToNanoseconds())
    node_width = max(map(len, events_by_node), default=0)
    # The columns are padded here, because rich takes minutes to lay out a table of 100,000 rows.
    code_width = max((len(event.code) for _node, event in events), default=0)
    lines = [
        Text("  ").join(
            [
                text(cells.local_time(event.event_time), "dim"),
                *([text(node.ljust(node_width), "bold")] if node else []),
                text(f"GPU {event.index}" if event.uuid else "node "),
                text(event.code.ljust(code_width), _STYLES.get(event.kind, "")),
                text(describe_event(event)),
            ]
        )
        for node, event in events
    ]
    return Group(*lines or [text("There are no events in that time.")])
