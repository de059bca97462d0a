"""The live feed of one source: when it is read, and who hears of it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from gpustat_svc.sources import conditions
from gpustat_svc.sources.source import Source, SourceCallbacks
from gpustat_svc.telemetry.poller import Poller
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.telemetry.publisher import Annotator, Publisher
from gpustat_svc.telemetry.query import Query
from gpustat_svc.telemetry.single_flight import SingleFlight
from gpustat_svc.telemetry.state_logger import StateLogger
from gpustat_svc.telemetry.stream import Stream, StreamOptions
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_UNKNOWN, Xid

# Whatever the interval, a late GPU soon proves hung or well, and the end of a fault is soon seen.
PERIOD_WHILE_LATE = 0.25
PERIOD_WHILE_FAILING = 1.0


class Feed:
    def __init__(
        self,
        make_source: Callable[[SourceCallbacks], Source],
        publisher: Publisher,
        interval: float,
    ) -> None:
        self._publisher = publisher
        self.previous: Publication | None = None  # Of the reading before the latest.
        self.annotator = Annotator()
        self.streams: set[Stream] = set()
        # Told whether the driver can be read, at first and then whenever that changes.
        self.on_readable: Callable[[bool], object] = lambda _readable: None
        self._source = make_source(SourceCallbacks(self.on_xid, self.on_change))
        self._journal = StateLogger(publisher.visibility.state)
        self._reads = SingleFlight(self._read)
        self._poller = Poller(self._reads.request, interval)
        self._periods = Counter([interval])  # How many parties need each poll period.
        self._trouble_period = self._hurried_period = math.inf
        self._readable: bool | None = None

    async def run(self) -> None:
        self._poller.start()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._source.run)
                tasks.start_soon(self._reads.run)
        finally:
            self._poller.stop()

    async def get(self, max_age: float | None = None) -> Publication:
        """The latest publication, once there is one whose reading began recently enough."""
        not_before = -math.inf if max_age is None else time.monotonic() - max_age
        while not (latest := self._publisher.latest) or latest.began < not_before:
            await self._reads.wait(not_before)
        return latest

    @contextmanager
    def subscribe(self, query: Query, pace: StreamOptions, first: Publication) -> Iterator[Stream]:
        stream = Stream(query, pace, first)
        self.streams.add(stream)
        self._count_period(pace.poll_period, +1)
        try:
            yield stream
        finally:
            self.streams.remove(stream)
            self._count_period(pace.poll_period, -1)

    def hurry(self, period: float | None) -> None:
        """From the next publication on, poll at least this often. None ends that."""
        self._hurried_period = period or math.inf

    def on_change(self) -> None:
        self._reads.request()

    def on_xid(self, uuid: str, xid: Xid) -> None:
        if publication := self._publisher.publish_xid(uuid, xid, self.annotator):
            self._announce(publication)

    async def _read(self, began: float) -> None:
        sample_time_ns = time.time_ns()
        reading = await self._source.read()
        await self.annotator.prepare(reading)
        self.previous = self._publisher.latest
        self._announce(
            self._publisher.publish_reading(reading, began, sample_time_ns, self.annotator)
        )

    def _announce(self, publication: Publication) -> None:
        slack = self._poller.period / 2
        for stream in self.streams:
            stream.offer(publication, slack)
        self._journal.record(publication)
        self._trouble_period = _trouble_period(publication)
        self._retime()
        if self._readable != (readable := not publication.error_code):
            self._readable = readable
            self.on_readable(readable)

    def _count_period(self, period: float, change: int) -> None:
        self._periods[period] += change
        if not self._periods[period]:
            del self._periods[period]
        self._retime()

    def _retime(self) -> None:
        self._poller.period = min(self._trouble_period, self._hurried_period, *self._periods)


def _trouble_period(publication: Publication) -> float:
    health_summaries = publication.health_summaries.values()
    if publication.error_code or any(
        conditions.UNRESPONSIVE.code in codes for _state, codes in health_summaries
    ):
        return PERIOD_WHILE_FAILING
    if any(state == HEALTH_STATE_UNKNOWN for state, _codes in health_summaries):
        return PERIOD_WHILE_LATE
    return math.inf
