"""Splits the kernel log into the lines that may be of interest, and notices its rotation."""

import logging
import math
import os
import select
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpustat_svc.agent.health.kernel_messages import KEYWORDS

READ_BYTES = 1 << 16
MAX_LINE_BYTES = 8192
# A file or a FIFO without a writer cannot be waited on, so it is read again this often.
POLL_INTERVAL_SECONDS = 0.2
# This much of what was last read is compared, to notice that a file has been written anew.
COMPARED_BYTES = 512

log = logging.getLogger(__name__)


def line_batches(
    path: Path, fd: int, position: int, is_regular: bool
) -> Iterator[tuple[float, list[tuple[int, bytes]]]]:
    """Yield how far the file has been read, and each line of interest with its end's offset.

    Before each wait, that position is infinite. This ends if the file is rotated or rewritten.
    """
    # If reading starts within a line, the mark keeps the rest of it from passing for a whole one.
    unfinished, last_read, is_replaced = b"cut: " if position else b"", b"", False
    while True:
        try:
            chunk = os.read(fd, READ_BYTES)
        except BrokenPipeError:
            log.warning("The kernel overwrote some of its log before it was read.")
            continue
        except BlockingIOError:
            yield math.inf, []
            (poller := select.poll()).register(fd, select.POLLIN)
            poller.poll()
            continue
        if not chunk:
            yield math.inf, []
            if is_replaced:
                return
            # The old file is read once more, for what was written to it just before the new one.
            is_replaced = _was_replaced(path, fd)
            time.sleep(0 if is_replaced else POLL_INTERVAL_SECONDS)
            if is_regular and _was_rewritten(fd, position, last_read):
                return
            continue
        finished, _newline, rest = (unfinished + chunk).rpartition(b"\n")
        end, batch = position - len(unfinished), []
        for line in finished.split(b"\n") if _has_keyword(finished) else ():
            end += len(line) + 1
            if _has_keyword(line):
                batch.append((end, _without_padding(line)))
        position, unfinished = position + len(chunk), _without_padding(rest)
        last_read = chunk[-COMPARED_BYTES:]
        yield position, batch


def _without_padding(line: bytes) -> bytes:
    """Return what follows the NUL bytes that a crash can leave in a file, within the size limit."""
    return line.rpartition(b"\0")[2][:MAX_LINE_BYTES]


def _has_keyword(data: bytes) -> bool:
    return any(map(data.lower().__contains__, KEYWORDS))


def status_if_in_use(path: Path) -> os.stat_result | None:
    """Return a log's status, unless it is absent or empty, as while a logger uses the old file."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status if status.st_size or not stat.S_ISREG(status.st_mode) else None
    return None


def _was_replaced(path: Path, fd: int) -> bool:
    named = status_if_in_use(path)
    return bool(named and not os.path.samestat(os.fstat(fd), named))


def _was_rewritten(fd: int, position: int, last_read: bytes) -> bool:
    """Return whether a regular file no longer has what was read just before a position."""
    if os.fstat(fd).st_size < position:
        return True
    return bool(last_read) and os.pread(fd, len(last_read), position - len(last_read)) != last_read
