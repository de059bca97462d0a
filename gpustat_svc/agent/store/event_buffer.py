"""The events that are kept in memory until they are written, or for good if they cannot be."""

import sqlite3
from collections.abc import Iterable

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store import event_table
from gpustat_svc.agent.store.event_table import EventQuery, EventRow, Page

MAX_BUFFER_BYTES = 4 << 20
# The size is checked once in this many events, because the check costs more than adding one.
TRIM_PERIOD = 32


class EventBuffer:
    """An event table in memory, which is paged and trimmed by the same rules as the one on disk."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self._added_count = 0
        for statement in event_table.SCHEMA:
            self._connection.execute(statement)

    def add(self, row: EventRow) -> None:
        event_table.insert(self._connection, row)
        self._added_count += 1
        if not self._added_count % TRIM_PERIOD:
            event_table.trim(self._connection, MAX_BUFFER_BYTES, self._clock.time_ns())

    def oldest(self, count: int) -> list[EventRow]:
        rows = self._connection.execute("SELECT * FROM events ORDER BY time_ns LIMIT ?", [count])
        return [EventRow(*row) for row in rows]

    def remove(self, rows: Iterable[EventRow]) -> None:
        times = ([row.time_ns] for row in rows)
        self._connection.executemany("DELETE FROM events WHERE time_ns = ?", times)

    def read_page(self, query: EventQuery) -> Page:
        return event_table.read_page(self._connection, query, self._clock.time_ns())
