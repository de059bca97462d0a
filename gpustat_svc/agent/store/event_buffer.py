"""The events that are kept in memory until they are written, or for good if they cannot be."""

import sqlite3
from collections.abc import Sequence

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store import event_order, event_table
from gpustat_svc.agent.store.event_order import NumberedPage
from gpustat_svc.agent.store.event_table import EventQuery, EventRow, Page, Retention

MAX_BUFFER_BYTES = 4 << 20
# The size is checked once in this many events, because the check costs more than adding one.
TRIM_PERIOD = 32


class EventBuffer:
    """An event table in memory, which is paged and trimmed by the same rules as the one on disk."""

    def __init__(self, clock: Clock) -> None:
        self._retention = Retention(clock)
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self._added_count = 0
        for statement in event_table.SCHEMA:
            self._connection.execute(statement)
        event_order.create(self._connection)

    def add(self, row: EventRow) -> None:
        event_table.insert(self._connection, row)
        self._added_count += 1
        if not self._added_count % TRIM_PERIOD:
            event_table.trim(self._connection, MAX_BUFFER_BYTES, self._retention)

    def oldest(self, count: int) -> list[EventRow]:
        rows = self._connection.execute(
            """SELECT events.*, number FROM event_order JOIN events USING (time_ns)
            ORDER BY number LIMIT ?""",
            [count],
        )
        return [EventRow(*row) for row in rows]

    def remove(self, rows: Sequence[EventRow]) -> None:
        """Forget some events that have been written."""
        # Their numbers go first, so that they do not count as lost.
        for table in ("event_order", "events"):
            times = ([row.time_ns] for row in rows)
            self._connection.executemany(f"DELETE FROM {table} WHERE time_ns = ?", times)

    def has(self, number: int) -> bool:
        """Return whether any event up to this number is yet to be written."""
        query = "SELECT 1 FROM event_order WHERE number <= ?"
        return bool(self._connection.execute(query, [number]).fetchone())

    def read_page(self, query: EventQuery) -> Page:
        return event_table.read_page(self._connection, query, self._retention)

    def read_after(self, number: int) -> NumberedPage:
        return event_order.read_after(self._connection, number)

    def number_before(self, time_ns: int | None) -> int:
        return event_order.number_before(self._connection, time_ns)
