"""Locks on the state directory, by which a server shows that it runs, and what it has leased out.

They are read locks on single bytes of the directory. So they write nothing, end with the process,
and cannot be blocked, because a directory cannot be opened for a write lock. The kernel keeps them
itself, even on NFS, so only opening the directory can hang.
"""

import fcntl
import os
import secrets
import struct
import threading
from collections.abc import Iterator, Set
from contextlib import ExitStack, suppress
from pathlib import Path

# A byte's offset is made of its server's random ID, a key, and a zero bit. Without that bit, the
# kernel would join neighbouring locks into one.
_ID_BITS, KEY_BITS = 21, 40
_RUNNING = 0  # Every server holds this key.
# This is `struct flock`: the lock's type, whence, start, length and PID.
_FLOCK = struct.Struct("hhqqi0q")


class DirectoryLocks:
    """The keys that this server holds. Where the directory cannot be locked, no other sees them."""

    def __init__(self) -> None:
        self._id = secrets.randbits(_ID_BITS)
        self._keys: Set[int] = {_RUNNING}
        self._descriptor: int | None = None
        self._is_closed = False
        self._access = threading.Lock()  # It guards those three, and is never held during a wait.

    def follow(self, directory: Path) -> None:
        """Open the directory, if it has appeared or been made anew. This blocks."""
        with suppress(OSError):
            status = directory.stat()
            if self._descriptor is None or not os.path.samestat(status, os.fstat(self._descriptor)):
                self._replace_descriptor(_open(directory))

    def hold(self, keys: Set[int]) -> None:
        """Hold these keys, and no others."""
        with self._access:
            before, self._keys = self._keys, {_RUNNING, *keys}
            self._set(self._keys - before, fcntl.F_RDLCK)
            self._set(before - self._keys, fcntl.F_UNLCK)

    def held_by_others(self) -> dict[int, set[int]]:
        """Return the keys of each other server that runs, by its ID."""
        servers: dict[int, set[int]] = {}
        with self._access, suppress(OSError):
            for offset in () if self._descriptor is None else _locked_bytes(self._descriptor):
                server, key = divmod(offset >> 1, 1 << KEY_BITS)
                servers.setdefault(server, set()).update({key} - {_RUNNING})
        return servers

    def close(self) -> None:
        """Drop all locks at once and for good, as the end of the process would."""
        self._is_closed = True
        self._replace_descriptor(None)

    def _replace_descriptor(self, new: int | None) -> None:
        with self._access:
            unused = {self._descriptor, new}
            self._descriptor = None if self._is_closed else new
            self._set(self._keys, fcntl.F_RDLCK)
            unused.discard(self._descriptor)
        for descriptor in unused:
            if descriptor is not None:
                os.close(descriptor)

    def _set(self, keys: Set[int], kind: int) -> None:
        for key in keys:
            lock = _FLOCK.pack(kind, 0, (self._id << KEY_BITS | key) << 1, 1, 0)
            with suppress(OSError):
                if self._descriptor is not None:
                    fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, lock)


def has_server(directory: Path) -> bool:
    """Return whether a server is known to use a directory now. Version 0.2.0 takes no lock."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, descriptor := _open(directory))
        return any(True for _offset in _locked_bytes(descriptor))
    return False


def _open(directory: Path) -> int:
    return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)


def _locked_bytes(descriptor: int) -> Iterator[int]:
    """Yield the offset of each byte that is locked through another descriptor. Raises OSError."""
    # The kernel names only one lock in a range, so the parts on both sides of it are asked next.
    ranges = [(0, 2 << _ID_BITS + KEY_BITS)]
    while ranges:
        start, end = ranges.pop()
        query = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
        kind, _, offset, length, _ = _FLOCK.unpack(
            fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query)
        )
        if kind != fcntl.F_UNLCK and length == 1:
            yield offset
            ranges += [
                (low, high) for low, high in [(start, offset), (offset + 1, end)] if low < high
            ]
