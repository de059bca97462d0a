"""Follows the agent of one node."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import NoReturn

import anyio

from gpustat_client import AsyncClient, GpuStatsError, Tls
from gpustat_svc.common.address import TcpAddress
from gpustat_svc.common.backoff import Backoff
from gpustat_svc.errors import Code
from gpustat_svc.extender.node_capacity import FIELDS, AgentReport
from gpustat_svc.extender.rejection import Rejection
from gpustat_svc.kube.objects import GpuNode
from gpustat_svc.text import printable
from gpustat_svc.v1.snapshot_pb2 import Snapshot

WATCH_INTERVAL_SECONDS = 2.0
STALE_AFTER_SECONDS = 7.0
TIMEOUT = 3.0
FIRST_RETRY, MAX_RETRY_SECONDS = 0.2, 4.0

_UNREACHABLE = "had a GPU agent that cannot be reached"
_STALE = "had a GPU agent whose readings are out of date"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentSettings:
    port: int
    tls: Tls | None = None
    allow_simulated: bool = False


class AgentWatcher:
    def __init__(
        self, node: GpuNode, settings: AgentSettings, on_report: Callable[[], None]
    ) -> None:
        self.address = node.address
        self.report = AgentReport()
        self.ready = asyncio.Event()  # It has answered, or failed to, at least once.
        self._name = node.name
        self._settings = settings
        self._on_report = on_report
        self._client: AsyncClient | None = None
        self._task = asyncio.create_task(self._follow())

    def close(self) -> None:
        self._task.cancel()

    async def fetch_report(self) -> AgentReport:
        """From a new reading."""
        if not self._client:
            return self.report
        try:
            return self._judged(await self._client.snapshot(fields=FIELDS, max_age=0))
        except GpuStatsError as error:
            return self._failed(error)

    async def _follow(self) -> None:
        backoff = Backoff(FIRST_RETRY, MAX_RETRY_SECONDS)
        try:
            while True:
                try:
                    await self._watch()
                    failure = AgentReport(
                        self.report.snapshot, Rejection(_STALE, "it has fallen silent")
                    )
                except (GpuStatsError, ValueError) as error:
                    failure = self._failed(error)
                if not self.report.rejection:
                    backoff.reset()
                self._note(failure)
                await asyncio.sleep(backoff.next_with_jitter())
        finally:
            if self._client:
                await self._client.close()

    async def _watch(self) -> None:
        """Until it falls silent."""
        if not self.address:
            raise ValueError("the node has no InternalIP")
        target = str(TcpAddress(self.address, self._settings.port))
        self._client = self._client or AsyncClient(target, timeout=TIMEOUT, tls=self._settings.tls)
        snapshots = self._client.watch(
            fields=FIELDS, interval=WATCH_INTERVAL_SECONDS, on_disconnect=_give_up
        )
        async with aclosing(snapshots):
            with anyio.move_on_after(STALE_AFTER_SECONDS) as silence:
                async for snapshot in snapshots:
                    silence.deadline = anyio.current_time() + STALE_AFTER_SECONDS
                    self._note(self._judged(snapshot))

    def _judged(self, snapshot: Snapshot) -> AgentReport:
        if snapshot.simulated and not self._settings.allow_simulated:
            return AgentReport(None, Rejection("had a GPU agent that is simulated"))
        if snapshot.error.code:
            return AgentReport(snapshot, _no_driver(snapshot.error.code))
        if (age := time.time() - snapshot.sample_time.ToNanoseconds() / 1e9) > STALE_AFTER_SECONDS:
            return AgentReport(snapshot, Rejection(_STALE, f"by {age:.0f}s or its clock is wrong"))
        return AgentReport(snapshot, None)

    def _failed(self, error: Exception) -> AgentReport:
        code = error.code if isinstance(error, GpuStatsError) else None
        if code and code not in (
            Code.SHUTTING_DOWN,
            Code.TOO_MANY_STREAMS,
            Code.BAD_REQUEST,
            Code.INTERNAL,
        ):
            return AgentReport(self.report.snapshot, _no_driver(code))
        return AgentReport(
            self.report.snapshot, Rejection(_UNREACHABLE, printable(str(error).rstrip("."))[:200])
        )

    def _note(self, report: AgentReport) -> None:
        before, self.report = self.report.rejection, report
        if report.rejection and (not before or before.summary != report.rejection.summary):
            log.warning("The node %s %s.", self._name, report.rejection)
        elif before and not report.rejection and self.ready.is_set():
            log.info("The agent of %s is in order again.", self._name)
        self.ready.set()
        self._on_report()


def _no_driver(code: str) -> Rejection:
    return Rejection("had a GPU agent that cannot read the driver", printable(code))


def _give_up(error: GpuStatsError) -> NoReturn:
    """The client would try again every second, which is too often for a cluster of dead agents."""
    raise error
