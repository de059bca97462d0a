"""Follows the nodes' agents, and judges whether their snapshots can be trusted."""

import asyncio
import logging
import time
from collections.abc import Callable
from ipaddress import ip_address
from typing import NamedTuple

from gpustat_client import AsyncClient, Fleet, GpuStatsError, NodeState, Tls
from gpustat_svc.common.address import TcpAddress
from gpustat_svc.errors import Code
from gpustat_svc.extender.node_capacity import FIELDS, AgentReport
from gpustat_svc.extender.objects import GpuNode
from gpustat_svc.extender.rejection import Rejection
from gpustat_svc.text import printable
from gpustat_svc.v1.snapshot_pb2 import Snapshot

WATCH_INTERVAL_SECONDS = 2.0
STALE_AFTER_SECONDS = 7.0
CALL_TIMEOUT_SECONDS = 3.0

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


class Agents:
    """The agents of the nodes that are watched. `fleet` must run for their reports to arrive."""

    def __init__(self, settings: AgentSettings) -> None:
        """Raises ValueError if a TLS file is invalid."""
        self._settings = settings
        self._by_address: dict[str, list[Agent]] = {}  # A new Node may have an old one's address.
        self.fleet = Fleet(
            (),
            fields=FIELDS,
            interval=WATCH_INTERVAL_SECONDS,
            timeout=CALL_TIMEOUT_SECONDS,
            stale_after=STALE_AFTER_SECONDS,
            on_update=self._on_update,
            tls=settings.tls,
        )

    def watch(self, node: GpuNode, notify: Callable[[], None]) -> "Agent":
        """Start to follow a node's agent. `notify` is called after every update of its report."""
        agent = Agent(node, self._settings, notify)
        if agent.address:
            if sharers := self._by_address.setdefault(agent.address, []):
                agent.report = sharers[0].report
            sharers.append(agent)
            self.fleet.add(agent.address)
        return agent

    def unwatch(self, agent: "Agent") -> None:
        if sharers := self._by_address.get(agent.address):
            sharers.remove(agent)
            if not sharers:
                del self._by_address[agent.address]
                self.fleet.remove(agent.address)

    def _on_update(self, state: NodeState) -> None:
        for agent in self._by_address.get(state.address, ()):
            agent.update(state)


class Agent:
    """One node's agent, with its latest `report`."""

    def __init__(self, node: GpuNode, settings: AgentSettings, notify: Callable[[], None]) -> None:
        self.node = node  # The Node as it was at the start. A new address needs a new `Agent`.
        self.report = AgentReport()
        self.ready = asyncio.Event()  # Set once the first attempt has succeeded or failed.
        self._settings = settings
        self._notify = notify
        try:
            self.address = str(TcpAddress(str(ip_address(node.address)), settings.port))
        except ValueError:
            self.address = ""
            self.report = AgentReport(None, Rejection(_UNREACHABLE, "the node has no InternalIP"))
            log.warning("The node %s %s.", node.name, self.report.rejection)
            self.ready.set()

    async def fetch_report(self) -> AgentReport:
        """Return a report from a new reading of the driver, without changing `report`."""
        if not self.address:
            return self.report
        tls = self._settings.tls
        try:
            async with AsyncClient(self.address, timeout=CALL_TIMEOUT_SECONDS, tls=tls) as client:
                snapshot = await client.snapshot(fields=FIELDS, max_age=0)
        except (GpuStatsError, ValueError) as error:
            return AgentReport(self.report.snapshot, _error_rejection(error))
        return snapshot_report(snapshot, self._settings)

    def update(self, state: NodeState) -> None:
        if state.snapshot:
            self._set_report(snapshot_report(state.snapshot, self._settings))
        elif state.status == "stale":
            rejection = Rejection(_STALE, "it has stopped sending snapshots")
            self._set_report(AgentReport(self.report.snapshot, rejection))
        elif state.error:
            self._set_report(AgentReport(self.report.snapshot, _error_rejection(state.error)))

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
