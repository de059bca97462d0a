"""Measures how soon an event reaches those who follow a node."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing
from statistics import median
from typing import Any

from benchmarks.figures import ROUNDS, Figure
from benchmarks.rig import Rig
from gpustat_client import AsyncClient
from gpustat_svc.v1.gpu_stats_pb2 import WatchEventsResponse
from tests.harness import TIMEOUT_SECONDS

FOLLOWER_COUNT = 200
# The rounds begin at different points of the server's intervals.
PAUSE_SECONDS = 1.3


def followers(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    delays = asyncio.run(_delays(machine, rig.serve(machine).address))
    name = f"From an XID to the last of {FOLLOWER_COUNT} followers"
    detail = f"the worst of {len(delays)}; the median is {median(delays):.2f} s"
    yield Figure(name, max(delays), " s", 1, detail=detail)


async def _delays(machine: Any, address: str) -> list[float]:
    """Raise an XID on one GPU after another, and return how long each took to reach everybody."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(address))
        # Each watch has a connection of its own.
        watches = [
            await stack.enter_async_context(aclosing(client.watch_events()))
            for _ in range(FOLLOWER_COUNT)
        ]
        await asyncio.gather(*map(anext, watches))
        delays = []
        for gpu in machine.gpus[:ROUNDS]:
            await asyncio.sleep(PAUSE_SECONDS)
            began = time.monotonic()
            machine.raise_xid(gpu, 13)
            arrivals = asyncio.gather(*(_wait_for_xid(watch, gpu.uuid) for watch in watches))
            await asyncio.wait_for(arrivals, TIMEOUT_SECONDS)
            delays.append(time.monotonic() - began)
        return delays


async def _wait_for_xid(watch: AsyncIterator[WatchEventsResponse], uuid: str) -> None:
    while True:
        response = await anext(watch)
        if any((event.code, event.uuid) == ("XID_13", uuid) for event in response.events):
            return
