"""Waits for files to change, without waking the event loop while they do not."""

import asyncio
import threading
from collections.abc import Callable

from gpustat_svc._base.threads import JobThread

# The wait ends after this long in any case, so that a file system that hangs is noticed.
MAX_WAIT_SECONDS = 10.0


class FileWatcher:
    """Calls `has_changed` on a thread of its own. inotify would miss NFS and gVisor's mounts."""

    def __init__(self, name: str, has_changed: Callable[[], bool]) -> None:
        self._thread = JobThread(name)
        self._has_changed = has_changed

    async def wait(self, period: float) -> None:
        """Check once in each period, and return when something may have changed."""
        # This lock is free once the wait is to stop. An Event would cost more than the check.
        (running := threading.Lock()).acquire()

        def check_until_changed() -> None:
            while not running.acquire(timeout=period) and not self._has_changed():
                pass

        job = asyncio.wrap_future(self._thread.submit(check_until_changed))
        try:
            await asyncio.wait([job], timeout=MAX_WAIT_SECONDS)
        finally:
            running.release()
            job.cancel()
