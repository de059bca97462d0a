"""Reads the events in the kernel log and its rotated files, for the server and `clear-faults`."""

import io
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpustat_svc._base import proc
from gpustat_svc._base.files import decode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health.kernel_messages import LineParser, OldFile
from gpustat_svc.agent.health.log_lines import line_batches, status_if_in_use
from gpustat_svc.agent.health.rotated_logs import RotatedFile, rotated_files

# Only this much of what the files hold at the start is read. The kernel's own buffer is no larger.
MAX_BACKLOG_BYTES = 32 << 20

# Some events, and whether all that the log held when it was opened has been read.
Batch = tuple[list[DriverEvent], bool]


def default_path(host_root: Path) -> Path | None:
    """Return the host's /dev/kmsg, if this process may read it."""
    with suppress(OSError):
        _open(path := host_root / "dev/kmsg").close()
        return path
    return None


class LogReader:
    """Reads the log, after its rotated files. Every method blocks, and raises OSError.

    `on_unreadable` gets the error of each rotated file that has to be passed over.
    """

    def __init__(
        self,
        path: Path,
        host_root: Path | None,
        clock: Clock,
        on_unreadable: Callable[[OSError], None],
    ) -> None:
        self._path = path
        self._host_root = host_root
        self._clock = clock
        self._on_unreadable = on_unreadable

    def backlog(self) -> Iterator[DriverEvent]:
        """Yield the events in the lines that the log holds now."""
        # /proc/kmsg looks like an empty file, and reading it would take lines from the server.
        if self._path.is_file() and not (self._path.stat().st_size or self._rotated_files()):
            return
        for events, is_caught_up in self.follow(is_backlog=True):
            yield from (event for event in events if event.is_backlog)
            if is_caught_up:
                return

    def follow(self, *, is_backlog: bool) -> Iterator[Batch]:
        """Yield the events in batches, forever. Unless `is_backlog`, all lines are new ones."""
        parser, has_caught_up = LineParser(self._clock, _boot_time(self._host_root)), False
        path, rotated = self._path, self._rotated_files() if is_backlog else []
        # A logger writes to the newest rotated file until it is told to open the new one.
        if rotated and not status_if_in_use(path):
            path = rotated.pop().path
        while True:
            with _open(path) as file:
                while rotated:
                    yield from self._read_rotated(rotated.pop(0), parser)
                status = os.fstat(file.fileno())
                is_regular = stat.S_ISREG(status.st_mode)
                old_file = OldFile(status.st_mtime_ns, path != self._path) if is_regular else None
                backlog_end = status.st_size if is_regular else MAX_BACKLOG_BYTES
                start = file.seek(max(0, backlog_end - MAX_BACKLOG_BYTES)) if is_regular else 0
                for position, lines in line_batches(self._path, file.fileno(), start, is_regular):
                    events = []
                    for offset, line in lines:
                        is_old = is_backlog and offset <= backlog_end
                        place, origin = offset if is_regular else None, old_file if is_old else None
                        events += parser.parse(decode(line), place, is_backlog=is_old, file=origin)
                    is_catching_up = not has_caught_up and position >= backlog_end
                    if is_catching_up:
                        is_backlog, has_caught_up = False, True
                    if events or is_catching_up:
                        yield events, has_caught_up
            path = self._path

    def _rotated_files(self) -> list[RotatedFile]:
        return rotated_files(self._path, MAX_BACKLOG_BYTES, _boot_time(self._host_root))

    def _read_rotated(self, rotated: RotatedFile, parser: LineParser) -> Iterator[Batch]:
        try:
            with _open(rotated.path) as file:
                old_file = OldFile(os.fstat(file.fileno()).st_mtime_ns, is_rotated=True)
                parse = partial(parser.parse, is_backlog=True, file=old_file)
                start = file.seek(rotated.start)
                for position, lines in line_batches(rotated.path, file.fileno(), start, True):
                    if position == math.inf:
                        return
                    yield [event for at, line in lines for event in parse(decode(line), at)], False
        except OSError as error:
            self._on_unreadable(error)


def _boot_time(host_root: Path | None) -> int | None:
    """Return when the host booted, in Unix time. In gVisor, /proc has the sandbox's start."""
    return None if proc.in_gvisor() else proc.boot_time((host_root or Path("/")) / "proc")


def _open(path: Path) -> io.FileIO:
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
