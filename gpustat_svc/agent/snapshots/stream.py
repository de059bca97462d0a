"""Chooses the snapshots that one WatchSnapshots call receives."""

import asyncio
import math
from collections.abc import Awaitable
from typing import NamedTuple

from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.snapshots.query import Query

# A `changes_only` stream gets a snapshot this often, even if nothing changes.
HEARTBEAT_SECONDS = 30.0


class StreamOptions(NamedTuple):
    """When a stream wants snapshots, as in WatchSnapshotsRequest."""

    interval: float
    changes_only: bool = False

    @property
    def poll_period(self) -> float:
        """The longest time between two readings that still serves the stream."""
        return min(self.interval, HEARTBEAT_SECONDS) if self.changes_only else self.interval


class Stream:
    """One open WatchSnapshots call.

    It has no timer, but is offered every publication and takes those that are due. It holds at most
    one unsent snapshot, so a slow reader skips snapshots and uses no more memory.
    """

    def __init__(self, query: Query, options: StreamOptions, first: Publication) -> None:
        self._options = options
        self._query = query
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bytes] | None = None
        self._end_reason: Exception | None = None
        self._view = first.view(query)  # The last snapshot that it took.
        self._unsent = True
        self._taken_at = first.started_at
        self._due_at = first.started_at + options.interval
        self._health_summaries = first.health_summaries
        self._node_summary = first.node_summary

    def next(self) -> Awaitable[bytes]:
        """Wait for the next serialized response. Raises the reason once the stream has ended."""
        waiter = self._waiter = self._loop.create_future()
        if self._unsent or self._end_reason:
            self._wake()
        return waiter

    def offer(self, publication: Publication, tolerance: float) -> None:
        """Take the publication if one is due, or if health, an outage or a node's fault changed.

        Only a poll can be due, because another reading may not have sampled the stream's fields.
        One that is early by at most `tolerance` seconds counts as on time.
        """
        started_at = publication.started_at
        nearly = started_at + tolerance if publication.freshness.is_poll else -math.inf
        due = nearly >= self._due_at
        urgent = (
            publication.health_summaries is not self._health_summaries
            or publication.node_summary is not self._node_summary
        ) and self._note_health_change(publication)
        interval, changes_only = self._options
        heartbeat = changes_only and nearly >= self._taken_at + HEARTBEAT_SECONDS
        if not (due or urgent or heartbeat):
            return
        view = publication.view(self._query)
        if changes_only and not heartbeat and view.content == self._view.content:
            return
        if due:
            on_time = started_at - self._due_at <= tolerance
            self._due_at = (self._due_at if on_time else started_at) + interval
        self._taken_at = started_at
        self._view = view
        self._unsent = True
        self._wake()

    def end(self, reason: Exception) -> None:
        self._end_reason = reason
        self._wake()

    def _note_health_change(self, publication: Publication) -> bool:
        """Record the health of the GPUs and the node, and return whether the caller must be told.

        Health matters for the GPUs that the stream lists now, and for those that it listed last.
        """
        before, self._health_summaries = self._health_summaries, publication.health_summaries
        node_before, self._node_summary = self._node_summary, publication.node_summary
        listed = self._view.indices | publication.view(self._query).indices
        return node_before != self._node_summary or any(
            before.get(index) != self._health_summaries.get(index) for index in listed
        )

    def _wake(self) -> None:
        if not (waiter := self._waiter) or waiter.done():
            return
        if self._end_reason:
            waiter.set_exception(self._end_reason)
        else:
            self._unsent = False
            waiter.set_result(self._view.payload)
