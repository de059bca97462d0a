"""The grace period, in which earlier holders get their leases back before anyone else gets one."""

import asyncio
import logging
import math
from collections.abc import Callable

# A client gives up on a silent server after 10 s at the least, so a shorter stall costs no lease.
STALL_SECONDS = 5.0
CHECK_INTERVAL_SECONDS = 2.0

log = logging.getLogger(__name__)


class GracePeriod:
    """It starts with the server, and again whenever the server finds that it was stalled."""

    def __init__(
        self, seconds: float, clock: Callable[[], float], on_start: Callable[[], None]
    ) -> None:
        self.ends_at = math.inf
        self._seconds = seconds
        self._clock = clock
        self._on_start = on_start
        self._awake_at = math.inf

    def start(self) -> None:
        self._awake_at = self._clock()
        self.ends_at = self._awake_at + self._seconds

    def check_for_stall(self) -> None:
        """Start again if the last check was long ago. Call this before deciding on any lease."""
        stalled = self._clock() - self._awake_at
        self._awake_at = self._clock()
        if stalled > STALL_SECONDS:
            log.warning("The server was stalled for %.0f s, so holders may reclaim first.", stalled)
            self.start()
            self._on_start()

    async def watch_for_stalls(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            self.check_for_stall()
