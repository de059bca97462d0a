"""Follows the kernel log: /dev/kmsg itself, or a file or FIFO that gets a copy of it.

Only the form of /dev/kmsg has sequence numbers. So in a FIFO, a line in any other form counts again
if it is written again.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpustat_svc._base.errors import Code
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health.log_reader import LogReader
from gpustat_svc.model.findings import FindingLogger, warning
from gpustat_svc.v1.finding_pb2 import Finding

RETRY_INTERVAL_SECONDS = 1.0

log = logging.getLogger(__name__)


class KernelLog:
    """Follows the log on a thread of its own.

    `on_events` gets each batch, and whether all that the log held when it was opened has been read.
    """

    def __init__(
        self,
        path: Path,
        host_root: Path | None,
        clock: Clock,
        on_events: Callable[[list[DriverEvent], bool], None],
    ) -> None:
        self._reader = LogReader(path, host_root, clock, self._note_unreadable)
        self.path = path
        self.finding: Finding | None = None  # Why it cannot be read.
        self.rotated_finding: Finding | None = None  # Why one of its rotated files could not be.
        self.unclear_count = 0  # The lines that seem to report an XID, but were not understood.
        self.ready = asyncio.Event()  # Set once the old lines have been read, or cannot be.
        self._on_events = on_events
        self._thread = JobThread("kernel log")
        self._logger = FindingLogger(log, "The kernel log can be read again.")

    async def run(self) -> None:
        is_backlog = True
        while True:
            batches = self._reader.follow(is_backlog=is_backlog)
            try:
                while True:
                    job = self._thread.submit(partial(next, batches))
                    self._pass_on(*await asyncio.wrap_future(job))
            except OSError as error:
                # All lines of a file that does not exist yet will be new.
                is_backlog = not isinstance(error, FileNotFoundError)
                fix = "Check --kernel-log. Reading /dev/kmsg usually needs CAP_SYSLOG."
                self._set_finding(self._finding_of(error, fix))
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

    def _note_unreadable(self, error: OSError) -> None:
        self.rotated_finding = self._finding_of(error, "Look in it for XIDs that were missed.")
        log.warning("%s", self.rotated_finding.message)

    def _finding_of(self, error: OSError, fix: str) -> Finding:
        path = str(error.filename or self.path)
        message = f"Cannot read the kernel log {path}: {error.strerror}."
        return warning(Code.KERNEL_LOG_UNREADABLE, path, message, fix)

    def _set_finding(self, finding: Finding | None) -> None:
        self.finding = finding
        self._logger.record([finding] if finding else [])
        self.ready.set()
