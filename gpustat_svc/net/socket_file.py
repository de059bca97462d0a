"""Creates and removes the file of a Unix socket, without disturbing another server's."""

import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SOCKET_UMASK = 0o117  # Only the owner and the group may connect.
LOCK_TIMEOUT_SECONDS = 1.0


@contextmanager
def creating_socket_file(path: Path, cleanup: ExitStack) -> Iterator[None]:
    """Prepare a path for the block to bind, and have `cleanup` remove the file that results.

    Raises OSError if the path holds anything but the socket of a server that is no longer running.
    """
    with _lock_directory(path.parent):
        _remove_stale_socket(path)
        umask = os.umask(SOCKET_UMASK)
        try:
            yield
        finally:
            os.umask(umask)
        # gRPC removes its socket file too, but only if the server was started.
        cleanup.callback(_remove_unless_replaced, path, path.stat())


def _remove_unless_replaced(path: Path, created: os.stat_result) -> None:
    with suppress(OSError):
        current = path.stat()
        if (current.st_ino, current.st_ctime_ns) == (created.st_ino, created.st_ctime_ns):
            path.unlink()


def _remove_stale_socket(path: Path) -> None:
    """Remove the socket of a dead server, or raise OSError if the path is in use.

    This cannot be left to gRPC, which unlinks the socket of a live server too:
    https://github.com/grpc/grpc/blob/master/src/core/lib/event_engine/posix_engine/posix_engine_listener.cc
    """
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError(errno.EEXIST, "The path exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        status = probe.connect_ex(str(path))
    if status != errno.ECONNREFUSED:
        # EAGAIN means that a server is listening but its backlog is full.
        status = errno.EADDRINUSE if status in (0, errno.EAGAIN) else status
        raise OSError(status, os.strerror(status))
    path.unlink()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock a directory, so that two servers that start together cannot both find a path free.

    The block runs even without the lock, because the directory may be unreadable, and any user who
    can read it could hold the lock forever.
    """
    with ExitStack() as cleanup:
        with suppress(OSError):
            fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, fd)
            deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
