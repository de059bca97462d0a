"""Asks for readings at a steady rate, and in each for the fields that are due."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import anyio

from gpustat_svc.agent.driver import schedule
from gpustat_svc.agent.driver.schedule import Fields


class Poller:
    """Calls `request_reading` once every `period` seconds, the shortest that anybody needs."""

    def __init__(self, request_reading: Callable[[Fields], None], interval: float) -> None:
        self.period = interval
        self._request_reading = request_reading
        self._always = {
            schedule.POLLED: interval,
            schedule.SETTINGS: max(interval, schedule.SETTINGS_PERIOD_SECONDS),
        }
        self._urgent: Mapping[Fields, float] = {}
        self._stream_needs: Counter[tuple[Fields, float]] = Counter()
        self._periods: dict[str, float] | None = None  # By field. None if they are out of date.
        self._asked_at = dict.fromkeys(schedule.ALL, -math.inf)
        # When the last tick was due. Counting from this, and not from when it ran, prevents drift.
        self._last_due = 0.0
        self._interval = interval
        self._extra_fields: set[str] = set()
        self._extra_asked_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        self._tick(time.monotonic())
        try:
            await anyio.sleep_forever()
        finally:
            self._cancel_timer()

    @contextmanager
    def at_least_every(self, period: float, fields: Fields) -> Iterator[None]:
        """Poll these fields at least this often for as long as the block runs.

        The settings among them keep their own period.
        """
        self._stream_needs[need := (fields, period)] += 1
        if self._stream_needs[need] == 1:
            self._periods = None
            self._set_period(min(period, self.period))
        try:
            yield
        finally:
            self._stream_needs[need] -= 1
            if not self._stream_needs[need]:
                del self._stream_needs[need]
                self._periods = None  # The next tick finds out whether it may slow down.

    def add_to_next_poll(self, fields: Fields) -> None:
        """Have a reading that is due anyway sample these fields too, at most once an interval."""
        self._extra_fields |= fields

    def set_urgent_periods(self, periods: Mapping[Fields, float]) -> None:
        """Poll these fields at least this often until the next call of this method."""
        if periods != self._urgent:
            self._urgent = periods
            self._update_periods()

    def _update_periods(self) -> dict[str, float]:
        periods, shortest = dict.fromkeys(schedule.ALL, math.inf), math.inf
        streams = ((fields & schedule.POLLED, period) for fields, period in self._stream_needs)
        for fields, period in (*self._always.items(), *self._urgent.items(), *streams):
            shortest = min(shortest, period)
            for field in fields:
                periods[field] = min(periods[field], period)
        self._periods = periods
        self._set_period(shortest)
        return periods

    def _set_period(self, period: float) -> None:
        if period != self.period:
            self.period = period
            if self._timer:
                self._cancel_timer()
                self._schedule()

    def _tick(self, due: float) -> None:
        self._timer, period_before = None, self.period
        periods = self._periods or self._update_periods()
        if self.period <= period_before:  # Otherwise, whoever needed this tick has left.
            self._last_due, horizon = due, due + self.period / 2
            fields = frozenset(f for f, at in self._asked_at.items() if at + periods[f] < horizon)
            if self._extra_fields and self._extra_asked_at + self._interval < horizon:
                fields |= self._extra_fields
                self._extra_fields, self._extra_asked_at = set(), due
            self._asked_at.update(dict.fromkeys(fields, due))
            self._request_reading(fields)
        self._schedule()

    def _schedule(self) -> None:
        now = time.monotonic()
        due = max(now, self._last_due + self.period)  # Missed ticks are skipped.
        self._timer = asyncio.get_running_loop().call_later(due - now, self._tick, due)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
