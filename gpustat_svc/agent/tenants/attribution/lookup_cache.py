"""A cache of facts about processes or users, which are looked up off the event loop."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping, Set
from typing import Generic, TypeVar

from gpustat_svc._base.threads import JobThread

# An entry is served while it is being refreshed, unless that has hung for this long.
HUNG_AFTER_SECONDS = 10.0
# How long a reading waits for a lookup. A slower one serves a later reading.
LOOKUP_TIMEOUT_SECONDS = 0.1

T = TypeVar("T")


class LookupCache(Generic[T]):
    """Holds what `look_up` returns for each PID or UID, and refreshes it after `max_age`."""

    def __init__(
        self,
        thread: JobThread,
        look_up: Callable[[Collection[int]], Mapping[int, T]],
        max_age: float,
    ) -> None:
        self._thread = thread
        self._look_up = look_up
        self._max_age = max_age
        self._entries: Mapping[int, T] = {}
        self._job: asyncio.Future[Mapping[int, T]] | None = None
        self._job_started_at = -math.inf

    async def get(self, keys: Set[int], now: float) -> Mapping[int, T]:
        """Return the values that are known, after looking all up if any is new or stale."""
        is_due = now >= self._job_started_at + self._max_age or not self._entries.keys() >= keys
        if keys and is_due and not self._job:
            self._job = asyncio.wrap_future(self._thread.submit(lambda: self._look_up(keys)))
            self._job_started_at = now
            await asyncio.wait([self._job], timeout=LOOKUP_TIMEOUT_SECONDS)
        if self._job and self._job.done():
            self._entries, self._job = self._job.result(), None
        if self._job and now - self._job_started_at >= HUNG_AFTER_SECONDS:
            self._entries = {}
        if not self._entries.keys() <= keys:  # A PID that comes back is another process's.
            self._entries = {key: value for key, value in self._entries.items() if key in keys}
        return self._entries
