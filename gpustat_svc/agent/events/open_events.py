"""The table of what is still going on, from which a server that starts knows what is old news."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc.agent.store.database import StateError, Statements
from gpustat_svc.agent.store.event_table import decode
from gpustat_svc.agent.store.schema import has_table
from gpustat_svc.agent.store.store import RETRY_INTERVAL_SECONDS, StateStore
from gpustat_svc.v1.events_pb2 import Event

# While the disk fails, deletions beyond this number are forgotten. Few of them have a row there.
MAX_UNWRITTEN = 20_000
_SCHEMA = """CREATE TABLE IF NOT EXISTS open_events (
    device TEXT, topic TEXT, subject TEXT, boot_id TEXT, pid_namespace INTEGER, event BLOB,
    PRIMARY KEY (device, topic, subject)) WITHOUT ROWID"""


class Topic(NamedTuple):
    """What an open event is about."""

    device: str  # A device's UUID, or the host's name.
    name: str
    subject: str = ""  # Which process or lease it is, if the device can have several.


class OpenEvent(NamedTuple):
    """An open event, and where its PIDs are valid."""

    event: Event
    is_of_this_boot: bool = True
    is_of_this_namespace: bool = True


class OpenEvents:
    """Troubles that have not ended, and processes and leases that are still there.

    A change is written in the same transaction as the events that were recorded before it. Unless
    it `is_kept`, the table is only in memory, so each start reports the present troubles again.
    """

    def __init__(self, store: StateStore, boot_id: str, *, is_kept: bool) -> None:
        self.is_loaded = not is_kept
        self._is_kept = is_kept
        self._store = store
        self._origin = boot_id, proc.pid_namespace()
        self._known: dict[Topic, OpenEvent] = {}
        # Each function returns the event to write, or None to delete it.
        self._unwritten: dict[Topic, Callable[[], Event | None]] = {}
        self._being_written: dict[Topic, Callable[[], Event | None]] = {}
        self._is_store_loaded = asyncio.Event()
        store.subscribe(self._is_store_loaded.set)

    async def load(self) -> None:
        """Read what earlier servers have left, however long that takes."""
        while not self.is_loaded:
            await self._is_store_loaded.wait()
            try:
                stored = await self._store.read(self._read) or {}
            except StateError:
                await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            else:
                kept = {t: each for t, each in stored.items() if t not in self._unwritten}
                self._known, self.is_loaded = kept | self._known, True

    def get(self, topic: Topic) -> Event | None:
        return known.event if (known := self._known.get(topic)) else None

    def named(self, name: str) -> dict[Topic, OpenEvent]:
        return {topic: each for topic, each in self._known.items() if topic.name == name}

    def put(self, topic: Topic, event: Event) -> None:
        self._known[topic] = OpenEvent(event)
        self._change(topic, lambda: event)

    def put_later(self, topic: Topic, make_event: Callable[[], Event]) -> None:
        """Store what a function returns at the next write. Only a later server can `get` that."""
        self._known.pop(topic, None)
        self._change(topic, make_event)

    def delete(self, topic: Topic) -> None:
        self._known.pop(topic, None)
        self._change(topic, lambda: None)
        if len(self._unwritten) > MAX_UNWRITTEN:
            del self._unwritten[topic]

    def prepare_write(self) -> Statements:
        self._being_written = dict(self._unwritten)
        events = {topic: make_event() for topic, make_event in self._unwritten.items()}
        deleted = [topic for topic, event in events.items() if event is None]
        rows = [
            (*topic, *self._origin, event.SerializeToString())
            for topic, event in events.items()
            if event is not None
        ]

        def write(connection: sqlite3.Connection) -> None:
            connection.execute(_SCHEMA)
            where = "device = ? AND topic = ? AND subject = ?"
            connection.executemany(f"DELETE FROM open_events WHERE {where}", deleted)
            connection.executemany("REPLACE INTO open_events VALUES (?,?,?,?,?,?)", rows)

        return write

    def note_written(self) -> None:
        written, self._being_written = self._being_written, {}
        self._unwritten = {
            t: new for t, new in self._unwritten.items() if written.get(t) is not new
        }

    def _change(self, topic: Topic, make_event: Callable[[], Event | None]) -> None:
        if self._is_kept:
            self._unwritten[topic] = make_event
            self._store.write_later(self)

    def _read(self, connection: sqlite3.Connection) -> dict[Topic, OpenEvent]:
        stored: dict[Topic, OpenEvent] = {}
        if not has_table(connection, "open_events"):
            return stored
        columns = "device, topic, subject, boot_id, pid_namespace, event"
        for *key, boot_id, namespace, serialized in connection.execute(
            f"SELECT {columns} FROM open_events"
        ):
            if (event := decode(serialized)) and _is_valid(key, event):
                is_of_this_boot = not (boot_id and self._origin[0]) or boot_id == self._origin[0]
                stored[Topic(*key)] = OpenEvent(
                    event, is_of_this_boot, namespace == self._origin[1]
                )
        return stored


def _is_valid(key: list[object], event: Event) -> bool:
    """Return False for a damaged row. Leaving it out repeats one event at worst."""
    with suppress(ValueError):
        times = event.event_time.ToNanoseconds(), event.duration.ToNanoseconds()
        has_text = all(isinstance(part, str) and part.isprintable() for part in key)
        return has_text and all(0 <= time_ns < 1 << 63 for time_ns in times)
    return False
