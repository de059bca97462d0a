"""Holds the driver's events until their GPU is known, and leaves out log lines read before."""

import itertools
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind, LogLine
from gpustat_svc.agent.health.cleared_lines import cleared_positions
from gpustat_svc.agent.health.log_cursors import identity, is_past, is_recognisable_if_moved
from gpustat_svc.agent.health.verdicts import REPEAT_WINDOW_SECONDS
from gpustat_svc.agent.health.xids import NVLINK_XIDS
from gpustat_svc.agent.store.records import LogCursor
from gpustat_svc.agent.store.store import StateStore

# The limit is for each XID of each GPU, so that a storm of one cannot push out another.
MAX_WAITING_EVENTS = 100
MAX_REMEMBERED_LINES = 10_000
NODE = "node"  # This stands for the address in `take`, to get the events that are of no GPU.

_NO_LINE = LogLine(-1, "", False)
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
        self._started_ns = clock.time_ns()
        # Each GPU's cursor as this server first loaded it, by UUID. Another server may move it on.
        self._resumed_from: Mapping[str, LogCursor] | None = None
        store.subscribe(self._note_cursors)
        # The numbers of the log's first lines that are, or may be, some cursor's, by their hashes.
        self._cursor_numbers: dict[int, int] = {}
        self._seen: OrderedDict[int, None] = OrderedDict()  # The hashes of the latest lines.
        # The newest line about each GPU that is not yet stored as its cursor, by UUID.
        self._last_lines: dict[str, tuple[int, LogLine]] = {}

    @property
    def failed_addresses(self) -> set[str]:
        """The GPUs that the waiting lines of the log say have failed."""
        queues = (self._waiting.get((NODE, is_backlog)) for is_backlog in (True, False))
        events = (
            event for each in queues if each for queue in each.values() for _number, event in queue
        )
        return {event.device for event in events if event.kind is DriverEventKind.GPU_FAILED}

    def add(self, events: Iterable[DriverEvent]) -> None:
        cursor_lines = {identity(cursor.line) for cursor in (self._resumed_from or {}).values()}
        for event in events:
            number, line = next(self._numbers), event.log_line
            if event.kind is DriverEventKind.BOOT:
                self._boot_number = number
                if event.is_backlog:  # The kernel's numbers and times begin anew with each boot.
                    self._seen.clear()
                continue
            text = identity(line.text) if line else ""
            if line and is_recognisable_if_moved(line) and self._is_fed_again(event.kind, text):
                continue
            device = event.device if event.kind is DriverEventKind.XID else NODE
            if (key := (device, event.is_backlog)) not in self._waiting:
                self._waiting[key] = defaultdict(lambda: deque(maxlen=MAX_WAITING_EVENTS))
            self._waiting[key][event.device, event.xid, event.is_fatal].append((number, event))
            may_be_cursor = text in cursor_lines or not self._store.is_loaded
            if text and may_be_cursor and not self._log_is_caught_up:
                self._cursor_numbers[hash(text)] = number

    def add_from_log(self, events: Iterable[DriverEvent], is_caught_up: bool) -> None:
        """Add some lines of the kernel log. They wait until all its old lines have been added."""
        self.add(events)
        self._log_is_caught_up = is_caught_up

    def take(self, uuid: str, address: str) -> Iterator[tuple[DriverEvent, bool]]:
        """Yield a GPU's events, each with whether it is only history and must change no health."""
        yield from ((event, False) for _number, event in self._pop(uuid))
        if not (self._log_is_caught_up and address):
            return
        cursor, entries = self._store.records.log_cursors.get(uuid), self._pop(address)
        # Without the stored cursor, there is no telling which of the old lines are unread.
        if self._store.is_loaded:
            entries[:0] = self._pop(address, is_backlog=True)
        yield from self._take_unread(uuid, entries, cursor) if entries else ()
        if self._store.is_loaded and (uuid in self._last_lines or not cursor):
            _number, line = self._last_lines.pop(uuid, (0, _NO_LINE))
            # A server beside this one may be further on, and a cursor must never move back.
            if not (cursor and is_past(cursor, line, self._boot_id)):
                now_ns = self._clock.time_ns()
                self._store.put(LogCursor(uuid, now_ns, self._boot_id, line.sequence, line.text))

    def copy_cursor(self, source: str, target: str) -> None:
        """Let the log's lines about `target` count from where those about `source` were read."""
        if cursor := _as_newer_cursor(self._store.records.log_cursors, source, target):
            self._store.put(cursor)
        if cursor := _as_newer_cursor(resumed_from := self._resumed_from or {}, source, target):
            self._resumed_from = {**resumed_from, target: cursor}

    def _take_unread(
        self, uuid: str, entries: list[_Entry], cursor: LogCursor | None
    ) -> Iterator[tuple[DriverEvent, bool]]:
        listed_at: dict[int | None, float] = {}
        cleared = cleared_positions([event for _number, event in entries], self._store.records)
        for position, (number, event) in enumerate(entries):
            if not (line := event.log_line):
                continue
            is_this_boot = number > self._boot_number
            if not self._was_read(number, line, uuid):
                last = (number, line if is_this_boot else line._replace(sequence=-1))
                self._last_lines[uuid] = max(last, self._last_lines.get(uuid, last))
            elif not self._may_be_needed_again(event, uuid):
                continue
            if cursor and line.is_backlog:  # The kernel's clock drifts, but the line is the newer.
                event = event._replace(time_ns=max(event.time_ns, cursor.time_ns))
            # Nothing shows whether a GPU was reset since a line from before the first server. But
            # NVML shows whether a GPU that failed is back.
            is_current = cursor or not line.is_backlog or event.kind is DriverEventKind.GPU_FAILED
            if is_current and is_this_boot and position not in cleared:
                yield event, False
            elif abs(event.at - listed_at.get(event.xid, -math.inf)) >= REPEAT_WINDOW_SECONDS:
                listed_at[event.xid] = event.at
                yield event, True

    def _is_fed_again(self, kind: DriverEventKind, text: str) -> bool:
        """Return whether a line has come before, as when the log's writer is restarted."""
        is_known, self._seen[hash((kind, text))] = hash((kind, text)) in self._seen, None
        if len(self._seen) > MAX_REMEMBERED_LINES:
            self._seen.popitem(last=False)
        return is_known

    def _pop(self, device: str, *, is_backlog: bool = False) -> list[_Entry]:
        queues = self._waiting.pop((device, is_backlog), None)
        return sorted(itertools.chain(*queues.values())) if queues else []

    def _note_cursors(self) -> None:
        if self._resumed_from is None:
            self._resumed_from = self._store.records.log_cursors

    def _was_read(self, number: int, line: LogLine, uuid: str) -> bool:
        """Return whether an earlier server has read a line, by its place or sequence number."""
        if not (cursor := (self._resumed_from or {}).get(uuid)):
            return False
        is_before_cursor = number <= self._cursor_numbers.get(hash(identity(cursor.line)), -1)
        return is_before_cursor or is_past(cursor, line, self._boot_id)

    def _may_be_needed_again(self, event: DriverEvent, uuid: str) -> bool:
        """Return whether a line excuses an XID, and was only just read by a server beside this."""
        is_excuse = event.xid in NVLINK_XIDS and event.is_fatal is False
        return is_excuse and (self._resumed_from or {})[uuid].time_ns >= self._started_ns


def _as_newer_cursor(
    cursors: Mapping[str, LogCursor], source: str, target: str
) -> LogCursor | None:
    """Return the cursor of `source` as one of `target`, unless that has a later one itself."""
    cursor, own = cursors.get(source), cursors.get(target)
    if not cursor or (own and own.time_ns >= cursor.time_ns):
        return None
    return cursor._replace(uuid=target)
