"""The tables of usage, in the state database or in memory. docs/state.md lists them.

`usage_spans` has the time that has been counted for each device, and a write adds only what is not
in it yet. So neither a second server nor a repeated write can count anything twice.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpustat_svc.agent.store.schema import has_table
from gpustat_svc.agent.usage import segments
from gpustat_svc.agent.usage.segments import MIN_JUMP_MS, QUARTER_MS, Segment, Unwritten
from gpustat_svc.agent.usage.shares import Device, Holder, Share

RETENTION_MS = 400 * 86_400_000
DAY_QUARTERS = 96
# Together, these limits keep the tables under 16 MiB, which leaves most of the file to the events.
MAX_ROWS, MAX_SPANS, ROWS_PER_SERIES = 560_000, 10_000, 12

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS usage_series (
        id INTEGER PRIMARY KEY, hostname TEXT, uuid TEXT, mig_uuid TEXT, user TEXT, namespace TEXT,
        UNIQUE (uuid, mig_uuid, user, namespace, hostname))""",
    """CREATE TABLE IF NOT EXISTS usage_rows (
        series INTEGER, quarter INTEGER, quarters INTEGER, held_ms INTEGER, busy_ms INTEGER,
        unmeasured_ms INTEGER, PRIMARY KEY (series, quarter)) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS usage_spans (
        hostname TEXT, uuid TEXT, mig_uuid TEXT, boot_id TEXT, start_ms INTEGER, end_ms INTEGER,
        offset_ms INTEGER, PRIMARY KEY (uuid, boot_id, end_ms, mig_uuid)) WITHOUT ROWID""",
)
_ADD_ROW = """INSERT INTO usage_rows VALUES (?,?,?,?,?,?)
    ON CONFLICT (series, quarter) DO UPDATE SET quarters = max(quarters, excluded.quarters),
    held_ms = held_ms + excluded.held_ms, busy_ms = busy_ms + excluded.busy_ms,
    unmeasured_ms = unmeasured_ms + excluded.unmeasured_ms"""
_SUMS = "total(held_ms), total(busy_ms), total(unmeasured_ms)"
# Naming every series lets SQLite use the primary key.
_BEFORE = "series IN (SELECT id FROM usage_series) AND quarter < :quarter"


class Span(NamedTuple):
    """A time in which a device was observed. Its times are like those of a `Segment`."""

    hostname: str
    uuid: str
    mig_uuid: str
    boot_id: str
    start: int
    end: int
    offset: int

    @property
    def period(self) -> segments.Period:
        return self.start + self.offset, self.end + self.offset


def exist(connection: sqlite3.Connection) -> bool:
    return has_table(connection, "usage_spans")


def add(connection: sqlite3.Connection, unwritten: Unwritten) -> None:
    """Store the time that no server has counted yet."""
    for statement in _SCHEMA:
        connection.execute(statement)
    for device in unwritten.segments:
        if new := uncounted(connection, unwritten, device):
            _add_spans(connection, unwritten, device, new)
            _add_rows(connection, unwritten.hostname, device, new)


def uncounted(
    connection: sqlite3.Connection, unwritten: Unwritten, device: Device
) -> list[Segment]:
    """Return the parts of a device's segments that are not in the tables."""
    own = unwritten.segments[device]
    # A GPU and its MIG devices are the same hardware, about whose mode two servers can disagree.
    taken = [
        (span.start, span.end)
        for span in _spans_since(connection, unwritten.boot_id, device, own)
        if span.mig_uuid in ("", device.mig_uuid) or not device.mig_uuid
    ]
    return list(segments.outside(own, segments.union(taken)))


def spans(connection: sqlite3.Connection) -> list[Span]:
    return list(map(_span, connection.execute("SELECT * FROM usage_spans").fetchall()))


def series(connection: sqlite3.Connection) -> Iterator[tuple[int, str, Device, Holder]]:
    """Yield the ID, host name, device and holder of each series."""
    for number, *names in connection.execute("SELECT * FROM usage_series").fetchall():
        _check(names, [str] * 5)
        yield number, names[0], Device(*names[1:3]), Holder(*names[3:])


def sum_within(connection: sqlite3.Connection, number: int, first: int, last: int) -> Share:
    """Return the sum of a series' rows that lie wholly between the starts of two quarters."""
    query = f"""SELECT {_SUMS} FROM usage_rows
        WHERE series = ?1 AND quarter >= ?2 AND quarter < ?3 AND quarter + quarters <= ?3"""
    return Share(*connection.execute(query, (number, first, last)).fetchone())


def rows_across(
    connection: sqlite3.Connection, number: int, time_ms: int
) -> dict[segments.Period, Share]:
    """Return the rows of a series that begin before a time, and end after it."""
    query = f"""SELECT quarter * {QUARTER_MS} AS start_ms,
            (quarter + quarters) * {QUARTER_MS} AS end_ms, {_SUMS}
        FROM usage_rows WHERE series = ?1 AND quarter BETWEEN ?2 - {DAY_QUARTERS} AND ?2
        AND start_ms < ?3 AND end_ms > ?3 GROUP BY quarter"""
    rows = connection.execute(query, (number, time_ms // QUARTER_MS, time_ms)).fetchall()
    return {(start, end): Share(*sums) for start, end, *sums in rows}


def trim(connection: sqlite3.Connection, now_ms: int, max_rows: int) -> None:
    """Delete what has expired. If there are still too many rows, join the oldest."""
    # Age is measured in observed time too, because no wrong clock can add to that.
    kept_ms = 0
    for start, end in reversed(segments.union(span.period for span in spans(connection))):
        if (kept_ms := kept_ms + end - start) > RETENTION_MS:
            oldest_ms = min(start + kept_ms, now_ms) - RETENTION_MS
            _delete_before(connection, oldest_ms // QUARTER_MS // DAY_QUARTERS * DAY_QUARTERS)
            break
    for quarters in (4, DAY_QUARTERS, None):
        while _size(connection) > max_rows and _shrink_oldest(connection, quarters):
            pass
    # A driver that fails every few seconds makes many short spans, whose time becomes unobserved.
    connection.execute(
        """DELETE FROM usage_spans WHERE end_ms - start_ms <= (
            SELECT end_ms - start_ms FROM usage_spans ORDER BY 1 DESC LIMIT 1 OFFSET ?)""",
        [MAX_SPANS],
    )


def _size(connection: sqlite3.Connection) -> int:
    query = "SELECT (SELECT count(*) FROM usage_rows) + ? * (SELECT count(*) FROM usage_series)"
    return int(connection.execute(query, [ROWS_PER_SERIES]).fetchone()[0])


def _shrink_oldest(connection: sqlite3.Connection, quarters: int | None) -> bool:
    """Join the oldest days' shorter rows into rows of this length, or for None delete a day.

    Returns False if there were none.
    """
    query = "SELECT min(quarter + 0) FROM usage_rows WHERE quarters < coalesce(?, quarters + 1)"
    if (oldest := connection.execute(query, [quarters]).fetchone()[0]) is None:
        return False
    day = int(oldest) // DAY_QUARTERS
    if not quarters:
        return _delete_before(connection, (day + 1) * DAY_QUARTERS)
    values = {"quarter": (day + 3) * DAY_QUARTERS, "quarters": quarters}
    shorter = f"FROM usage_rows WHERE {_BEFORE} AND quarters < :quarters"
    query = f"SELECT series, quarter / :quarters * :quarters, :quarters, {_SUMS} {shorter}"
    joined = connection.execute(f"{query} GROUP BY 1, 2", values).fetchall()
    connection.execute(f"DELETE {shorter}", values)
    connection.executemany(_ADD_ROW, joined)
    return bool(joined)


def _delete_before(connection: sqlite3.Connection, quarter: int) -> bool:
    """Make all time before a quarter unobserved, and return whether it had any rows."""
    values = {"quarter": quarter, "time": quarter * QUARTER_MS}
    count = connection.execute(f"DELETE FROM usage_rows WHERE {_BEFORE}", values).rowcount
    for statement in (
        "DELETE FROM usage_series WHERE NOT EXISTS (SELECT 1 FROM usage_rows WHERE series = id)",
        "DELETE FROM usage_spans WHERE end_ms + offset_ms <= :time",
        "UPDATE usage_spans SET start_ms = :time - offset_ms WHERE start_ms + offset_ms < :time",
    ):
        connection.execute(statement, values)
    return count > 0


def _spans_since(
    connection: sqlite3.Connection, boot_id: str, device: Device, own: Iterable[Segment]
) -> list[Span]:
    """Return the spans of a device's whole GPU that do not end before these segments begin."""
    query = "SELECT * FROM usage_spans WHERE uuid = ? AND boot_id = ? AND end_ms >= ?"
    rows = connection.execute(query, (device.uuid, boot_id, min(part.start for part in own)))
    return list(map(_span, rows.fetchall()))


def _add_spans(
    connection: sqlite3.Connection, unwritten: Unwritten, device: Device, new: Sequence[Segment]
) -> None:
    hostname, boot_id, _segments = unwritten
    stored = _spans_since(connection, boot_id, device, new)
    stored = [span for span in stored if span.mig_uuid == device.mig_uuid]
    added = [Span(hostname, *device, boot_id, part.start, part.end, part.offset) for part in new]
    joined: list[Span] = []
    for span in sorted(stored + added, key=lambda span: span.start):
        last = joined[-1] if joined else None
        if last and span.start <= last.end and abs(span.offset - last.offset) < MIN_JUMP_MS:
            joined[-1] = last._replace(end=max(last.end, span.end))
        else:
            joined.append(span)
    connection.executemany(
        "DELETE FROM usage_spans WHERE uuid = ? AND boot_id = ? AND end_ms = ? AND mig_uuid = ?",
        [(span.uuid, span.boot_id, span.end, span.mig_uuid) for span in stored],
    )
    connection.executemany("REPLACE INTO usage_spans VALUES (?,?,?,?,?,?,?)", joined)


def _add_rows(
    connection: sqlite3.Connection, hostname: str, device: Device, new: Iterable[Segment]
) -> None:
    sums: dict[Holder, dict[int, Share]] = {}
    for segment in new:
        for quarter, part in segments.by_quarter(segment) if segment.shares else ():
            for holder, share in part.shares.items():
                own = sums.setdefault(holder, {})
                own[quarter] = own.get(quarter, Share()).plus(share, part.end - part.start)
    for holder, by_quarter in sums.items():
        names = (hostname, *device, *holder)
        connection.execute("INSERT OR IGNORE INTO usage_series VALUES (NULL,?,?,?,?,?)", names)
        query = """SELECT id FROM usage_series
            WHERE (hostname, uuid, mig_uuid, user, namespace) = (?,?,?,?,?)"""
        (number,) = connection.execute(query, names).fetchone()
        # Rounding down keeps the sum of a GPU's holders within the time that has passed.
        rows = [(number, quarter, 1, *map(int, total)) for quarter, total in by_quarter.items()]
        connection.executemany(_ADD_ROW, rows)


def _span(row: Sequence[Any]) -> Span:
    _check(row, [str] * 4 + [int] * 3)
    return Span(*row)


def _check(row: Sequence[object], types: Sequence[type]) -> None:
    if len(row) != len(types) or not all(map(isinstance, row, types)):
        raise sqlite3.DatabaseError("a row of its usage has invalid values")
