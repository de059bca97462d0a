"""Follows the kernel log: /dev/kmsg itself, or a file or FIFO that gets a copy of it.

Only the form of /dev/kmsg has sequence numbers. So in a FIFO, a line in any other form counts again
if it is written again.
"""

import asyncio
import itertools
import logging
import math
import os
import select
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpustat_svc._base.errors import Code
from gpustat_svc._base.files import decode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health.kernel_messages import KEYWORDS, LineParser
from gpustat_svc.agent.health.rotated_logs import rotated_files
from gpustat_svc.model.findings import FindingLogger, warning
from gpustat_svc.v1.finding_pb2 import Finding

READ_BYTES = 1 << 16
MAX_LINE_BYTES = 8192
# A file or a FIFO without a writer cannot be waited on, so it is read again this often.
POLL_INTERVAL_SECONDS = 0.2
RETRY_INTERVAL_SECONDS = 1.0
# Only this much of what the files hold at the start is read. The kernel's own buffer is no larger.
MAX_BACKLOG_BYTES = 32 << 20

log = logging.getLogger(__name__)


class KernelLog:
    """Follows the log on a thread of its own.

    `on_events` gets each batch, and whether all that the log held when it was opened has been read.
    """

    def __init__(
        self, path: Path, clock: Clock, on_events: Callable[[list[DriverEvent], bool], None]
    ) -> None:
        self._clock = clock
        self.path = path
        self.finding: Finding | None = None  # Why it cannot be read.
        self.unclear_count = 0  # The lines that seem to report an XID, but were not understood.
        self.ready = asyncio.Event()  # Set once the old lines have been read, or cannot be.
        self._on_events = on_events
        self._thread = JobThread("kernel log")
        self._logger = FindingLogger(log, "The kernel log can be read again.")

    async def run(self) -> None:
        is_backlog, rotated = True, _read_rotated(self.path, self._clock)
        while True:
            batches = itertools.chain(rotated, _follow(self.path, is_backlog, self._clock))
            try:
                while True:
                    job = self._thread.submit(partial(next, batches))
                    self._pass_on(*await asyncio.wrap_future(job))
            except OSError as error:
                # All lines of a file that does not exist yet will be new.
                is_backlog = not isinstance(error, FileNotFoundError)
                message = f"Cannot read the kernel log {self.path}: {error.strerror}."
                fix = "Check --kernel-log. Reading /dev/kmsg usually needs CAP_SYSLOG."
                self._set_finding(warning(Code.KERNEL_LOG_UNREADABLE, str(self.path), message, fix))
                self._on_events([], False)
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def _pass_on(self, events: list[DriverEvent], is_caught_up: bool) -> None:
        clear = [event for event in events if event.kind is not DriverEventKind.NOT_UNDERSTOOD]
        if len(clear) < len(events) and not self.unclear_count:
            log.warning("An XID in %s was not understood, and is ignored.", self.path)
        self.unclear_count += len(events) - len(clear)
        self._on_events(clear, is_caught_up)
        if is_caught_up:
            self._set_finding(None)

    def _set_finding(self, finding: Finding | None) -> None:
        self.finding = finding
        self._logger.record([finding] if finding else [])
        self.ready.set()


def default_path(host_root: Path) -> Path | None:
    """Return the host's /dev/kmsg, if this process may read it."""
    with suppress(OSError):
        os.close(_open(path := host_root / "dev/kmsg"))
        return path
    return None


def read_backlog(path: Path, clock: Clock) -> Iterator[DriverEvent]:
    """Yield the events in the lines that the log holds now. This blocks, and raises OSError."""
    for events, _is_caught_up in _read_rotated(path, clock):
        yield from events
    # /proc/kmsg looks like an empty file, and reading it would take lines from the server.
    if path.is_file() and not path.stat().st_size:
        return
    for events, is_caught_up in _follow(path, True, clock):
        yield from (event for event in events if event.is_backlog)
        if is_caught_up:
            return


def _read_rotated(path: Path, clock: Clock) -> Iterator[tuple[list[DriverEvent], bool]]:
    """Yield the arguments for `on_events` from the log's rotated files. This blocks."""
    for rotated, start, written_ns in rotated_files(path, MAX_BACKLOG_BYTES, clock):
        parser = LineParser(clock, written_ns)
        try:
            with open(_open(rotated), "rb", buffering=0) as file:
                file.seek(start)
                for position, lines in _line_batches(rotated, file.fileno(), start, True):
                    if position == math.inf:
                        break
                    parsed = (parser.parse(decode(line), at, is_backlog=True) for at, line in lines)
                    yield list(itertools.chain(*parsed)), False
        except OSError as error:
            log.warning("Cannot read the rotated log %s: %s.", rotated, error.strerror)


def _follow(path: Path, is_backlog: bool, clock: Clock) -> Iterator[tuple[list[DriverEvent], bool]]:
    """Yield the arguments for `on_events`, forever. This blocks, and raises OSError."""
    parser, has_caught_up = LineParser(clock), False
    while True:
        with open(_open(path), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            is_regular = stat.S_ISREG(status.st_mode)
            backlog_end = status.st_size if is_regular else MAX_BACKLOG_BYTES
            start = file.seek(max(0, backlog_end - MAX_BACKLOG_BYTES)) if is_regular else 0
            for position, lines in _line_batches(path, file.fileno(), start, is_regular):
                events = []
                for offset, line in lines:
                    is_old, place = is_backlog and offset <= backlog_end, is_regular and offset
                    events += parser.parse(decode(line), place or None, is_backlog=is_old)
                is_catching_up = not has_caught_up and position >= backlog_end
                if is_catching_up:
                    is_backlog, has_caught_up = False, True
                if events or is_catching_up:
                    yield events, has_caught_up


def _line_batches(
    path: Path, fd: int, position: int, is_regular: bool
) -> Iterator[tuple[float, list[tuple[int, bytes]]]]:
    """Yield how far the file has been read, and each line of interest with its end's offset.

    Before each wait, that position is infinite. This ends if the file is rotated.
    """
    # If reading starts within a line, the mark keeps the rest of it from passing for a whole one.
    unfinished, is_rotated = b"cut: " if position else b"", False
    while True:
        try:
            chunk = os.read(fd, READ_BYTES)
        except BrokenPipeError:
            log.warning("The kernel overwrote some of its log before it was read.")
            continue
        except BlockingIOError:
            yield math.inf, []
            (poller := select.poll()).register(fd, select.POLLIN)
            poller.poll()
            continue
        if not chunk:
            yield math.inf, []
            if is_rotated:
                return
            # The old file is read once more, for what was written to it just before the new one.
            is_rotated = _was_rotated(path, fd, position if is_regular else 0)
            time.sleep(0 if is_rotated else POLL_INTERVAL_SECONDS)
            continue
        finished, _newline, rest = (unfinished + chunk).rpartition(b"\n")
        end, batch = position - len(unfinished), []
        for line in finished.split(b"\n") if _has_keyword(finished) else ():
            end += len(line) + 1
            if _has_keyword(line):
                batch.append((end, _without_padding(line)))
        position, unfinished = position + len(chunk), _without_padding(rest)
        yield position, batch


def _without_padding(line: bytes) -> bytes:
    """Return what follows the NUL bytes that a crash can leave in a file, within the size limit."""
    return line.rpartition(b"\0")[2][:MAX_LINE_BYTES]


def _has_keyword(data: bytes) -> bool:
    return any(map(data.lower().__contains__, KEYWORDS))


def _was_rotated(path: Path, fd: int, position: int) -> bool:
    """Return whether the file was cut to less than has been read, or another has taken its name."""
    opened = os.fstat(fd)
    with suppress(FileNotFoundError):
        named = path.stat()
        # A logger writes to the old file until it is told to open the new one.
        is_in_use = named.st_size > 0 or not stat.S_ISREG(named.st_mode)
        return opened.st_size < position or (is_in_use and not os.path.samestat(opened, named))
    return False


def _open(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
