"""The server's view of the state database. It answers from memory, and writes on a thread.

What the server sees is always the database as last loaded, with its own unwritten changes on top.
So it goes on working when the disk fails, and catches up when the disk is back.
"""

import asyncio
import logging
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import anyio

from gpustat_svc._base.errors import Code
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.hostfiles.watcher import FileWatcher
from gpustat_svc.agent.store import event_order, event_table
from gpustat_svc.agent.store.database import Contents, StateDatabase, StateError, Statements, id_of
from gpustat_svc.agent.store.event_buffer import EventBuffer
from gpustat_svc.agent.store.event_order import NumberedPage
from gpustat_svc.agent.store.event_table import EventQuery, Page
from gpustat_svc.agent.store.locks import DirectoryLocks
from gpustat_svc.agent.store.records import Change, Fault, Key, Operation, Record, Records, key_of
from gpustat_svc.model.findings import FindingLogger, warning
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import Finding

# The server writes its changes, and looks for those of other processes, this often.
SYNC_INTERVAL_SECONDS = 0.5
CHECKPOINT_INTERVAL_SECONDS = 60.0
RETRY_INTERVAL_SECONDS = 2.0
UNRESPONSIVE_AFTER_SECONDS = 2.0
SAVE_TIMEOUT_SECONDS = 0.1
STOP_TIMEOUT_SECONDS = 0.8
# A disk that damages every new file must not be filled with them.
MOVE_ASIDE_INTERVAL_SECONDS = 600.0
MAX_EVENTS_PER_WRITE = 1000

_FIXES = {
    Code.STATE_DAMAGED: "The server moves a damaged file aside, if it may write to the directory.",
    Code.STATE_TOO_NEW: "Upgrade gpustat-svc again, or give this release another --state-dir.",
    Code.STATE_UNAVAILABLE: "Mend the disk or its permissions, or choose another --state-dir.",
}

T = TypeVar("T")
log = logging.getLogger(__name__)


class Checkpointed(Protocol):
    """Something that keeps tables of its own in the database, and changes too often to write."""

    def prepare_write(self) -> Statements:
        """Return what stores its present state. That runs on another thread, and may fail."""

    def note_written(self) -> None:
        """Note that the result of the last `prepare_write` is on disk."""


class StateStore:
    """Faults, cordons and events. Without a directory, they are kept only in memory."""

    def __init__(
        self, directory: Path | None, hostname: str, clock: Clock, *, read_only: bool = False
    ) -> None:
        self.records = Records()
        self.is_loaded = not directory  # Until then, `records` lacks those on disk.
        self.loaded_at = clock.monotonic()  # When they may last have got those of others.
        self.locks = DirectoryLocks()
        self._database = StateDatabase(directory, clock) if directory else None
        self._hostname = hostname
        self.clock = clock
        self._listeners: list[Callable[[], None]] = []
        self._event_listeners: list[Callable[[], None]] = []
        self._read_only = read_only
        self._thread = JobThread("state")
        self.writer = clock.time_ns()  # This marks the events of this process.
        self._database_id = ""
        self._saved = Records()
        self._changes: dict[Key, Change] = {}
        self.buffer = EventBuffer(clock)
        self._unsaved: set[Checkpointed] = set()
        # The followers at one place share a read that is in progress, unless it may be outdated.
        self._pages: dict[int, asyncio.Task[NumberedPage | StateError]] = {}
        self._write_due_at = 0.0  # The first sync writes, to find out whether it can.
        self._retry_at = self._may_move_aside_at = 0.0
        self._needs_check = True
        self._wake = asyncio.Event()
        self._next_sync = asyncio.Event()  # Set when the next sync to start has ended.
        self._is_hung = False
        self._error: StateError | None = None
        self._moved_aside: Finding | None = None
        self._logger = FindingLogger(log, "The state database works again.")

    @property
    def problem(self) -> StateError | None:
        """Why the database cannot be used just now, if it cannot."""
        if self._database and self._is_hung and not self._error:
            return StateError(Code.STATE_UNAVAILABLE, f"Access to {self._database.path} hangs.")
        return self._error

    @property
    def can_write(self) -> bool:
        return bool(self._database) and not (self._read_only or self.problem)

    @property
    def has_unsaved_faults(self) -> bool:
        return any(
            key[0] is Fault for key in self.records.by_key.keys() - self._saved.by_key.keys()
        )

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the database, or was until it was moved aside."""
        findings = [self._moved_aside] if self._moved_aside else []
        if self._database and (error := self.problem):
            path = str(self._database.path)
            effect = "" if self._read_only else " New faults and events are kept only in memory."
            findings.append(warning(error.code, path, f"{error}{effect}", _FIXES[error.code]))
        return findings

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Have a function called whenever `records` may have got another process's changes."""
        self._listeners.append(listener)

    def subscribe_to_events(self, listener: Callable[[], None]) -> None:
        """Have a function called whenever there may be new events to follow, or new findings."""
        self._event_listeners.append(listener)

    def write_later(self, owner: Checkpointed, *, is_urgent: bool = True) -> None:
        """Have something stored with the next other change or at the end.

        If it `is_urgent`, that is within a minute.
        """
        self._unsaved.add(owner)
        if is_urgent:
            due_at = self.clock.monotonic() + CHECKPOINT_INTERVAL_SECONDS
            self._write_due_at = min(self._write_due_at, due_at)

    def put(self, record: Record) -> None:
        self._add_change(Change(Operation.PUT, record))

    def delete(self, record: Record) -> None:
        self._add_change(Change(Operation.DELETE, record))

    def update(self, record: Record, *, may_wait: bool) -> None:
        """Change a record, unless another process deletes it first.

        With `may_wait`, it is written with the next other change, or within a minute.
        """
        earlier = self._changes.get(key_of(record))
        change = Change(earlier.operation if earlier else Operation.UPDATE, record)
        self._add_change(change, CHECKPOINT_INTERVAL_SECONDS if may_wait else 0)

    def apply(self, changes: Iterable[tuple[Fault | None, Fault | None]]) -> None:
        """Store each of these faults as it now is. They are given as they were, and as they are."""
        for old, new in changes:
            if old and new and old.time_ns == new.time_ns:
                # The counter grows with every reading, and an older value of it is nearly as good.
                has_counted = bool(old.energy_joules and new.energy_joules)
                self.update(new, may_wait=has_counted and old.awaits_reset == new.awaits_reset)
            elif new:
                self.put(new)
            elif old:
                self.delete(old)

    def add_event(self, event: Event) -> None:
        """Store an event. If it has no time, it happened now."""
        if not event.HasField("event_time"):
            event.event_time.FromNanoseconds(self.clock.time_ns())
        self.buffer.add(event_table.row_of(event, self.writer, self._hostname))
        self._write_due_at = 0
        if not self.can_write:
            self._announce_events()

    def sync_now(self) -> None:
        """Begin to write and load, without waiting for the next time to do so."""
        self._wake.set()

    async def sync(self, timeout: float) -> None:
        """Write and load at once, and wait at most this long for that, unless the disk hangs."""
        if self._database and not self._is_hung:
            self._wake.set()
            with anyio.move_on_after(timeout):
                await self._next_sync.wait()

    async def save_new_records(self) -> None:
        """Wait briefly until the database has every record, so that a crash cannot lose one."""
        has_new = self._changes and self.records.by_key.keys() - self._saved.by_key.keys()
        if has_new and self.can_write:
            await self.sync(SAVE_TIMEOUT_SECONDS)

    async def read_events(self, query: EventQuery) -> tuple[Page, list[Finding]]:
        """Return a page of the events on disk and in memory, and why some may be missing."""
        await self.sync(UNRESPONSIVE_AFTER_SECONDS)
        events = self.buffer.read_page(query).events
        if database := self._database:
            read_page = partial(event_table.read_page, query=query, retention=database.retention)
            with suppress(StateError):
                events |= (await self.read(read_page) or Page({})).events
        return event_table.first_page(sorted(events.items()), query.page_size), self.findings

    async def find_event(self, time_ns: int | None) -> tuple[str, int, int] | None:
        """Return the database's ID, the number before the events from a time on, and its last."""

        def find(connection: sqlite3.Connection) -> tuple[str, int, int]:
            before = partial(event_order.number_before, connection)
            return id_of(connection), before(time_ns), before(None)

        return await self.read(find)

    async def events_after(self, number: int) -> NumberedPage:
        """Return the next page of stored events. Raises StateError."""

        def read_after(connection: sqlite3.Connection) -> NumberedPage:
            page = event_order.read_after(connection, number)
            return page._replace(database_id=id_of(connection))

        async def read() -> NumberedPage | StateError:
            try:
                return await self.read(read_after) or NumberedPage()
            except StateError as error:
                return error
            finally:
                if self._pages.get(number) is asyncio.current_task():
                    del self._pages[number]

        if number not in self._pages:
            self._pages[number] = asyncio.create_task(read())
        if isinstance(result := await asyncio.shield(self._pages[number]), StateError):
            raise result
        return result

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        """Return the result of a function that reads the database on its thread.

        It is None without a database. Raises StateError, whose cause is then among the findings.
        """
        if not (database := self._database):
            return None
        try:
            with anyio.fail_after(UNRESPONSIVE_AFTER_SECONDS):
                if not self._is_hung:
                    job = self._thread.submit(partial(database.read, query))
                    return await asyncio.wrap_future(job)
        except TimeoutError:
            self._is_hung = True
            self._wake.set()  # The next sync shows when the disk answers again.
        except StateError as error:
            self._error, self._needs_check = error, True
        assert self.problem
        raise self.problem

    async def run(self) -> None:
        """Keep the database and memory in step until cancelled, and then write what is left."""
        if not (database := self._database):
            return
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._wake_when_needed, database)
                while True:
                    self._wake.clear()
                    done, self._next_sync = self._next_sync, asyncio.Event()
                    await self._sync(database)
                    done.set()
                    await self._wake.wait()
        finally:
            if (self._write_due_at < math.inf or self._unsaved) and not self._read_only:
                with anyio.move_on_after(STOP_TIMEOUT_SECONDS, shield=True):
                    self._write_due_at = self._retry_at = 0
                    await self._sync(database)

    async def _wake_when_needed(self, database: StateDatabase) -> None:
        def needs_sync() -> bool:
            is_write_due = self.clock.monotonic() >= self._write_due_at
            return is_write_due or self._error is not None or database.has_changed()

        watcher = FileWatcher("state watcher", needs_sync)
        while True:
            await watcher.wait(SYNC_INTERVAL_SECONDS)
            self._wake.set()

    def _add_change(self, change: Change, delay: float = 0) -> None:
        self._changes[key_of(change.record)] = change
        self.records = self._saved.after(self._changes.values())
        self._write_due_at = min(self._write_due_at, self.clock.monotonic() + delay)

    async def _sync(self, database: StateDatabase) -> None:
        try:
            await self._load(database)
            if self.clock.monotonic() < self._retry_at:
                return
            if self._needs_check:
                await self._call(database.check)
                self._needs_check = False
            if self.clock.monotonic() >= self._write_due_at and not self._read_only:
                await self._write(database)
            self._error = None
        except StateError as error:
            self._error, self._retry_at = error, self.clock.monotonic() + RETRY_INTERVAL_SECONDS
            may_move = not self._read_only and self.clock.monotonic() >= self._may_move_aside_at
            if error.code == Code.STATE_DAMAGED and may_move:
                await self._replace_damaged(database, error)
        finally:
            self._logger.record(self.findings)
            self._announce_events()

    async def _load(self, database: StateDatabase) -> None:
        def load() -> Contents | None:
            if not self._read_only:
                self.locks.follow(database.path.parent)
            return database.load_if_changed()

        if contents := await self._call(load):
            if self._database_id and contents.database_id != self._database_id:
                self._write_again()  # The file was deleted or replaced.
            self._database_id = contents.database_id
            self._set_saved(contents.records)

    async def _write(self, database: StateDatabase) -> None:
        changes, rows = dict(self._changes), self.buffer.oldest(MAX_EVENTS_PER_WRITE)
        owners, self._unsaved, self._write_due_at = self._unsaved, set(), math.inf
        statements = [owner.prepare_write() for owner in owners]
        try:
            await self._call(lambda: database.write(changes.values(), rows, statements))
        except BaseException:
            self._unsaved, self._write_due_at = self._unsaved | owners, 0
            raise
        for owner in owners:
            owner.note_written()
        self.buffer.remove(rows)
        self._pages.clear()
        self._saved = self._saved.after(changes.values())
        for key, written in changes.items():
            if (change := self._changes[key]) is written:
                del self._changes[key]
            elif change.operation is Operation.PUT and change.is_version_of(written):
                # The record is now stored, so a later write must not bring it back once deleted.
                self._changes[key] = Change(Operation.UPDATE, change.record)
        if len(rows) == MAX_EVENTS_PER_WRITE:
            self._write_due_at = 0
            self._wake.set()
        await self._load(database)

    async def _replace_damaged(self, database: StateDatabase, damage: StateError) -> None:
        try:
            path, salvaged = await self._call(database.move_aside)
        except StateError:
            return
        self._set_saved(Records([*salvaged.by_key.values(), *self._saved.by_key.values()]))
        self._write_again()
        self._error, self._retry_at = None, 0
        self._may_move_aside_at = self.clock.monotonic() + MOVE_ASIDE_INTERVAL_SECONDS
        message = f"{damage} It was moved to {path.name}, and a new one was started."
        fix = (
            "Its events are gone, and perhaps faults and cordons. Check those, and then delete it."
        )
        self._moved_aside = warning(Code.STATE_DAMAGED, str(path), message, fix)

    def _set_saved(self, saved: Records) -> None:
        self.is_loaded, self.loaded_at = True, self.clock.monotonic()
        self._saved, self.records = saved, saved.after(self._changes.values())
        for listener in self._listeners:
            listener()

    def _write_again(self) -> None:
        """Have all records written anew, because the database has lost them."""
        for record in self.records.by_key.values():
            self.put(record)

    async def _call(self, work: Callable[[], T]) -> T:
        """Return the result of a blocking call, however long it takes, and report a hang."""
        timer = asyncio.get_running_loop().call_later(UNRESPONSIVE_AFTER_SECONDS, self._note_hang)
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        finally:
            timer.cancel()
            self._is_hung = False

    def _note_hang(self) -> None:
        self._is_hung = True
        self._logger.record(self.findings)
        self._announce_events()

    def _announce_events(self) -> None:
        self._pages.clear()
        for listener in self._event_listeners:
            listener()
