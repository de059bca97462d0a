"""The part of `clear-faults` that reads the kernel log. cleared_lines.py says why it does."""

import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health import cleared_lines, kernel_log
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.store.records import LogCursor, Records
from gpustat_svc.cli.known_gpus import NamedDevice
from gpustat_svc.cli.output import print_notice


class ClearedLog:
    """The kernel log, which is read at most once, when the first cursor is needed."""

    def __init__(
        self, path: Path | None, host_root: Path | None, records: Records, *, has_server: bool
    ) -> None:
        self._path = path or kernel_log.default_path(host_root or Path("/"))
        self._records = records
        # Only servers that read a log store a cursor under a GPU's own UUID.
        was_followed = not records.log_cursors.keys().isdisjoint(records.gpus)
        self._may_have_unread_lines = was_followed and not has_server

    def cursors(self, device: NamedDevice) -> Iterator[LogCursor]:
        """Yield a cursor for each fault that is being cleared on a device, or was before."""
        gpu, faults = device.gpu, device.node_faults
        uuid = gpu.uuid if gpu else faults[0].uuid
        address = pci_address(gpu.pci_bus_id) if gpu else faults[0].address
        earlier = cleared_lines.cleared_codes(self._records, uuid)
        codes = {*earlier, *self._records.faults(uuid), *(fault.code for fault in faults)}
        if device.missing_gpus:
            codes.add(ConditionCode.GPU_MISSING.value)
        for code in sorted(codes):
            lines = cleared_lines.last_lines(self._events, address, code)
            if not all(map(cleared_lines.is_unique, lines)):
                _warn(f"The last line about {code} in {self._path} has no time")
                lines = []
            # A cursor without lines keeps the code, so that the command can be tried again.
            if lines or code not in earlier:
                yield cleared_lines.cursor_of(uuid, code, lines, time.time_ns())

    @cached_property
    def _events(self) -> list[DriverEvent]:
        try:
            if self._path and self._path.is_fifo():
                _warn(f"{self._path} is a FIFO, and reading it would take lines from the server")
            elif self._path:
                return list(kernel_log.read_backlog(self._path, Clock()))
            elif self._may_have_unread_lines:
                _warn("Cannot read /dev/kmsg, and no --kernel-log is given")
        except OSError as error:
            _warn(f"Cannot read the kernel log {self._path}: {error.strerror}")
        return []


def _warn(cause: str) -> None:
    print_notice(f"{cause}. If a cleared fault comes back when the server starts, clear it again.")
