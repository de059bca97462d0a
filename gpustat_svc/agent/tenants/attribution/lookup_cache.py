"""A cache of facts about processes, which are looked up off the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from gpustat_svc._base.threads import JobThread

# This is short because PIDs are reused, processes rename themselves, and orphans get new parents.
REFRESH_AFTER_SECONDS = 5.0
# An entry is served while it is being refreshed, unless that has hung for this long.
HUNG_AFTER_SECONDS = 10.0
# How long a reading waits for a lookup. A slower one serves a later reading.
LOOKUP_TIMEOUT_SECONDS = 0.1

T = TypeVar("T")


class LookupCache(Generic[T]):
    """Holds what `look_up` returns for each PID, or `default` until it has."""

    def __init__(
        self, thread: JobThread, look_up: Callable[[Collection[int]], Mapping[int, T]], default: T
    ) -> None:
        self._thread = thread
        self._look_up = look_up
        self._default = (-math.inf, default)
        self._entries: dict[int, tuple[float, T]] = {}  # Each with the time of its lookup.
        self._job: asyncio.Future[Mapping[int, T]] | None = None
        self._job_started_at = 0.0

    async def get(self, pids: Collection[int]) -> dict[int, T]:
        """Return a value for each PID, after looking up new and stale ones. Others are dropped."""
        now = time.monotonic()
        ages = {pid: now - self._entries.get(pid, self._default)[0] for pid in pids}
        if not self._job and (stale := [pid for pid in pids if ages[pid] >= REFRESH_AFTER_SECONDS]):
            self._job = asyncio.wrap_future(self._thread.submit(lambda: self._look_up(stale)))
            self._job_started_at = now
            await asyncio.wait([self._job], timeout=LOOKUP_TIMEOUT_SECONDS)
        if self._job and self._job.done():
            found, self._job = self._job.result(), None
            self._entries |= {pid: (self._job_started_at, value) for pid, value in found.items()}
        is_hung = self._job and now - self._job_started_at >= HUNG_AFTER_SECONDS
        self._entries = {pid: e for pid, e in self._entries.items() if pid in pids and not is_hung}
        return {pid: self._entries.get(pid, self._default)[1] for pid in pids}
