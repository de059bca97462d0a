"""Keeps one server's stream open for a `Fleet`, and judges whether its last snapshot is fresh."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import grpc

from gpustat_client import _errors
from gpustat_client._endpoint import Endpoint
from gpustat_client._errors import GpuStatsError, UnavailableError
from gpustat_svc._base.backoff import Backoff
from gpustat_svc.v1.gpu_stats_pb2 import WatchSnapshotsRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# These are longer than one client's delays, because hundreds of servers may be down at once.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.2, 4.0


@dataclass(frozen=True)
class NodeState:
    """What a `Fleet` knows about one server."""

    address: str
    """The server, as `host:port` or `unix:PATH`. Give a `Client` the fleet's `tls` too."""
    status: Literal["connecting", "live", "stale", "unreachable"] = "connecting"
    """"stale" means connected but silent for too long. "unreachable" includes a refused request."""
    snapshot: Snapshot | None = None
    """The latest snapshot, but only while the node is live. A driver outage is in its `error`."""
    error: GpuStatsError | None = None
    """Why the node is stale or unreachable."""
    hostname: str = ""
    """The name in the server's last snapshot, or empty if it has never sent one."""


class StreamSettings(NamedTuple):
    """The arguments of `Fleet` that all its streams share. Times are in seconds."""

    request: WatchSnapshotsRequest
    timeout: float
    stale_after: float | None
    on_update: Callable[[NodeState], object] | None


class NodeStream:
    """One server's stream. A silent one stays open, because keepalive ends it if it is dead."""

    def __init__(self, endpoint: Endpoint, settings: StreamSettings) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._latest = NodeState(endpoint.address), math.inf  # With the time when it goes stale.
        self._updated = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def state(self) -> NodeState:
        state, stale_at = self._latest
        # The timer is not enough, because it is late when the event loop has been blocked.
        return self._stale() if time.monotonic() >= stale_at else state

    def start(self, updated: asyncio.Event) -> asyncio.Task[None]:
        """Return the task that follows the server, and sets `updated` at each update."""
        self._updated, self._task = updated, asyncio.create_task(self._run())
        timed_out = self._failed("unreachable", _errors.timed_out(self._endpoint.address))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._settings.timeout, self._update, timed_out)
        return self._task

    def stop(self) -> None:
        if self._task and self._timer:
            self._task.cancel()
            self._timer.cancel()

    async def _run(self) -> None:
        backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        while True:
            async with await self._endpoint.connect_async() as channel:
                call = GpuStatsStub(channel).WatchSnapshots(self._settings.request)
                try:
                    async for response in call:  # type: ignore[attr-defined]
                        backoff.reset()
                        self._receive(response.snapshot)
                    error = _errors.stream_ended(self._endpoint.address)
                except grpc.RpcError as cause:
                    error = _errors.from_rpc_error(cause, self._endpoint)
                self._update(self._failed("unreachable", error))
            await asyncio.sleep(backoff.next_with_jitter())

    def _receive(self, snapshot: Snapshot) -> None:
        # A read-only listener sends no faster than it polls, whatever the request asks for.
        intervals = (self._settings.request.interval, snapshot.poll_interval)
        interval = max(each.ToNanoseconds() for each in intervals) / 1e9
        # An older server does not tell its interval. Keepalive then finds it frozen, but later.
        fresh_for = self._settings.stale_after or (3 * interval + 1 if interval else math.inf)
        state = NodeState(self._endpoint.address, "live", snapshot, None, snapshot.hostname)
        self._update(state, fresh_for)

    def _update(self, state: NodeState, fresh_for: float = math.inf) -> None:
        self._latest, loop = (state, time.monotonic() + fresh_for), asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        if fresh_for < math.inf:
            self._timer = loop.call_later(fresh_for, lambda: self._update(self._stale()))
        if self._settings.on_update:
            # This way, an exception in the callback is logged and does not end the stream.
            loop.call_soon(self._settings.on_update, state)
        self._updated.set()

    def _stale(self) -> NodeState:
        message = f"{self._endpoint.address} has stopped sending snapshots."
        return self._failed("stale", UnavailableError(message, grpc.StatusCode.DEADLINE_EXCEEDED))

    def _failed(self, status: Literal["stale", "unreachable"], error: GpuStatsError) -> NodeState:
        return NodeState(self._endpoint.address, status, None, error, self._latest[0].hostname)
