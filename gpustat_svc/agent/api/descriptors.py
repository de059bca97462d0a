"""Shares out the process's file descriptors, so that connections cannot take them all."""

import asyncio
import errno
import logging
import resource
from pathlib import Path
from typing import NamedTuple

# These are kept for the worker, the state database and the files that the server reads.
RESERVED = 64
MAX_HTTP_CONNECTIONS = 256
CHECK_INTERVAL_SECONDS = 2.0

log = logging.getLogger(__name__)


class ConnectionLimits(NamedTuple):
    """How many connections each protocol may have."""

    grpc: int
    http: int


def connection_limits(*, with_http: bool) -> ConnectionLimits:
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 30)
    http = min(MAX_HTTP_CONNECTIONS, limit // 4) if with_http else 0
    return ConnectionLimits(max(1, limit - http - RESERVED), http)


async def warn_when_full(limits: ConnectionLimits) -> None:
    """Log when gRPC is near its limit, because it closes further connections without a word."""
    was_full = False
    while True:
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)
        try:
            is_full = _open_count() >= limits.grpc
        except OSError as error:
            is_full = error.errno == errno.EMFILE
        if is_full and not was_full:
            log.error(
                "Nearly all file descriptors are in use, so gRPC connections beyond %d are "
                "refused. Look for a client that leaks them, or raise the limit (ulimit -n).",
                limits.grpc,
            )
        was_full = is_full


def _open_count() -> int:
    directory = Path("/proc/self/fd")
    # Since Linux 6.2, the size of this directory is the number of its entries.
    return directory.stat().st_size or sum(1 for _ in directory.iterdir())
