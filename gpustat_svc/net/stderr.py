"""Writes to stderr on a thread, so that a full pipe or a stopped terminal blocks nobody."""

import functools
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress

MAX_PENDING_BYTES = 1 << 20
FLUSH_TIMEOUT_SECONDS = 0.3
_STDERR = 2


class StderrWriter:
    """Queues lines for stderr, and drops them while too many are queued."""

    def __init__(self) -> None:
        self.dropped_count = 0
        self._pending = bytearray()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="stderr", daemon=True)

    def write_line(self, line: str) -> bool:
        """Queue a line, and return False if it was dropped instead."""
        with self._changed:
            if len(self._pending) > MAX_PENDING_BYTES:
                self.dropped_count += 1
                return False
            self._pending += f"{line}\n".encode(errors="backslashreplace")
            self._changed.notify_all()
            if not self._thread.ident:
                self._thread.start()
        return True

    def flush(self) -> None:
        """Wait briefly until every queued line has been written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, FLUSH_TIMEOUT_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                data = bytes(self._pending)
            done_count = len(data)  # If stderr is closed or its disk is full, the lines are lost.
            # This bypasses sys.stderr, whose lock Python must be able to take when it exits.
            with suppress(OSError):
                select.select([], [_STDERR], [])  # A parent may have made it non-blocking.
                done_count = os.write(_STDERR, data)
            with self._changed:
                del self._pending[:done_count]
                self._changed.notify_all()


# The process has one stderr, and so one writer.
writer: Callable[[], StderrWriter] = functools.cache(StderrWriter)
