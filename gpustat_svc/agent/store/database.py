"""The state database's file. Every method blocks, and raises StateError if it fails.

Each method has a connection of its own, so the file is neither open nor locked between calls, and
several servers and commands can share it. docs/state.md describes the format.

The journal is SQLite's rollback journal and not a write-ahead log, so that the file can be read on
a read-only disk, and shared over a network file system that has locks.
"""

import os
import sqlite3
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpustat_svc._base.errors import Code
from gpustat_svc._base.files import decode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store import event_order, event_table
from gpustat_svc.agent.store.event_table import EventRow, Retention
from gpustat_svc.agent.store.location import FILE_NAME
from gpustat_svc.agent.store.records import (
    Change,
    Cordon,
    Fault,
    KnownGpu,
    LogCursor,
    Operation,
    Record,
    Records,
    key_of,
)

FORMAT_VERSION = 1
# Events are deleted above this size. The rest of the file's 64 MiB is room for one more write.
TRIM_ABOVE_BYTES = 56 << 20
LOCK_TIMEOUT_SECONDS = 5.0
# SQLite counts every write in the file's header: https://www.sqlite.org/fileformat.html
_HEADER_BYTES = 100

_TABLES: dict[type[Record], str] = {
    Fault: "faults",
    Cordon: "cordons",
    KnownGpu: "gpus",
    LogCursor: "log_cursors",
}
_SCHEMA = (
    "CREATE TABLE database (id TEXT NOT NULL)",
    """CREATE TABLE faults (
        uuid TEXT, time_ns INTEGER, code TEXT, start_ns INTEGER, boot_id TEXT, energy_joules REAL,
        awaits_reset INTEGER, link_count INTEGER, PRIMARY KEY (uuid, code)) WITHOUT ROWID""",
    """CREATE TABLE cordons (
        uuid TEXT PRIMARY KEY, time_ns INTEGER, user TEXT, reason TEXT) WITHOUT ROWID""",
    """CREATE TABLE gpus (
        uuid TEXT PRIMARY KEY, time_ns INTEGER, gpu_index INTEGER, pci_bus_id TEXT, hostname TEXT,
        boot_id TEXT) WITHOUT ROWID""",
    """CREATE TABLE log_cursors (
        uuid TEXT PRIMARY KEY, time_ns INTEGER, boot_id TEXT, sequence INTEGER, line TEXT)
        WITHOUT ROWID""",
    *event_table.SCHEMA,
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

T = TypeVar("T")
Statements = Callable[[sqlite3.Connection], None]


class StateError(Exception):
    """The reason why the database cannot be used, as a sentence that names the file."""

    def __init__(self, code: Code, message: str, *, is_denied: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.is_denied = is_denied  # This user may not read the file, or reach its directory.


class Contents(NamedTuple):
    """The database's records, and a random ID that tells it from one that replaces it."""

    database_id: str = ""  # Empty if there is no database yet.
    records: Records = Records()


class StateDatabase:
    """The database in one state directory. The first write creates both."""

    def __init__(self, directory: Path, clock: Clock) -> None:
        self._clock = clock
        self.retention = Retention(clock)
        self.path = directory.absolute() / FILE_NAME
        self._loaded_stamp: object = None
        # Closing any descriptor of a file drops all of the process's locks on it, so no thread may
        # open the file during another's transaction: https://www.sqlite.org/howtocorrupt.html
        self._access = threading.RLock()

    def load(self) -> Contents:
        with self._transaction("read") as connection:
            if not connection:
                return Contents()
            records = (record for kind in _TABLES for record in _read_table(connection, kind))
            return Contents(id_of(connection), Records(records))

    def has_changed(self) -> bool:
        """Return whether `load_if_changed` has anything to do, which includes failing."""
        with suppress(StateError):
            return self._stamp() != self._loaded_stamp
        return True

    def load_if_changed(self) -> Contents | None:
        """Return the contents, or None if nothing has been written since the last such call."""
        if (stamp := self._stamp()) == self._loaded_stamp:
            return None
        contents, self._loaded_stamp = self.load(), stamp
        return contents

    def write(
        self,
        changes: Iterable[Change],
        events: Iterable[EventRow] = (),
        others: Iterable[Statements] = (),
    ) -> None:
        """Write all of these, or none."""
        with self._transaction("write") as connection:
            assert connection
            event_order.create(connection)
            for statements in others:
                statements(connection)
            for change in changes:
                _apply(connection, change)
            for row in events:
                if not event_table.is_duplicate(connection, row):
                    event_table.insert(connection, row)
            event_table.trim(connection, TRIM_ABOVE_BYTES, self.retention)

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        """Return the result of a function that reads the database, or None if there is none yet."""
        with self._transaction("read") as connection:
            return query(connection) if connection else None

    def check(self) -> None:
        """Read the whole file, to find damage in the parts that other methods seldom touch."""
        with self._transaction("read") as connection:
            if connection and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")

    def move_aside(self) -> tuple[Path, Records]:
        """Rename a damaged file. Return its new path, and the records that could still be read."""
        salvaged: list[Record] = []
        for kind in _TABLES:
            with suppress(StateError), self._transaction("salvage") as connection:
                salvaged.extend(_read_table(connection, kind) if connection else ())
        target = self.path.with_name(f"{FILE_NAME}.damaged-{self._clock.time_ns()}")
        with self._explained("rename the damaged"):
            for suffix in ("-journal", ""):
                with suppress(FileNotFoundError):
                    Path(f"{self.path}{suffix}").rename(f"{target}{suffix}")
        return target, Records(salvaged)

    def _stamp(self) -> tuple[int, ...] | tuple[int, int, bytes]:
        """Return a value that changes whenever the file does, or () if there is no file."""
        with (
            self._access,
            self._explained("read"),
            suppress(FileNotFoundError),
            self.path.open("rb", 0) as file,
        ):
            status = os.fstat(file.fileno())
            return status.st_ino, status.st_mtime_ns, file.read(_HEADER_BYTES)
        # Such a link may lead to a disk that is not mounted yet.
        if any(path.is_symlink() and not path.exists() for path in (self.path, self.path.parent)):
            raise StateError(Code.STATE_UNAVAILABLE, f"A link to {self.path} leads nowhere.")
        return ()

    @contextmanager
    def _transaction(self, action: str) -> Iterator[sqlite3.Connection | None]:
        """Open the database to "read", "write" or "salvage". Only a write creates it if need be."""
        writing = action == "write"
        with self._access, self._explained(action):
            if not self._stamp():
                if not writing:
                    yield None
                    return
                self._create_file()
            uri, timeout = f"{self.path.as_uri()}?mode=rw", LOCK_TIMEOUT_SECONDS
            with closing(sqlite3.connect(uri, timeout, uri=True, isolation_level=None)) as opened:
                opened.text_factory = decode
                if action == "salvage":  # With this, SQLite reads a file that was cut short.
                    opened.execute("PRAGMA writable_schema = ON")
                opened.execute("PRAGMA cache_size = -256")  # In KiB.
                opened.execute("PRAGMA synchronous = EXTRA")  # A cordon must outlast a power cut.
                opened.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                if action != "salvage":
                    self._check_format(opened)
                if writing:
                    self._remove_read_only_access()
                yield opened
                opened.execute("COMMIT")

    def _check_format(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            versions = f"format version {version}, and this release knows only {FORMAT_VERSION}"
            raise StateError(Code.STATE_TOO_NEW, f"{self.path} has {versions}.")
        tables = {name for (name,) in connection.execute("SELECT tbl_name FROM sqlite_master")}
        if version < FORMAT_VERSION or not tables >= {"database", "events", *_TABLES.values()}:
            raise sqlite3.DatabaseError("it lacks the tables of a state database")

    def _remove_read_only_access(self) -> None:
        """Narrow the permissions that version 0.2.0 gave the file, if this user owns it.

        A program that already has the file open keeps its access until it exits.
        """
        # SQLite gives a new journal the file's permissions, but reuses one that a crash has left.
        path = self.path.resolve()
        for file in (path, Path(f"{path}-journal")):
            with suppress(OSError):
                mode = file.lstat().st_mode
                if stat.S_ISREG(mode) and _for_writers(mode) != stat.S_IMODE(mode):
                    file.chmod(_for_writers(mode))

    def _create_file(self) -> None:
        """Create the file, for its owner, and for the group if that may write to the directory."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory = self.path.parent.stat()
        # It is made under another name, so that an empty file can only be one that lost its data.
        draft = self.path.with_name(f"{FILE_NAME}.new-{(database_id := os.urandom(8).hex())}")
        try:
            draft.touch(0o600)
            with closing(sqlite3.connect(draft)) as connection, connection:
                connection.execute("BEGIN")
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute("INSERT INTO database VALUES (?)", [database_id])
            with suppress(PermissionError):
                draft.chmod(_for_writers(directory.st_mode & 0o666))
                if os.geteuid() == 0:  # Or else `sudo gpustat-svc cordon` locks the server out.
                    os.chown(draft, directory.st_uid, directory.st_gid)
            try:
                os.link(draft, self.path)  # Unlike a rename, this cannot replace another's file.
            except OSError:  # Another process was first, or the file system has no hard links.
                if not self.path.exists():
                    draft.rename(self.path)
        finally:
            if draft.exists():
                draft.unlink()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        """Turn the errors of the file system and of SQLite into a StateError."""
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            # sqlite3 raises this base class itself only for SQLITE_CORRUPT and SQLITE_NOTADB. The
            # text of its error cannot be decoded if it quotes a damaged schema.
            is_corrupt = type(error) in (sqlite3.DatabaseError, UnicodeDecodeError)
            if is_corrupt or "no such column" in str(error):
                raise StateError(Code.STATE_DAMAGED, f"{self.path} is damaged: {error}.") from error
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"Cannot {action} {self.path}: {cause}."
            is_denied = action == "read" and isinstance(error, PermissionError)
            raise StateError(Code.STATE_UNAVAILABLE, message, is_denied=is_denied) from error


def id_of(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT max(id) FROM database").fetchone()[0])


def _for_writers(mode: int) -> int:
    """Return the permissions without those of others, or of a group that may not write.

    Whoever can read the file can hold a lock on it, which makes every write fail.
    """
    return mode & (0o770 if mode & stat.S_IWGRP else 0o700)


def _read_table(connection: sqlite3.Connection, kind: type[Record]) -> Iterator[Record]:
    types = list(kind.__annotations__.values())
    for row in connection.execute(f"SELECT * FROM {_TABLES[kind]}").fetchall():
        if len(row) != len(types) or not all(map(isinstance, row, types)):
            raise sqlite3.DatabaseError(f"a row of its {_TABLES[kind]} has invalid values")
        yield kind(*row)


def _apply(connection: sqlite3.Connection, change: Change) -> None:
    operation, record = change
    kind, _uuid, code = key_of(record)
    if operation is not Operation.PUT:
        delete = f"DELETE FROM {_TABLES[kind]} WHERE uuid = :uuid AND time_ns = :time_ns"
        delete += " AND code = :code" if code else ""
        was_stored = connection.execute(delete, record._asdict()).rowcount
        if operation is Operation.DELETE or not was_stored:
            return
    placeholders = ",".join("?" * len(record))
    connection.execute(f"REPLACE INTO {_TABLES[kind]} VALUES ({placeholders})", record)
