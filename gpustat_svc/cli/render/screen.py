"""Prints views: in color on a terminal, and as plain text into a pipe."""

import io
import sys
from collections import deque

from rich.console import Console, RenderableType
from rich.live import Live

from gpustat_svc.cli.output import handle_write_errors, print_line
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.snapshot import MAX_HISTORY_WIDTH, SnapshotView
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# Output into a pipe is this wide, so that no line is cut or wrapped before grep sees it.
PIPE_WIDTH = 1000


def print_view(view: RenderableType) -> None:
    """Print a view on stdout, without the trailing spaces with which rich pads its lines."""
    console = _console()
    with handle_write_errors(), console.capture() as capture:
        console.print(view)
    print_line("\n".join(line.rstrip() for line in capture.get().splitlines()))


class WatchScreen:
    """The display of `watch`.

    A terminal is redrawn in place, with a utilization history. A pipe gets a table per snapshot.
    """

    def __init__(self) -> None:
        console = _console()
        self.is_live = console.is_terminal and not console.is_dumb_terminal
        self._live = Live(console=console, auto_refresh=False, screen=True)
        self._history: dict[int, deque[int | None]] = {}

    def show(self, snapshot: Snapshot) -> None:
        """Redraw the terminal with this snapshot, or else print it after the previous one."""
        if not self.is_live:
            print_view(SnapshotView(snapshot))
            print_line("")
            return
        self._record_history(snapshot)
        self._live.start()
        self._live.update(SnapshotView(snapshot, self._history), refresh=True)

    def show_disconnected(self, reason: str) -> None:
        """Replace the table with the reason for the disconnection, because its values are stale."""
        self._record_history(Snapshot())
        self._live.update(text(f"Reconnecting. {reason}", "yellow"), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _record_history(self, snapshot: Snapshot) -> None:
        """Append each GPU's utilization to its history, or None if the snapshot lacks it."""
        measured = (gpu for gpu in snapshot.gpus if gpu.utilization.HasField("gpu_percent"))
        percents = {gpu.index: gpu.utilization.gpu_percent for gpu in measured}
        for index in self._history.keys() | percents.keys():
            history = self._history.setdefault(index, deque(maxlen=MAX_HISTORY_WIDTH))
            history.append(percents.get(index))


def _console() -> Console:
    """Return a console for stdout that interprets no markup."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A GPU or process name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console
