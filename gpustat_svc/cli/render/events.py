"""Renders the output of `events`."""

from collections.abc import Sequence

from rich.padding import Padding
from rich.text import Text

from gpustat_svc._base.text import printable
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.screen import stdout_console
from gpustat_svc.model.events import describe_event, is_recovery, severity_of
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING

REMEDY_INDENT = 4

_STYLES = {SEVERITY_ERROR: "bold red", SEVERITY_WARNING: "yellow"}


class EventLines:
    """Renders events a few at a time. A column is as wide as its longest value so far."""

    def __init__(self, node_width: int = 0) -> None:
        self._console = stdout_console()
        self._node_width = node_width
        self._code_width = 0
        self._previous_remedy = ""

    def render(self, events: Sequence[tuple[str, Event]]) -> str:
        """Return the lines for pairs of a node's name, which may be empty, and an event."""
        for node, event in events:
            self._node_width = max(self._node_width, len(node))
            self._code_width = max(self._code_width, len(event.code))
        if not self._console.is_terminal:
            return "".join(self._plain_line(node, event) for node, event in events)
        with self._console.capture() as capture:
            for node, event in events:
                self._print_styled(node, event)
        return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())

    def _plain_line(self, node: str, event: Event) -> str:
        """Return an event and its remedy on one line, as programs such as grep need them."""
        line = "  ".join(words for words, _style in self._columns(node, event))
        remedy = f" Remedy: {event.remedy}" if event.remedy else ""
        return printable(line + remedy).rstrip() + "\n"

    def _print_styled(self, node: str, event: Event) -> None:
        self._console.print(Text("  ").join(text(*each) for each in self._columns(node, event)))
        # One fault often causes several events in a row, and its remedy is needed only once.
        if event.remedy and event.remedy != self._previous_remedy:
            remedy = text(f"Remedy: {event.remedy}", "dim")
            self._console.print(Padding.indent(remedy, REMEDY_INDENT))
        self._previous_remedy = event.remedy

    def _columns(self, node: str, event: Event) -> list[tuple[str, str]]:
        """Return the words and the style of each column."""
        style = "green" if is_recovery(event) else _STYLES.get(severity_of(event), "")
        return [
            (cells.local_time(event.event_time), "dim"),
            *([(node.ljust(self._node_width), "bold")] if node else []),
            (f"GPU {event.index}" if event.uuid else "node ", ""),
            (event.code.ljust(self._code_width), style),
            (describe_event(event), ""),
        ]
