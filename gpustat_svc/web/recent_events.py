"""Follows each node's events, and keeps the newest ones for the page to list."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import anyio
from grpc import StatusCode

from gpustat_client import AsyncClient, Event, GpuStatsError
from gpustat_svc.model.events import severity_of
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, EVENT_KIND_PROCESS
from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO

# The page begins with the events of this much time, and says for as long that some were dropped.
SPAN = timedelta(hours=12)
RETRY_SECONDS = 5.0
# A server without WatchEvents is polled, and is asked for it again after this many polls.
POLL_SECONDS = 5.0
POLL_COUNT = 12
# A server may store an event a little after a newer one. So each poll asks for the events since
# this long before the newest event that is already known.
OVERLAP = timedelta(seconds=5)
# Each limit below applies to each class of events on its own. With a single limit, the events of
# many short jobs, or many small XIDs, would push a fault off the page.
MAX_PER_NODE = 20  # The number of events that are kept for one node.
MAX_LISTED = 100  # The number of events that the page lists for all nodes together.


_Class = tuple[int, bool]  # A severity, and whether the event is routine.


class Cut(NamedTuple):
    """What is remembered of an event for which there was no room."""

    gpu_index: int | None
    is_routine: bool


def is_routine(event: Event) -> bool:
    """Return whether an event is one of those about leases and processes that every job causes."""
    is_of_a_job = event.kind in (EVENT_KIND_LEASE, EVENT_KIND_PROCESS)
    return is_of_a_job and severity_of(event) == SEVERITY_INFO


class RecentEvents:
    """One node's newest events, which `run` keeps up to date."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._by_class: dict[_Class, list[tuple[int, Event]]] = {}
        self.cut: set[Cut] = set()
        self._latest_ns = 0
        self._is_incomplete = True  # The node has not answered, or says that events may be missing.
        self._dropped_at = -math.inf
        self._token = ""
        self._poll_from: datetime | None = None
        self._polled: dict[int, datetime] = {}  # What the next poll may repeat, by its hash.

    @property
    def has_gaps(self) -> bool:
        return self._is_incomplete or time.monotonic() - self._dropped_at < SPAN.total_seconds()

    @property
    def events(self) -> list[tuple[int, Event]]:
        """Each event, after the time in nanoseconds by which it is sorted."""
        return [entry for entries in self._by_class.values() for entry in entries]

    async def run(self) -> None:
        """Follow the node until cancelled."""
        try:
            while True:
                try:
                    await self._watch_or_poll()
                except GpuStatsError as error:
                    self._note_failure(error)
                    await anyio.sleep(RETRY_SECONDS)
        finally:
            with anyio.move_on_after(0.1, shield=True):
                await self._client.close()

    async def _watch_or_poll(self) -> None:
        try:
            await self._watch()
        except GpuStatsError as error:
            if error.status != StatusCode.UNIMPLEMENTED:
                raise
            for _ in range(POLL_COUNT):
                await self._poll()
                await anyio.sleep(POLL_SECONDS)

    async def _watch(self) -> None:
        responses = self._client.watch_events(
            since=SPAN, resume_token=self._token, on_disconnect=self._note_failure
        )
        async with aclosing(responses):
            async for response in responses:
                if not self._token:
                    self._start_over()
                self._token, self._is_incomplete = response.resume_token, bool(response.findings)
                if response.dropped:
                    self._dropped_at = time.monotonic()
                for event in response.events:
                    self._add(event)

    async def _poll(self) -> None:
        response = await self._client.events(since=self._poll_from or SPAN)
        if self._token:
            self._start_over()
        self._is_incomplete = bool(response.findings)
        for event in response.events:
            # Polls overlap, so an event can arrive twice. An upgrade adds fields to it meanwhile.
            key = hash((event.event_time.ToNanoseconds(), event.uuid, event.code, event.message))
            if key not in self._polled:
                self._polled[key] = event.event_time.ToDatetime(timezone.utc)
                self._add(event)
        # Going on from a time in the future would miss what follows once that clock is set right.
        now = datetime.now(timezone.utc)
        if latest := max((at for at in self._polled.values() if at <= now), default=None):
            self._poll_from = latest - OVERLAP
            self._polled = {key: at for key, at in self._polled.items() if at >= self._poll_from}

    def _note_failure(self, _error: GpuStatsError) -> None:
        self._is_incomplete = True

    def _start_over(self) -> None:
        """Forget all events, because a server of another version is about to send them again."""
        self._by_class, self.cut, self._latest_ns = {}, set(), 0
        self._token, self._poll_from, self._polled = "", None, {}

    def _add(self, event: Event) -> None:
        # Whatever a node's clock does, its events keep their order and none is in the future.
        time_ns = min(event.event_time.ToNanoseconds(), time.time_ns())
        self._latest_ns = max(self._latest_ns + 1, time_ns)
        kept = self._by_class.setdefault(_class_of(event), [])
        # An event that is part of a response keeps that whole response in memory. Parsing the
        # serialized event makes a copy that does not.
        kept.append((self._latest_ns, Event.FromString(event.SerializeToString())))
        if len(kept) > MAX_PER_NODE:
            routine = is_routine(event)
            _time_ns, old = kept.pop(0 if routine else _least_telling([e for _at, e in kept]))
            self.cut.add(Cut(old.index if old.HasField("index") else None, routine))


def newest(by_address: Mapping[str, RecentEvents]) -> list[tuple[str, Event]]:
    """Return the newest events of all nodes, newest first, as pairs of node address and event."""
    entries = [(at, a, event) for a, recent in by_address.items() for at, event in recent.events]
    counts: Counter[_Class] = Counter()
    listed = []
    for _at, address, event in sorted(entries, key=lambda entry: entry[0], reverse=True):
        counts[event_class := _class_of(event)] += 1
        if counts[event_class] <= MAX_LISTED:
            listed.append((address, event))
    return listed


def _least_telling(events: Sequence[Event]) -> int:
    """Return the position of the oldest of the most repeated events, or else of the noisiest GPU.

    This way, a storm of errors on one GPU does not push out the only error of another.
    """
    keys = [(event.uuid, event.code) for event in events]
    repeats, by_gpu = Counter(keys), Counter(uuid for uuid, _code in keys)
    return max(range(len(keys)), key=lambda at: (repeats[keys[at]], by_gpu[keys[at][0]]))


def _class_of(event: Event) -> _Class:
    return severity_of(event), is_routine(event)
