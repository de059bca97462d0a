"""Asks for readings at a steady rate, which is the fastest that anybody needs at the moment."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio


class Poller:
    """Calls `request_reading` once every `period` seconds while it runs."""

    def __init__(self, request_reading: Callable[[], None], interval: float) -> None:
        self.period = interval
        self._request_reading = request_reading
        self._needed_periods = Counter([interval])  # Each with the number of those who need it.
        self._urgent_period = math.inf
        # When the last tick was due. Counting from this, and not from when it ran, prevents drift.
        self._last_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        self._tick(time.monotonic())
        try:
            await anyio.sleep_forever()
        finally:
            self._cancel_timer()

    @contextmanager
    def at_least_every(self, period: float) -> Iterator[None]:
        """Poll at least this often for as long as the block runs."""
        self._needed_periods[period] += 1
        self._update_period()
        try:
            yield
        finally:
            self._needed_periods[period] -= 1
            if not self._needed_periods[period]:
                del self._needed_periods[period]
            self._update_period()

    def set_urgent_period(self, period: float) -> None:
        """Poll at least this often until the next call of this method."""
        self._urgent_period = period
        self._update_period()

    def _update_period(self) -> None:
        if (period := min(self._urgent_period, *self._needed_periods)) != self.period:
            self.period = period
            if self._timer:
                self._cancel_timer()
                self._schedule()

    def _tick(self, due: float) -> None:
        self._last_due = due
        self._request_reading()
        self._schedule()

    def _schedule(self) -> None:
        now = time.monotonic()
        due = max(now, self._last_due + self.period)  # Missed ticks are skipped.
        self._timer = asyncio.get_running_loop().call_later(due - now, self._tick, due)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
