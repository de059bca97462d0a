"""Reads files within a size limit, and turns their bytes into text."""

import errno
import os
import stat
from itertools import islice
from pathlib import Path

from gpustat_svc._base.errors import InputError

MAX_FILE_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 16


def read_file(path: str | Path) -> bytes:
    """Return a regular file's bytes, stopping just past the size limit. Raises OSError."""
    # Without O_NONBLOCK, opening a FIFO would wait for a writer. Windows has neither.
    nonblocking = getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | nonblocking)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        # Files under /proc/sys refuse one large read with ENOMEM, so this reads in chunks.
        chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
        return b"".join(islice(chunks, MAX_FILE_BYTES // _CHUNK_BYTES + 1))


def check_size(data: bytes) -> None:
    """Raise InputError if a file's contents are over the size limit."""
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")


def decode(data: bytes) -> str:
    """Return UTF-8 as text, without its byte order mark and with any invalid bytes replaced."""
    return data.decode("utf-8-sig", "replace")
