"""Numbers the events in the order in which they were stored, which no change of the clock upsets.

The numbers are in a table of their own, which triggers keep. So version 0.2.0 can still write to
the table of events, and its events get numbers too.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.agent.store.event_table import MAX_PAGE_BYTES
from gpustat_svc.agent.store.schema import has_table

PAGE_SIZE = 500

_SCHEMA = (
    # With AUTOINCREMENT, a number is never used again, and only a deletion leaves a gap.
    """CREATE TABLE event_order (
        number INTEGER PRIMARY KEY AUTOINCREMENT, time_ns INTEGER NOT NULL UNIQUE,
        buffer_number INTEGER NOT NULL DEFAULT 0)""",
    "CREATE TABLE deleted_events (device TEXT PRIMARY KEY, last_number INTEGER) WITHOUT ROWID",
    "INSERT INTO event_order (time_ns) SELECT time_ns FROM events ORDER BY time_ns",
    """CREATE TRIGGER number_event AFTER INSERT ON events BEGIN
        INSERT INTO event_order (time_ns) VALUES (new.time_ns); END""",
    """CREATE TRIGGER note_deleted_event AFTER DELETE ON events BEGIN
        REPLACE INTO deleted_events SELECT old.device, max(number, coalesce(
            (SELECT last_number FROM deleted_events WHERE device = old.device), 0))
            FROM event_order WHERE time_ns = old.time_ns;
        DELETE FROM event_order WHERE time_ns = old.time_ns; END""",
)


class NumberedEvent(NamedTuple):
    """One stored event, with its place in the order."""

    number: int
    time_ns: int
    device: str
    writer: int
    buffer_number: int  # The number that it had in its writer's memory, or 0.
    event: bytes


class NumberedPage(NamedTuple):
    """The next events after some number, of all devices."""

    events: Sequence[NumberedEvent] = ()
    end: int = 0  # The page covers the numbers up to this one.
    last_number: int = 0  # The highest number that has been given out.
    # The highest number of a deleted event, by device. It is empty if the page has no gap.
    deleted: Mapping[str, int] = {}
    database_id: str = ""


def create(connection: sqlite3.Connection) -> None:
    """Begin to number the events, unless that has begun."""
    for statement in () if has_table(connection, "event_order") else _SCHEMA:
        connection.execute(statement)


def read_after(connection: sqlite3.Connection, number: int) -> NumberedPage:
    if not has_table(connection, "event_order"):
        return NumberedPage()
    events, size, last_number = [], 0, _last_number(connection)
    rows = connection.execute(
        """SELECT number, time_ns, device, writer, buffer_number, CAST(event AS BLOB)
        FROM event_order JOIN events USING (time_ns) WHERE number > ? ORDER BY number LIMIT ?""",
        (number, PAGE_SIZE),
    )
    for row in rows:
        events.append(event := NumberedEvent(*row))
        if (size := size + len(event.event)) >= MAX_PAGE_BYTES:
            break
    rows.close()  # An unfinished scan would keep the database locked.
    is_full = len(events) == PAGE_SIZE or size >= MAX_PAGE_BYTES
    end = events[-1].number if is_full else last_number
    has_gap = len(events) < end - number
    deleted = dict(connection.execute("SELECT * FROM deleted_events")) if has_gap else {}
    return NumberedPage(events, end, last_number, deleted)


def number_before(connection: sqlite3.Connection, time_ns: int | None) -> int:
    """Return the number that comes before all events from a time on. None means from now on."""
    if not has_table(connection, "event_order"):
        return 0
    query = "SELECT min(number) FROM event_order INDEXED BY sqlite_autoindex_event_order_1"
    (first,) = connection.execute(f"{query} WHERE time_ns >= ?", [time_ns]).fetchone()
    return int(first) - 1 if first else _last_number(connection)


def _last_number(connection: sqlite3.Connection) -> int:
    query = "SELECT max(seq) FROM sqlite_sequence WHERE name = 'event_order'"
    return int(connection.execute(query).fetchone()[0] or 0)
