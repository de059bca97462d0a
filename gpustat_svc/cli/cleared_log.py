"""The part of `clear-faults` that reads the kernel log. cleared_lines.py says why it does."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health import cleared_lines, kernel_log
from gpustat_svc.agent.health.wording import fault_code
from gpustat_svc.agent.health.xids import FATAL_IN_CATALOGUE
from gpustat_svc.agent.store.records import LogCursor, Records, node_key
from gpustat_svc.cli.known_gpus import KnownDevices, NamedDevice
from gpustat_svc.cli.output import print_notice


class ClearedLog:
    """The kernel log, which is read once, when it is first needed."""

    def __init__(
        self, path: Path | None, host_root: Path | None, records: Records, known: KnownDevices
    ) -> None:
        self._given_path = path
        self._path = path or kernel_log.default_path(host_root or Path("/"))
        self._records = records
        self._known = known

    def unread_faults(self, device: NamedDevice) -> list[str]:
        """Return the codes of the faults that a server would store for a device's unread lines."""
        of_node = self._unread(device, node_key(self._known.hostname))
        events = [event for event in of_node if event.kind is not DriverEventKind.XID]
        if device.gpu:
            of_gpu = self._unread(device, device.gpu.uuid)
            events += [event for event in of_gpu if event.kind is DriverEventKind.XID]
        # The server's --fatal-xids are not known here, but what was cleared before was a fault.
        earlier = cleared_lines.cleared_codes(self._records, device.key)
        return list(dict.fromkeys(fault_code(e) for e in events if _is_fault(e, earlier)))

    def cursors(self, device: NamedDevice, codes: Iterable[str]) -> Iterator[LogCursor]:
        """Yield a cursor for each of these faults of a device."""
        for code in codes:
            lines = cleared_lines.last_lines(self._events, device.address, code)
            if not all(map(cleared_lines.is_unique, lines)):
                _warn(f"The last line about {code} in {self._path} has no time")
                lines = []
            # A cursor without lines keeps the code, so that the command can be tried again.
            yield cleared_lines.cursor_of(self._records, device.key, code, lines, time.time_ns())

    def _unread(self, device: NamedDevice, key: str) -> Iterator[DriverEvent]:
        unread = cleared_lines.unread_events(self._events, self._records, key, self._known.boot_id)
        return (event for event in unread if event.device == device.address)

    @cached_property
    def _events(self) -> list[DriverEvent]:
        if not self._given_path and (cause := self._why_the_default_is_useless()):
            if self._followed_cursors and not self._known.has_server:
                _warn(f"{cause}, and no --kernel-log is given")
            return []
        assert self._path
        try:
            if not self._path.is_fifo():
                return list(kernel_log.read_backlog(self._path, Clock()))
            _warn(f"{self._path} is a FIFO, and reading it would take lines from the server")
        except OSError as error:
            _warn(f"Cannot read the kernel log {self._path}: {error.strerror}")
        return []

    def _why_the_default_is_useless(self) -> str:
        if not self._path:
            return "Cannot read /dev/kmsg"
        # Every line of /dev/kmsg has a sequence number.
        with_lines = (cursor for cursor in self._followed_cursors if cursor.line)
        latest = max(with_lines, key=lambda cursor: cursor.time_ns, default=None)
        return "The server has read a file" if latest and latest.sequence < 0 else ""

    @property
    def _followed_cursors(self) -> list[LogCursor]:
        """The places up to which servers have read a log. There are none if they had no log."""
        keys = {*self._records.gpus, node_key(self._known.hostname)}
        return [cursor for key, cursor in self._records.log_cursors.items() if key in keys]


def _is_fault(event: DriverEvent, earlier_codes: set[str]) -> bool:
    if event.is_fatal is not None:
        return event.is_fatal
    return event.xid in FATAL_IN_CATALOGUE or fault_code(event) in earlier_codes


def _warn(cause: str) -> None:
    print_notice(f"{cause}. If a cleared fault comes back when the server starts, clear it again.")
