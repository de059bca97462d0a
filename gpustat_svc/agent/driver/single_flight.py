"""Lets any number of callers who need a new reading share one read of the driver."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from gpustat_svc.agent.driver.schedule import ALL, Fields

# Reads start at least this far apart, however many callers ask for new ones.
MIN_SPACING_SECONDS = 0.05


class SingleFlight:
    """Runs one read at a time. Times are on the monotonic clock.

    Reads run in the task of `run`, so a caller that is cancelled does not cancel the read.
    """

    def __init__(self) -> None:
        self._started_at = -math.inf  # The start of the read in flight, or else of the last one.
        # The callers who wait for the read in flight (None between reads), and for the next one.
        self._in_flight: list[asyncio.Future[None]] | None = None
        self._next: list[asyncio.Future[None]] = []
        self._in_flight_fields: Fields = frozenset()
        self._next_fields: set[str] = set()
        self._requested = asyncio.Event()

    def request(self, fields: Fields = ALL) -> None:
        """Make sure that a read of these fields starts after now, without waiting for it."""
        self._next_fields |= fields
        self._requested.set()

    def wait(self, not_before: float, fields: Fields = ALL) -> Awaitable[None]:
        """Wait for the end of a read of these fields that started at or after this time."""
        waiter = asyncio.get_running_loop().create_future()
        will_do = self._started_at >= not_before and fields <= self._in_flight_fields
        if self._in_flight is not None and will_do:
            self._in_flight.append(waiter)
        else:
            self._next.append(waiter)
            self.request(fields)
        return waiter

    def wait_unasked(self) -> Awaitable[None]:
        """Wait for the end of whichever read comes next, without asking for one."""
        waiter = asyncio.get_running_loop().create_future()
        (self._next if self._in_flight is None else self._in_flight).append(waiter)
        return waiter

    async def run(self, read: Callable[[float, Fields], Awaitable[None]]) -> None:
        """Call `read` with the time and fields whenever a read is requested, until cancelled."""
        while True:
            await self._requested.wait()
            earliest = self._started_at + MIN_SPACING_SECONDS
            # One sleep can end too early, because the event loop's timers count whole milliseconds.
            while (remaining := earliest - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(remaining, 0.001))
            self._requested.clear()
            self._in_flight, self._next = self._next, []
            self._started_at = time.monotonic()
            self._in_flight_fields, self._next_fields = frozenset(self._next_fields), set()
            await read(self._started_at, self._in_flight_fields)
            waiters, self._in_flight = self._in_flight, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
