"""The table of events. The state database has one, and the server keeps another in memory."""

import heapq
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from gpustat_svc.agent.clock import Clock
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, Event

SECOND_NS = 1_000_000_000
RETENTION_NS = 30 * 86400 * SECOND_NS
# A process deletes no event for its age until it has run this long. Its clock may have been wrong.
EXPIRE_AFTER_UPTIME_SECONDS = 86400
# Two servers that watch one GPU report the same event within this time of each other.
DUPLICATE_WINDOW_NS = 5 * SECOND_NS
MAX_PAGE_BYTES = 1 << 20

SCHEMA = (
    """CREATE TABLE events (
        time_ns INTEGER PRIMARY KEY, device TEXT NOT NULL, code TEXT NOT NULL,
        writer INTEGER NOT NULL, event BLOB NOT NULL)""",
    "CREATE INDEX events_by_device ON events (device, time_ns)",
)


class EventRow(NamedTuple):
    """One stored event."""

    time_ns: int  # This is unique, so it also serves as the page token.
    device: str  # The GPU's UUID, or the host's name for an outage.
    code: str
    writer: int  # The time at which the process that wrote it started.
    event: bytes  # A serialized `Event`.
    buffer_number: int = 0  # Its number in its writer's memory, if it has been there.


class EventQuery(NamedTuple):
    """A request for one page of events."""

    devices: Sequence[str]
    after_ns: int
    page_size: int
    # Returns the part of an event that the caller may see, if there is any.
    visible_part: Callable[[Event], Event | None]


class Page(NamedTuple):
    """Some consecutive events, by their `time_ns`."""

    events: dict[int, Event]
    is_full: bool = False


class Retention:
    """Says which events have expired, by a time that no jump of the clock can put forward."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._started_at, self._started_ns = clock.monotonic(), clock.time_ns()

    @property
    def listed_after_ns(self) -> int:
        steady_ns = self._started_ns + round(self._uptime * SECOND_NS)
        return min(self._clock.time_ns(), steady_ns) - RETENTION_NS

    @property
    def kept_after_ns(self) -> int:
        return self.listed_after_ns if self._uptime >= EXPIRE_AFTER_UPTIME_SECONDS else 0

    @property
    def _uptime(self) -> float:
        return self._clock.monotonic() - self._started_at


def row_of(event: Event, writer: int, hostname: str = "") -> EventRow:
    time_ns, device = event.event_time.ToNanoseconds(), event.uuid or hostname
    return EventRow(time_ns, device, event.code, writer, event.SerializeToString())


def insert(connection: sqlite3.Connection, row: EventRow) -> None:
    """Add an event, unless that very one is there. Another at the same time is put after it."""
    statement = "INSERT OR IGNORE INTO events VALUES (?,?,?,?,?)"
    while not connection.execute(statement, row[:5]).rowcount:
        query = "SELECT event FROM events WHERE time_ns = ?"
        if connection.execute(query, [row.time_ns]).fetchone() == (row.event,):
            return
        row = row._replace(time_ns=row.time_ns + 1)
    statement = "UPDATE event_order SET buffer_number = ? WHERE time_ns = ?"
    connection.execute(statement, (row.buffer_number, row.time_ns))


def is_duplicate(connection: sqlite3.Connection, row: EventRow) -> bool:
    """Return whether another server, running at the same time, has stored the same event."""
    earliest = max(row.time_ns - DUPLICATE_WINDOW_NS, row.writer)
    others = connection.execute(
        """SELECT time_ns, event FROM events
        WHERE device = ? AND time_ns BETWEEN ? AND ? AND code = ? AND writer != ?""",
        (row.device, earliest, row.time_ns + DUPLICATE_WINDOW_NS, row.code, row.writer),
    )
    # Each server has leases of its own.
    return any(
        other.kind != EVENT_KIND_LEASE and other.message == Event.FromString(row.event).message
        for _time_ns, other in _decode(others)
    )


def trim(connection: sqlite3.Connection, max_bytes: int, retention: Retention) -> None:
    """Delete the events that have expired, and more if the database is larger than this.

    The commonest code of each device loses its oldest events first, so a storm displaces only its
    own kind.
    """
    connection.execute("DELETE FROM events WHERE time_ns < ?", [retention.kept_after_ns])
    while _used_bytes(connection) > max_bytes:
        groups = connection.execute(
            "SELECT sum(length(event)), count(*), device, code FROM events GROUP BY device, code"
        ).fetchall()
        if not groups:
            return
        largest = max(groups)[0]
        connection.executemany(
            """DELETE FROM events WHERE time_ns IN (SELECT time_ns FROM events
                WHERE device = ? AND code = ? ORDER BY time_ns LIMIT ?)""",
            [(d, code, 1 + count // 8) for size, count, d, code in groups if size > largest * 0.8],
        )


def read_page(connection: sqlite3.Connection, query: EventQuery, retention: Retention) -> Page:
    # Merging one index scan for each device makes a page's cost independent of the table's size.
    select = "SELECT time_ns, event FROM events WHERE device = ? AND time_ns > ? ORDER BY time_ns"
    after_ns = max(query.after_ns, retention.listed_after_ns)
    scans = [connection.execute(select, (device, after_ns)) for device in set(query.devices)]
    try:
        parts = ((at, query.visible_part(event)) for at, event in _decode(heapq.merge(*scans)))
        return first_page(((at, part) for at, part in parts if part), query.page_size)
    finally:
        for scan in scans:  # An unfinished scan would keep the database locked.
            scan.close()


def first_page(events: Iterable[tuple[int, Event]], page_size: int) -> Page:
    """Return as many of the first events as fit in one response."""
    page, size = {}, 0
    for time_ns, event in events:
        page[time_ns] = event
        size += event.ByteSize()
        if len(page) >= page_size or size >= MAX_PAGE_BYTES:
            return Page(page, is_full=True)
    return Page(page)


def decode(serialized: bytes) -> Event | None:
    """Return a stored event, or None if it is damaged. That must not hide all later ones."""
    try:
        return Event.FromString(serialized)
    except (DecodeError, TypeError):
        return None


def _decode(rows: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, Event]]:
    return ((time_ns, event) for time_ns, serialized in rows if (event := decode(serialized)))


def _used_bytes(connection: sqlite3.Connection) -> int:
    pages, free_pages, page_size = (
        int(connection.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free_pages) * page_size
