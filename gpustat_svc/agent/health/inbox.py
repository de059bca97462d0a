"""Holds the driver's events until their GPU is known, and leaves out log lines read before."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind, LogLine
from gpustat_svc.agent.health.verdicts import REPEAT_WINDOW_SECONDS
from gpustat_svc.agent.store.records import LogCursor
from gpustat_svc.agent.store.store import StateStore

# The limit is for each XID of each GPU, so that a storm of one cannot push out another.
MAX_WAITING_EVENTS = 100
NODE = "node"  # This stands for the address in `take`, to get the events that are of no GPU.

# An event, after its number in the order of arrival.
_Entry = tuple[int, DriverEvent]


class Inbox:
    """Events from NVML and the kernel log. Those about hidden GPUs are never taken out."""

    def __init__(self, store: StateStore, boot_id: str, clock: Clock) -> None:
        self._clock = clock
        self._store = store
        self._boot_id = boot_id
        self._numbers = itertools.count()
        # Each device has one set of queues for new events, and one for the log's backlog. A set has
        # one queue for each XID.
        self._waiting: dict[tuple[str, bool], defaultdict[object, deque[_Entry]]] = {}
        self._boot_number = -1  # The events before this number are from an earlier boot.
        self._log_is_caught_up = False
        # Each GPU's cursor as it was stored when this server began, by UUID.
        self._resumed_from: dict[str, LogCursor | None] = {}
        # The newest line about each GPU that is not yet stored as its cursor, by UUID.
        self._last_lines: dict[str, LogLine] = {}

    @property
    def failed_addresses(self) -> set[str]:
        """The GPUs that the waiting lines of the log say have failed."""
        queues = (self._waiting.get((NODE, is_backlog)) for is_backlog in (True, False))
        events = (
            event for each in queues if each for queue in each.values() for _number, event in queue
        )
        return {event.device for event in events if event.kind is DriverEventKind.GPU_FAILED}

    def add(self, events: Iterable[DriverEvent]) -> None:
        cursor_lines = {cursor.line for cursor in self._store.records.log_cursors.values()}
        for event in events:
            number, line = next(self._numbers), event.log_line
            if event.kind is DriverEventKind.BOOT:
                self._boot_number = number
                continue
            device = event.device if event.kind is DriverEventKind.XID else NODE
            if (key := (device, event.is_backlog)) not in self._waiting:
                self._waiting[key] = defaultdict(lambda: deque(maxlen=MAX_WAITING_EVENTS))
            # A cursor's line has a queue of its own, because it marks where unread lines begin.
            is_cursor = line and line.text and line.text in cursor_lines
            queue = "cursor" if is_cursor else (event.device, event.xid, event.is_fatal)
            self._waiting[key][queue].append((number, event))

    def add_from_log(self, events: Iterable[DriverEvent], is_caught_up: bool) -> None:
        """Add some lines of the kernel log. They wait until all its old lines have been added."""
        self.add(events)
        self._log_is_caught_up = is_caught_up

    def take(self, uuid: str, address: str) -> Iterator[tuple[DriverEvent, bool]]:
        """Yield a GPU's events, each with whether it is only history and must change no health."""
        yield from ((event, False) for _number, event in self._pop(uuid))
        if not (self._log_is_caught_up and address):
            return
        cursor = self._store.records.log_cursors.get(uuid)
        # Without the stored cursor, there is no telling which of the old lines are unread.
        if self._store.is_loaded:
            self._resumed_from.setdefault(uuid, cursor)
            if backlog := self._pop(address, is_backlog=True):
                yield from self._take_backlog(uuid, backlog, cursor)
        for _number, event in self._pop(address):
            if event.log_line and not self._was_read(event.log_line, uuid):
                self._last_lines[uuid] = event.log_line
                yield event, False
        if self._store.is_loaded and (uuid in self._last_lines or not cursor):
            sequence, text, _is_backlog = self._last_lines.pop(uuid, LogLine(-1, "", False))
            self._store.put(LogCursor(uuid, self._clock.time_ns(), self._boot_id, sequence, text))

    def _take_backlog(
        self, uuid: str, entries: list[_Entry], cursor: LogCursor | None
    ) -> Iterator[tuple[DriverEvent, bool]]:
        lines = [event.log_line for _number, event in entries if event.log_line]
        texts = [line.text for line in lines]
        start = (
            texts.index(cursor.line) + 1 if cursor and cursor.line and cursor.line in texts else 0
        )
        unread = [n for n in range(start, len(lines)) if not self._was_read(lines[n], uuid)]
        if unread:
            self._last_lines.setdefault(uuid, lines[unread[-1]])
        listed_at: dict[int | None, float] = {}
        for number, event in (entries[position] for position in unread):
            if cursor:  # The kernel's clock drifts, but the line is newer than the cursor.
                event = event._replace(time_ns=max(event.time_ns, cursor.time_ns))
            # Nothing shows whether a GPU was reset since a line from before the first server. But
            # NVML shows whether a GPU that failed is back.
            if (cursor or event.kind is DriverEventKind.GPU_FAILED) and number > self._boot_number:
                yield event, False
            elif abs(event.at - listed_at.get(event.xid, -math.inf)) >= REPEAT_WINDOW_SECONDS:
                listed_at[event.xid] = event.at
                yield event, True

    def _pop(self, device: str, *, is_backlog: bool = False) -> list[_Entry]:
        queues = self._waiting.pop((device, is_backlog), None)
        return sorted(itertools.chain(*queues.values())) if queues else []

    def _was_read(self, line: LogLine, uuid: str) -> bool:
        """Return whether a line's sequence number shows that an earlier server has read it."""
        cursor = self._resumed_from.get(uuid)
        is_same_boot = cursor and cursor.boot_id == self._boot_id
        return bool(cursor and is_same_boot and 0 <= line.sequence <= cursor.sequence)
