"""Asks for a reading on a steady beat, whose period can change at any time."""

import asyncio
import time
from collections.abc import Callable


class Poller:
    def __init__(self, request_reading: Callable[[], None], period: float) -> None:
        self._request_reading = request_reading
        self._period = period
        self._due = 0.0  # When the last beat was due. Counting from that keeps out drift.
        self._timer: asyncio.TimerHandle | None = None

    @property
    def period(self) -> float:
        return self._period

    @period.setter
    def period(self, period: float) -> None:
        if period != self._period:
            self._period = period
            if self._timer:
                self.stop()
                self._schedule()

    def start(self) -> None:
        self._beat(time.monotonic())

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _beat(self, due: float) -> None:
        self._due = due
        self._request_reading()
        self._schedule()

    def _schedule(self) -> None:
        now = time.monotonic()
        due = max(now, self._due + self._period)  # Missed beats are not made up for.
        self._timer = asyncio.get_running_loop().call_later(due - now, self._beat, due)
