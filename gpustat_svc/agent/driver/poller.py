"""Runs one reading at a time: the polls, and between them the readings that callers ask for."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.schedule import Need, Scheduler
from gpustat_svc.agent.driver.source import Plan
from gpustat_svc.agent.driver.stalls import MAX_PATIENCE_SECONDS
from gpustat_svc.agent.driver.table import Samplers

# Readings start at least this far apart, however many callers ask for new ones.
MIN_SPACING_SECONDS = 0.05


class Poller:
    """A single flight: all who ask before a reading starts share it.

    Readings run in the task of `run`, so a caller that is cancelled does not cancel one. A poll
    gives way to callers, but they take turns with it, so neither can starve the other.
    """

    def __init__(self, interval: float, clock: Clock) -> None:
        self.scheduler = Scheduler(interval)
        self._clock = clock
        self._may_start_at = -math.inf
        # The samplers that the next reading must run, by a GPU's UUID, or by "" for all GPUs.
        self._requested: defaultdict[str, set[str]] = defaultdict(set)
        self._requested_reading = asyncio.Event()  # Set when that reading has ended.
        self._any_reading = asyncio.Event()
        self._urgent: set[Need] = set()
        self._fast_count = int(interval < MAX_PATIENCE_SECONDS)  # Of those who need quick polls.
        self._changed = asyncio.Event()

    def request(self, samplers: Iterable[str] = (), uuids: Collection[str] = ()) -> None:
        """Have these samplers run after now, on these GPUs or else on all, without waiting."""
        for uuid in uuids or [""]:
            self._requested[uuid].update(samplers)
        self._changed.set()

    async def read(self, samplers: Samplers) -> None:
        """Wait for the end of a reading that starts after now, and runs these samplers."""
        self.request(samplers)
        await self._requested_reading.wait()

    async def wait_for_poll(self, samplers: Samplers) -> None:
        """Wait for whichever reading ends next, and ask for nothing but a wider poll."""
        self.scheduler.add_to_next_poll(samplers)
        await self._any_reading.wait()

    @contextmanager
    def at_least_every(self, period: float, samplers: Samplers) -> Iterator[None]:
        """Poll these samplers this often, as far as the table allows, while the block runs."""
        self._add_need((samplers, period), 1)
        self._fast_count += period < MAX_PATIENCE_SECONDS
        try:
            yield
        finally:
            self._fast_count -= period < MAX_PATIENCE_SECONDS
            self._add_need((samplers, period), -1)

    def set_urgent_needs(self, needs: set[Need]) -> None:
        """Poll for these needs too, until the next call of this method."""
        for need in needs ^ self._urgent:
            self._add_need(need, 1 if need in needs else -1)
        self._urgent = needs

    def rest(self, seconds: float) -> None:
        """Start no reading for this long, so that the event loop has time for other work."""
        self._may_start_at = max(self._may_start_at, self._clock.monotonic() + seconds)

    async def run(
        self,
        take_reading: Callable[[Plan, bool], Awaitable[bool]],
        sampler_costs: Callable[[], Mapping[str, float]],
    ) -> None:
        """Call `take_reading` until cancelled, with each plan and whether that is a poll's.

        It returns False if the reading gave way, and a poll then goes on at its next turn.
        """
        poll, was_poll = None, False
        while True:
            now = await self._wait_for_work(has_poll=poll is not None)
            self._may_start_at = now + MIN_SPACING_SECONDS
            is_poll_due = poll is not None or now >= self.scheduler.next_poll_at
            # After a poll's turn, a caller who is waiting goes first.
            is_poll = is_poll_due and not (was_poll and self._requested)
            if is_poll:
                poll = poll or self.scheduler.plan_poll(now, sampler_costs())
                poll = poll._replace(started_at=now, should_yield=lambda: bool(self._requested))
                if await take_reading(poll._replace(is_hurried=self._fast_count > 0), True):
                    poll = None
            else:
                on_single_gpus, self._requested = self._requested, defaultdict(set)
                ended, self._requested_reading = self._requested_reading, asyncio.Event()
                required = dict.fromkeys(on_single_gpus.pop("", ()), now)
                await take_reading(Plan(now, required, on_single_gpus), False)
                ended.set()
            was_poll = is_poll
            self._any_reading.set()
            self._any_reading.clear()

    async def _wait_for_work(self, *, has_poll: bool) -> float:
        """Return the time, once a reading is due and may start."""
        while True:
            due_at = -math.inf if has_poll or self._requested else self.scheduler.next_poll_at
            now = self._clock.monotonic()
            if (delay := max(due_at, self._may_start_at) - now) <= 0:
                return now
            self._changed.clear()
            # The event loop's timers count whole milliseconds, and so can end a little early.
            timer = asyncio.get_running_loop().call_later(delay + 0.001, self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _add_need(self, need: Need, count: int) -> None:
        period = self.scheduler.poll_period
        self.scheduler.add_need(need, count)
        if self.scheduler.poll_period < period:
            self._changed.set()
