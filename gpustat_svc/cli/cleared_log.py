"""The part of `clear-faults` that reads the kernel log. cleared_lines.py says why it does."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health import cleared_lines, log_reader
from gpustat_svc.agent.health.wording import fault_code
from gpustat_svc.agent.store.records import LogCursor, Records, node_key
from gpustat_svc.cli.known_gpus import KnownDevices, NamedDevice
from gpustat_svc.cli.output import print_notice


class ClearedLog:
    """The kernel log, which is read once, when it is first needed."""

    def __init__(
        self, path: Path | None, host_root: Path | None, records: Records, known: KnownDevices
    ) -> None:
        self._given_path = path
        self._path = path or log_reader.default_path(host_root or Path("/"))
        self._host_root = host_root
        self._records = records
        self._known = known

    def addresses(self) -> set[str]:
        """Return the PCI addresses of the NVSwitches and failed GPUs that the log tells of."""
        kinds = (DriverEventKind.SXID, DriverEventKind.GPU_FAILED)
        return {event.device for event in self._events if event.kind in kinds}

    def unread_codes(self, device: NamedDevice) -> list[str]:
        """Return the codes in a device's unread lines. Only the server knows which are fatal."""
        key = device.gpu.uuid if device.gpu else node_key(self._known.hostname)
        unread = cleared_lines.unread_events(self._events, self._records, key, self._known.boot_id)
        codes = (
            fault_code(event)
            for event in unread
            if event.device == device.address and event.is_fatal is not False
            if (event.kind is DriverEventKind.XID) == bool(device.gpu)
        )
        return list(dict.fromkeys(codes))

    def cursors(self, device: NamedDevice, codes: Iterable[str]) -> Iterator[LogCursor]:
        """Yield a cursor for each of these codes that the log has about a device."""
        for code in codes:
            lines = cleared_lines.last_lines(self._events, device.address, code)
            if not all(map(cleared_lines.is_unique, lines)):
                _warn(f"The last line about {code} in {self._path} has no time")
            elif lines:
                now_ns = time.time_ns()
                yield cleared_lines.cursor_of(self._records, device.key, code, lines, now_ns)

    @cached_property
    def _events(self) -> list[DriverEvent]:
        if not self._given_path and (cause := self._why_kmsg_is_not_read()):
            if self._followed_cursors and not self._known.has_server:
                _warn(f"{cause}, and no --kernel-log is given")
            return []
        assert self._path
        try:
            if not self._path.is_fifo():
                reader = log_reader.LogReader(self._path, self._host_root, Clock(), self._warn_of)
                return list(reader.backlog())
            _warn(f"{self._path} is a FIFO, and reading it would take lines from the server")
        except OSError as error:
            self._warn_of(error)
        return []

    def _warn_of(self, error: OSError) -> None:
        _warn(f"Cannot read the kernel log {error.filename or self._path}: {error.strerror}")

    def _why_kmsg_is_not_read(self) -> str:
        """Return why /dev/kmsg cannot stand for the server's log, or "" if it can."""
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


def _warn(cause: str) -> None:
    print_notice(f"{cause}. If a cleared fault comes back when the server starts, clear it again.")
