"""Follows the nodes' agents, and judges whether their snapshots can be trusted."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from gpustat_client import AsyncClient, Fleet, GpuStatsError, NodeState, Tls
from gpustat_svc._base.address import TcpAddress
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import printable
from gpustat_svc.v1.snapshot_pb2 import Snapshot

WATCH_INTERVAL_SECONDS = 2.0
STALE_AFTER_SECONDS = 7.0
CALL_TIMEOUT_SECONDS = 3.0

# These are the problems that an agent can have. Each is worded to follow "a GPU agent".
NOT_ANSWERED = "that has not answered yet"
UNREACHABLE = "that cannot be reached"
NO_DRIVER = "that cannot read the driver"
STALE = "whose readings are out of date"
SIMULATED = "that is simulated"
# An error code from an agent means that it cannot read the driver, unless the code is listed here.
_NON_DRIVER_CODES = (Code.SHUTTING_DOWN, Code.TOO_MANY_STREAMS, Code.BAD_REQUEST, Code.INTERNAL)

log = logging.getLogger(__name__)


class AgentSettings(NamedTuple):
    """How to connect to every node's agent, and whether to accept simulated ones."""

    port: int
    tls: Tls | None = None
    allow_simulated: bool = False


class AgentStatus(NamedTuple):
    """An agent's last snapshot, and the problem that keeps it from being trusted, if any."""

    snapshot: Snapshot | None = None
    problem: str = NOT_ANSWERED
    detail: str = ""


class Agents:
    """The agents of the nodes that are watched. `fleet` must run for their snapshots to arrive."""

    def __init__(self, settings: AgentSettings, fields: Sequence[str]) -> None:
        """Raises ValueError if a TLS file is invalid."""
        self._settings = settings
        self._fields = fields
        self._by_address: dict[str, list[Agent]] = {}  # A new Node may have an old one's address.
        self.fleet = Fleet(
            (),
            fields=fields,
            interval=WATCH_INTERVAL_SECONDS,
            timeout=CALL_TIMEOUT_SECONDS,
            stale_after=STALE_AFTER_SECONDS,
            on_update=self._on_update,
            tls=settings.tls,
        )

    def watch(self, node_name: str, ip: str, notify: Callable[[], None]) -> "Agent":
        """Start to follow a node's agent. `notify` is called after every update of its status."""
        agent = Agent(node_name, ip, self._settings.port, notify)
        if agent.address:
            if sharers := self._by_address.setdefault(agent.address, []):
                agent.status = sharers[0].status
            sharers.append(agent)
            self.fleet.add(agent.address)
        return agent

    def unwatch(self, agent: "Agent") -> None:
        if sharers := self._by_address.get(agent.address):
            sharers.remove(agent)
            if not sharers:
                del self._by_address[agent.address]
                self.fleet.remove(agent.address)

    async def fetch(self, agent: "Agent") -> AgentStatus:
        """Return an agent's status from a new reading, and leave `agent.status` as it is."""
        if not agent.address:
            return agent.status
        tls = self._settings.tls
        try:
            async with AsyncClient(agent.address, timeout=CALL_TIMEOUT_SECONDS, tls=tls) as client:
                snapshot = await client.snapshot(fields=self._fields, max_age=0)
        except (GpuStatsError, ValueError) as error:
            return AgentStatus(agent.status.snapshot, *_describe(error))
        return snapshot_status(snapshot, self._settings)

    def _on_update(self, state: NodeState) -> None:
        for agent in self._by_address.get(state.address, ()):
            last = agent.status.snapshot
            if state.snapshot:
                agent.update(snapshot_status(state.snapshot, self._settings))
            elif state.status == "stale":
                agent.update(AgentStatus(last, STALE, "it has stopped sending snapshots"))
            elif state.error:
                agent.update(AgentStatus(last, *_describe(state.error)))


class Agent:
    """One node's agent, with its latest `status`. A new IP address needs a new `Agent`."""

    def __init__(self, node_name: str, ip: str, port: int, notify: Callable[[], None]) -> None:
        self.ip = ip
        self.address = ""
        self.status = AgentStatus()
        self.ready = asyncio.Event()  # Set once the first attempt has succeeded or failed.
        self._node_name = node_name
        self._notify = notify
        with suppress(ValueError):
            self.address = str(TcpAddress(str(ip_address(ip)), port))
        if not self.address:
            self._set(AgentStatus(None, UNREACHABLE, "the node has no InternalIP"))

    def update(self, status: AgentStatus) -> None:
        self._set(status)
        self._notify()

    def _set(self, status: AgentStatus) -> None:
        """Store a status, and log it if its problem has changed."""
        previous, self.status = self.status.problem, status
        if status.problem and status.problem != previous:
            detail = status.detail and f" ({status.detail})"
            log.warning(
                "The node %s has a GPU agent %s%s.", self._node_name, status.problem, detail
            )
        elif previous and not status.problem and self.ready.is_set():
            log.info("The agent of %s has recovered.", self._node_name)
        self.ready.set()


def snapshot_status(snapshot: Snapshot, settings: AgentSettings) -> AgentStatus:
    """Return a snapshot's status, with a problem unless it can be trusted."""
    if snapshot.simulated and not settings.allow_simulated:
        return AgentStatus(None, SIMULATED)
    if snapshot.error.code:
        return AgentStatus(snapshot, NO_DRIVER, printable(snapshot.error.code))
    if (age := time.time() - snapshot.sample_time.ToNanoseconds() / 1e9) > STALE_AFTER_SECONDS:
        return AgentStatus(snapshot, STALE, f"by {age:.0f}s or its clock is wrong")
    return AgentStatus(snapshot, "")


def _describe(error: Exception) -> tuple[str, str]:
    """Return the problem and the detail of a failed call to an agent."""
    if isinstance(error, GpuStatsError) and error.code and error.code not in _NON_DRIVER_CODES:
        return NO_DRIVER, printable(error.code)
    return UNREACHABLE, printable(str(error).rstrip("."))[:200]
