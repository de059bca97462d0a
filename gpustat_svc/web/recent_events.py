"""Polls each node for its events, and keeps the newest ones for the page to list."""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta, timezone
from typing import TypeVar

import anyio

from gpustat_client import AsyncClient, Event, GpuStatsError
from gpustat_svc.model.events import LEASE_WARNINGS
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, EVENT_KIND_PROCESS

# Until a node has reported an event, each poll asks for the events of this much time.
SPAN = timedelta(hours=12)
# A server may store an event a little after a newer one. So each poll asks for the events since
# this long before the newest event that is already known.
OVERLAP = timedelta(seconds=5)
# Each limit below applies twice: once to routine events, and once to all other events, such as
# XIDs. With a single limit, the events of many short jobs would push a fault off the page.
MAX_PER_NODE = 20  # The number of events that are kept for one node.
MAX_LISTED = 100  # The number of events that the page lists for all nodes together.

T = TypeVar("T")


def is_routine(event: Event) -> bool:
    """Return whether an event is one of those about leases and processes that every job causes."""
    return event.kind in (EVENT_KIND_LEASE, EVENT_KIND_PROCESS) and event.code not in LEASE_WARNINGS


class RecentEvents:
    """One node's newest events. `run` keeps them up to date in `events`, newest first."""

    def __init__(self, client: AsyncClient) -> None:
        self.events: list[Event] = []
        # Events may be missing, because the last poll failed or the server's answer said so.
        self.has_gaps = False
        self._client = client

    async def run(self, delay: float, interval: float) -> None:
        """Poll the node every `interval` seconds until cancelled, starting after `delay`."""
        await anyio.sleep(delay)
        try:
            while True:
                await self._refresh()
                await anyio.sleep(interval)
        finally:
            with anyio.move_on_after(0.1, shield=True):
                await self._client.close()

    async def _refresh(self) -> None:
        """Fetch the node's new events, and drop the oldest events that exceed the limit."""
        latest = self.events[0].event_time.ToDatetime(timezone.utc) if self.events else None
        try:
            response = await self._client.events(since=latest - OVERLAP if latest else SPAN)
        except GpuStatsError:
            self.has_gaps = True
            return
        self.has_gaps = bool(response.findings)
        # Polls overlap, so an event can arrive twice. Its serialized form identifies it.
        distinct = {event.SerializeToString(): event for event in (*self.events, *response.events)}
        kept = _newest(list(distinct.items()), MAX_PER_NODE)
        # An event that is part of a response keeps that whole response in memory. Parsing the
        # serialized event makes a copy that does not.
        self.events = [Event.FromString(serialized) for serialized, _event in kept]


def newest(by_address: Mapping[str, RecentEvents]) -> list[tuple[str, Event]]:
    """Return the newest events of all nodes, newest first, as pairs of node address and event."""
    return _newest([(a, e) for a, recent in by_address.items() for e in recent.events], MAX_LISTED)


def _newest(entries: list[tuple[T, Event]], count: int) -> list[tuple[T, Event]]:
    """Return the newest `count` routine events and the newest `count` other events, newest first.

    Each entry is a pair of any value that the caller needs back, and an event.
    """
    entries.sort(key=lambda entry: entry[1].event_time.ToNanoseconds(), reverse=True)
    seen: Counter[bool] = Counter()  # The number of routine events, and of other events, so far.
    kept = []
    for entry in entries:
        seen[routine := is_routine(entry[1])] += 1
        if seen[routine] <= count:
            kept.append(entry)
    return kept
