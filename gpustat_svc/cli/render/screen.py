"""Puts views on the terminal, or into a pipe as plain text."""

import io
import sys
from collections import defaultdict, deque

from rich.console import Console, RenderableType
from rich.live import Live

from gpustat_svc.cli.output import handle_write_errors, print_line
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.snapshot import HISTORY_WIDTHS, SnapshotView
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# A pipe has no width: nothing is cut or wrapped, so that grep finds it.
PIPE_WIDTH = 1000


def print_view(view: RenderableType) -> None:
    _print(_console(), view)


class WatchScreen:
    """Redraws a terminal in place, with history. Anything else gets one table after another."""

    def __init__(self) -> None:
        self._console = _console()
        self.is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._live = Live(console=self._console, auto_refresh=False, screen=True)
        self._history: dict[int, deque[int | None]] = defaultdict(
            lambda: deque(maxlen=HISTORY_WIDTHS[1])
        )

    def show(self, snapshot: Snapshot) -> None:
        if not self.is_live:
            _print(self._console, SnapshotView(snapshot))
            print_line("")
            return
        self._record_history(snapshot)
        self._live.start()
        self._live.update(SnapshotView(snapshot, self._history), refresh=True)

    def show_disconnected(self, reason: str) -> None:
        """Take the figures off the screen: they are no longer true."""
        self._record_history(Snapshot())
        self._live.update(text(f"Reconnecting. {reason}", "yellow"), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _record_history(self, snapshot: Snapshot) -> None:
        percents = {
            gpu.index: gpu.utilization.gpu_percent
            for gpu in snapshot.gpus
            if gpu.utilization.HasField("gpu_percent")
        }
        for index in self._history.keys() | percents.keys():
            self._history[index].append(percents.get(index))


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def _print(console: Console, view: RenderableType) -> None:
    with handle_write_errors(), console.capture() as capture:
        console.print(view)
    print_line("\n".join(line.rstrip() for line in capture.get().splitlines()))
