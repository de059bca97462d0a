"""Clocks for testing the agent's rules in-process."""

import asyncio

from gpustat_svc.agent.clock import Clock

EPOCH_NS = 1_800_000_000 * 10**9


class GivenClock(Clock):
    """A clock whose time a function gives, in seconds. The default is the event loop's time."""

    def __init__(self, now=None):
        self.monotonic = now or asyncio.get_running_loop().time

    def time_ns(self):
        return EPOCH_NS + round(self.monotonic() * 1e9)
