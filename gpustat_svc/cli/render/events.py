"""Renders the output of `events`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.model.events import LEASE_WARNINGS, describe_event
from gpustat_svc.v1 import events_pb2 as pb

REMEDY_INDENT = 4

_STYLES = {
    pb.EVENT_KIND_XID: "bold red",
    pb.EVENT_KIND_HEALTH: "yellow",
    pb.EVENT_KIND_OUTAGE: "magenta",
    pb.EVENT_KIND_CORDON: "cyan",
}


@dataclass
class EventsView:
    """A rich renderable with a line for each event, oldest first, and the events' remedies."""

    events_by_node: Mapping[str, Sequence[pb.Event]]  # A line names its node, if that has a name.

    def __rich_console__(self, console: Console, _options: ConsoleOptions) -> RenderResult:
        events = [(node, event) for node, found in self.events_by_node.items() for event in found]
        if not events:
            yield text("There are no events in that time.")
        if len(self.events_by_node) > 1:
            events.sort(key=lambda entry: entry[1].event_time.ToNanoseconds())
        node_width = max(map(len, self.events_by_node), default=0)
        # The columns are padded here, because rich takes minutes to lay out 100,000 table rows.
        code_width = max((len(event.code) for _node, event in events), default=0)
        previous_remedy = ""
        for node, event in events:
            line = _line(node.ljust(node_width), event, code_width)
            remedy = text(f"Remedy: {event.remedy}", "dim")
            if not console.is_terminal:  # Programs such as grep need each event on one line.
                yield Text(" ").join([line, remedy]) if event.remedy else line
                continue
            yield line
            # One fault often causes several events in a row, and its remedy is needed only once.
            if event.remedy and event.remedy != previous_remedy:
                yield Padding.indent(remedy, REMEDY_INDENT)
            previous_remedy = event.remedy


def _line(node: str, event: pb.Event, code_width: int) -> Text:
    style = "yellow" if event.code in LEASE_WARNINGS else _STYLES.get(event.kind, "")
    return Text("  ").join(
        [
            text(cells.local_time(event.event_time), "dim"),
            *([text(node, "bold")] if node else []),
            text(f"GPU {event.index}" if event.uuid else "node "),
            text(event.code.ljust(code_width), style),
            text(describe_event(event)),
        ]
    )
