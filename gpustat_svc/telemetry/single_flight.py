"""Single flight: however many ask for a reading, one read at a time serves them all."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

MIN_SPACING = 0.05


class SingleFlight:
    """Reads belong to `run`'s task, so a caller that leaves cancels nothing.

    Times are on the monotonic clock. `read` is told when it began.
    """

    def __init__(self, read: Callable[[float], Awaitable[None]]) -> None:
        self._read = read
        self._began = -math.inf  # The read in flight, or else the last one.
        self._in_flight: list[asyncio.Future[None]] | None = None
        self._next: list[asyncio.Future[None]] = []
        self._wanted = asyncio.Event()

    def request(self) -> None:
        """See to it that a read begins after now."""
        self._wanted.set()

    def wait(self, not_before: float) -> Awaitable[None]:
        """Wait for the end of a read that began at or after this time."""
        waiter = asyncio.get_running_loop().create_future()
        if self._in_flight is not None and self._began >= not_before:
            self._in_flight.append(waiter)
        else:
            self._next.append(waiter)
            self._wanted.set()
        return waiter

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            # A loop, because the event loop's timers are coarser than this clock.
            while (early := self._began + MIN_SPACING - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(early, 0.001))
            self._wanted.clear()
            self._in_flight, self._next = self._next, []
            self._began = time.monotonic()
            await self._read(self._began)
            waiters, self._in_flight = self._in_flight, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
