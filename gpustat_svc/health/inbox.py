"""Holds the driver's events until their GPU is known, and leaves out log lines read before."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from gpustat_svc.sources.kernel_log import pci_address
from gpustat_svc.sources.source import DriverEvent
from gpustat_svc.state.records import LogCursor
from gpustat_svc.state.store import StateStore
from gpustat_svc.v1.snapshot_pb2 import Gpu

# The limit is for each XID of each GPU, so that a storm of one cannot push out another.
MAX_WAITING_EVENTS = 100

_Waiting = defaultdict[int | None, deque[tuple[int, DriverEvent]]]


class Inbox:
    """Events from NVML and the kernel log. Those about hidden GPUs are never taken out."""

    def __init__(self, store: StateStore, boot_id: str) -> None:
        self._store = store
        self._boot_id = boot_id
        self._numbers = itertools.count()
        self._waiting: dict[str, _Waiting] = {}  # By the device, and then by the XID.
        # Where each GPU's lines were read up to when this server began. None if it was first.
        self._resumed_from: dict[str, LogCursor | None] = {}
        self._log_is_caught_up = False

    def add(self, events: Iterable[DriverEvent]) -> None:
        for event in events:
            if event.device not in self._waiting:
                self._waiting[event.device] = defaultdict(lambda: deque(maxlen=MAX_WAITING_EVENTS))
            self._waiting[event.device][event.xid].append((next(self._numbers), event))

    def add_from_log(self, events: Iterable[DriverEvent], is_caught_up: bool) -> None:
        """Add some lines of the kernel log. They wait until all its old lines have been added."""
        self.add(events)
        self._log_is_caught_up = is_caught_up

    def take(self, gpu: Gpu) -> Iterator[tuple[DriverEvent, bool]]:
        """Yield a GPU's events, each with whether it is from before any server watched the log."""
        yield from ((event, False) for event in self._pop(gpu.uuid))
        if not (self._log_is_caught_up and gpu.uuid and gpu.pci_bus_id):
            return
        cursor = self._store.records.log_cursors.get(gpu.uuid)
        resumed_from = self._resumed_from.setdefault(gpu.uuid, cursor)
        events = self._pop(pci_address(gpu.pci_bus_id)) if self._waiting else []
        if cursor:
            events = [e for e in _after_line(events, cursor) if not self._precedes(e, resumed_from)]
        for event in events:
            is_backlog = bool(event.log_line and event.log_line.is_backlog)
            if cursor and is_backlog:  # The kernel's clock drifts, but the line is not that old.
                event = event._replace(time_ns=max(event.time_ns, cursor.time_ns))
            yield event, is_backlog and not cursor
        if events and (line := events[-1].log_line):
            self._store.put(
                LogCursor(gpu.uuid, time.time_ns(), self._boot_id, line.sequence, line.text)
            )
        elif not cursor:
            self._store.put(LogCursor(gpu.uuid, time.time_ns(), self._boot_id))

    def _pop(self, device: str) -> list[DriverEvent]:
        queues = self._waiting.pop(device, None)
        return [event for _, event in sorted(itertools.chain(*queues.values()))] if queues else []

    def _precedes(self, event: DriverEvent, cursor: LogCursor | None) -> bool:
        """Return whether a line's sequence number shows that an earlier server has read it."""
        assert event.log_line
        sequence = event.log_line.sequence
        return bool(cursor and cursor.boot_id == self._boot_id and 0 <= sequence <= cursor.sequence)


def _after_line(events: list[DriverEvent], cursor: LogCursor) -> list[DriverEvent]:
    """Return the events after the cursor's own line, or all of them if the log no longer has it."""
    for count, event in enumerate(events, start=1):
        line = event.log_line
        if cursor.line and line and line.is_backlog and line.text == cursor.line:
            return events[count:]
    return events
