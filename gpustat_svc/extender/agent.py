"""Watches the snapshots of one node's agent."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple, NoReturn

import anyio

from gpustat_client import AsyncClient, GpuStatsError, Tls
from gpustat_svc.common.address import TcpAddress
from gpustat_svc.common.backoff import Backoff
from gpustat_svc.errors import Code
from gpustat_svc.extender.node_capacity import FIELDS, AgentReport
from gpustat_svc.extender.objects import GpuNode
from gpustat_svc.extender.rejection import Rejection
from gpustat_svc.text import printable
from gpustat_svc.v1.snapshot_pb2 import Snapshot

WATCH_INTERVAL_SECONDS = 2.0
STALE_AFTER_SECONDS = 7.0
CALL_TIMEOUT_SECONDS = 3.0
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.2, 4.0

_UNREACHABLE = "had a GPU agent that cannot be reached"
_NO_DRIVER = "had a GPU agent that cannot read the driver"
_STALE = "had a GPU agent whose readings are out of date"
_RECOVERING = "had a GPU agent that is waiting for leases to be reclaimed"
# Any other code from an agent means that it cannot read the driver.
_NON_DRIVER_CODES = (Code.SHUTTING_DOWN, Code.TOO_MANY_STREAMS, Code.BAD_REQUEST, Code.INTERNAL)

log = logging.getLogger(__name__)


class AgentSettings(NamedTuple):
    """How to connect to every node's agent, and whether to accept simulated ones."""

    port: int
    tls: Tls | None = None
    allow_simulated: bool = False


class AgentWatcher:
    """Keeps `report` up to date from one agent's snapshot stream, and reconnects as needed."""

    def __init__(self, node: GpuNode, settings: AgentSettings, notify: Callable[[], None]) -> None:
        """Start watching. `notify` is called after every update of `report`."""
        self.node = node  # The Node as it was at the start. A new address needs a new watcher.
        self.report = AgentReport()
        self.ready = asyncio.Event()  # Set once the first attempt has succeeded or failed.
        self._settings = settings
        self._notify = notify
        self._client: AsyncClient | None = None
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()

    async def fetch_report(self) -> AgentReport:
        """Return a report from a new reading of the driver, without changing `report`."""
        if not self._client:
            return self.report
        try:
            snapshot = await self._client.snapshot(fields=FIELDS, max_age=0)
            return snapshot_report(snapshot, self._settings)
        except GpuStatsError as error:
            return AgentReport(self.report.snapshot, _error_rejection(error))

    async def _run(self) -> None:
        backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        try:
            while True:
                try:
                    await self._watch()
                    rejection = Rejection(_STALE, "it has stopped sending snapshots")
                except (GpuStatsError, ValueError) as error:
                    rejection = _error_rejection(error)
                if not self.report.rejection:
                    backoff.reset()
                self._set_report(AgentReport(self.report.snapshot, rejection))
                await asyncio.sleep(backoff.next_with_jitter())
        finally:
            if self._client:
                await self._client.close()

    async def _watch(self) -> None:
        """Record each snapshot, and return when none has come for `STALE_AFTER_SECONDS`."""
        if not self.node.address:
            raise ValueError("the node has no InternalIP")
        target, tls = str(TcpAddress(self.node.address, self._settings.port)), self._settings.tls
        self._client = self._client or AsyncClient(target, timeout=CALL_TIMEOUT_SECONDS, tls=tls)
        interval = WATCH_INTERVAL_SECONDS
        snapshots = self._client.watch(fields=FIELDS, interval=interval, on_disconnect=_reraise)
        async with aclosing(snapshots):
            with anyio.move_on_after(STALE_AFTER_SECONDS) as scope:
                async for snapshot in snapshots:
                    scope.deadline = anyio.current_time() + STALE_AFTER_SECONDS
                    self._set_report(snapshot_report(snapshot, self._settings))

    def _set_report(self, report: AgentReport) -> None:
        """Store a report, and log it if the kind of rejection has changed."""
        previous, self.report = self.report.rejection, report
        if report.rejection and (not previous or previous.summary != report.rejection.summary):
            log.warning("The node %s %s.", self.node.name, report.rejection)
        elif previous and not report.rejection and self.ready.is_set():
            log.info("The agent of %s has recovered.", self.node.name)
        self.ready.set()
        self._notify()


def snapshot_report(snapshot: Snapshot, settings: AgentSettings) -> AgentReport:
    """Return a snapshot's report, with a rejection unless it can be trusted."""
    if snapshot.simulated and not settings.allow_simulated:
        return AgentReport(None, Rejection("had a GPU agent that is simulated"))
    if snapshot.error.code:
        return AgentReport(snapshot, Rejection(_NO_DRIVER, printable(snapshot.error.code)))
    if (age := time.time() - snapshot.sample_time.ToNanoseconds() / 1e9) > STALE_AFTER_SECONDS:
        return AgentReport(snapshot, Rejection(_STALE, f"by {age:.0f}s or its clock is wrong"))
    return AgentReport(snapshot, Rejection(_RECOVERING) if snapshot.recovering else None)


def _error_rejection(error: Exception) -> Rejection:
    """Return the rejection for a failed call to an agent."""
    if isinstance(error, GpuStatsError) and error.code and error.code not in _NON_DRIVER_CODES:
        return Rejection(_NO_DRIVER, printable(error.code))
    return Rejection(_UNREACHABLE, printable(str(error).rstrip("."))[:200])


def _reraise(error: GpuStatsError) -> NoReturn:
    """Stop the client from reconnecting each second, which is too often if many agents are down."""
    raise error
