"""Follows each node's events, and keeps the latest."""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta, timezone
from typing import TypeVar

import anyio

from gpustat_client import AsyncClient, Event, GpuStatsError
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, EVENT_KIND_PROCESS

SPAN = timedelta(hours=12)
# An event can be stored a little after a later one, so each call goes back this far.
OVERLAP = timedelta(seconds=5)
# The limits are for routine events and for the others, so that short jobs push out no fault.
MAX_PER_NODE = 20
MAX_LISTED = 100

T = TypeVar("T")


def is_routine(event: Event) -> bool:
    return event.kind in (EVENT_KIND_LEASE, EVENT_KIND_PROCESS)


class RecentEvents:
    """One node's latest events, newest first."""

    def __init__(self, client: AsyncClient) -> None:
        self.events: list[Event] = []
        self.has_gaps = False  # The last call failed, or the server said that some are missing.
        self._client = client

    async def run(self, delay: float, interval: float) -> None:
        await anyio.sleep(delay)
        try:
            while True:
                await self._refresh()
                await anyio.sleep(interval)
        finally:
            with anyio.move_on_after(0.1, shield=True):
                await self._client.close()

    async def _refresh(self) -> None:
        latest = self.events[0].event_time.ToDatetime(timezone.utc) if self.events else None
        try:
            response = await self._client.events(since=latest - OVERLAP if latest else SPAN)
        except GpuStatsError:
            self.has_gaps = True
            return
        self.has_gaps = bool(response.findings)
        # Parsing them again makes copies, so a few events do not keep a large response in memory.
        distinct = {event.SerializeToString(): event for event in (*self.events, *response.events)}
        kept = _newest(list(distinct.items()), MAX_PER_NODE)
        self.events = [Event.FromString(serialized) for serialized, _event in kept]


def newest(by_address: Mapping[str, RecentEvents]) -> list[tuple[str, Event]]:
    """Return the newest events of all nodes, each after its node's address."""
    return _newest([(a, e) for a, recent in by_address.items() for e in recent.events], MAX_LISTED)


def _newest(entries: list[tuple[T, Event]], count: int) -> list[tuple[T, Event]]:
    """Return this many of the newest routine events and this many others, newest first."""
    entries.sort(key=lambda entry: entry[1].event_time.ToNanoseconds(), reverse=True)
    seen: Counter[bool] = Counter()
    kept = []
    for entry in entries:
        seen[routine := is_routine(entry[1])] += 1
        if seen[routine] <= count:
            kept.append(entry)
    return kept
