"""One subscriber: decides which publications it gets, and holds at most one that is unsent."""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple

from gpustat_svc.errors import ServiceError
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.telemetry.query import Query

HEARTBEAT = 30.0


class StreamOptions(NamedTuple):
    interval: float
    changes_only: bool = False

    @property
    def poll_period(self) -> float:
        return min(self.interval, HEARTBEAT) if self.changes_only else self.interval


class Stream:
    """It has no timer: readings come at least as often as it needs, and it picks from those."""

    def __init__(self, query: Query, pace: StreamOptions, first: Publication) -> None:
        self.pace = pace
        self._query = query
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bytes] | None = None
        self._ending: ServiceError | None = None
        self._view = first.view(query)  # The last that it was given.
        self._unsent = True
        self._sent_at = first.began
        self._due = first.began + pace.interval
        self._health_summaries = first.health_summaries
        self._error_code = first.error_code

    def next(self) -> Awaitable[bytes]:
        """The next response to send. Raises ServiceError once the stream is ended."""
        waiter = self._waiter = self._loop.create_future()
        if self._unsent or self._ending:
            self._wake()
        return waiter

    def offer(self, publication: Publication, slack: float) -> None:
        """`slack` is how early a reading may be and still be the nearest to a due time."""
        began = publication.began
        due = began + slack >= self._due
        news = (
            publication.health_summaries is not self._health_summaries
            or publication.error_code != self._error_code
        ) and self._concerns_me(publication)
        interval, changes_only = self.pace
        heartbeat = changes_only and began + slack >= self._sent_at + HEARTBEAT
        if not (due or news or heartbeat):
            return
        view = publication.view(self._query)
        if changes_only and not heartbeat and view.content == self._view.content:
            return
        if due:
            on_time = began - self._due <= slack
            self._due = (self._due if on_time else began) + interval
        self._sent_at = began
        self._view = view
        self._unsent = True
        self._wake()

    def end(self, reason: ServiceError) -> None:
        self._ending = reason
        self._wake()

    def _concerns_me(self, publication: Publication) -> bool:
        """Whether the error changed, or the health of a GPU that is listed or just was."""
        before, self._health_summaries = self._health_summaries, publication.health_summaries
        error_before, self._error_code = self._error_code, publication.error_code
        listed = self._view.indices | publication.view(self._query).indices
        return error_before != self._error_code or any(
            before.get(index) != self._health_summaries.get(index) for index in listed
        )

    def _wake(self) -> None:
        if not (waiter := self._waiter) or waiter.done():
            return
        if self._ending:
            waiter.set_exception(self._ending)
        else:
            self._unsent = False
            waiter.set_result(self._view.payload)
