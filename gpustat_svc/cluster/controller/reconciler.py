"""Makes one node's rules, condition and Events agree with its agent. It writes only differences."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from http import HTTPStatus

from gpustat_svc._base.backoff import Backoff
from gpustat_svc.cluster.controller import device_taints, verdicts
from gpustat_svc.cluster.controller.cache import NodeObjects, ObjectCache
from gpustat_svc.cluster.controller.device_taints import TaintRule
from gpustat_svc.cluster.controller.verdicts import CONDITION_TYPE, NodeCondition, NodeEvent
from gpustat_svc.cluster.kube.agents import Agent, Agents, AgentStatus
from gpustat_svc.cluster.kube.api import ApiError, Kind, KubeApi
from gpustat_svc.cluster.kube.objects import Json

# A node becomes Unknown only after this long, so that an agent's restart causes no write.
UNKNOWN_AFTER_SECONDS = 5.0
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 10.0
MAX_UNSENT_EVENTS = 64
# By convention, Events about nodes are in this namespace.
EVENTS_PATH = "/api/v1/namespaces/default/events"
_RULES: Kind = "devicetaintrules"

log = logging.getLogger(__name__)


@dataclass
class ControllerContext:
    """What the reconcilers of all nodes share."""

    api: KubeApi
    agents: Agents
    cache: ObjectCache
    # This limits the concurrent writes of conditions and Events, so that a thousand such writes
    # cannot delay the write of a taint.
    write_slots: asyncio.Semaphore
    rule_owners: Sequence[Json] = ()


class NodeReconciler:
    """The work for one node name. `changed` must be set whenever one of its inputs changes."""

    def __init__(self, name: str, context: ControllerContext) -> None:
        self.changed = asyncio.Event()
        self._name = name
        self._context = context
        self._agent: Agent | None = None
        self._unknown_at = math.inf
        self._unsent: deque[Json] = deque(maxlen=MAX_UNSENT_EVENTS)

    async def run(self) -> None:
        """Reconcile after each change, and return once the node needs nothing more."""
        writers = (self._write_rules, self._write_condition, self._send_events)
        steps = [_Step(write, self._name, self.changed.set) for write in writers]
        while True:
            self.changed.clear()
            self._follow_agent()
            # If the API server refuses one kind of write, the other kinds are still attempted.
            outcomes = [await step.attempt() for step in steps]
            if all(outcomes) and not (self._agent or self.changed.is_set()):
                return
            await self.changed.wait()

    @property
    def _node(self) -> NodeObjects:
        return self._context.cache.nodes.get(self._name) or NodeObjects()

    @property
    def _status(self) -> AgentStatus:
        return self._agent.status if self._agent else AgentStatus()

    def _follow_agent(self) -> None:
        node, agents = self._node, self._context.agents
        if self._agent and (not node.is_gpu_node or node.ip != self._agent.ip):
            agents.unwatch(self._agent)
            self._agent = None
        if node.is_gpu_node and not self._agent:
            self._agent = agents.watch(self._name, node.ip, self.changed.set)

    async def _write_rules(self) -> None:
        node = self._node
        existing, gpus = dict(node.rules), verdicts.trusted_gpus(self._status)
        wanted = device_taints.wanted_rules(self._name, gpus, node.devices, existing.values())
        wanted = wanted if node.uid else set()
        writes = [
            *map(self._create_rule, wanted.difference(existing.values())),
            *(self._delete_rule(uid, rule) for uid, rule in existing.items() if rule not in wanted),
        ]
        # If the API server refuses one rule, the other rules must still be written.
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if outcome:
                raise outcome

    async def _create_rule(self, rule: TaintRule) -> None:
        api, owners = self._context.api, self._context.rule_owners
        manifest = rule.manifest(await api.api_version(_RULES), owners)
        self._context.cache.update_rule(await api.call("POST", await api.path(_RULES), manifest))
        log.info("Tainted %s of %s (%s).", rule.device, self._name, rule.gpu_uuid)

    async def _delete_rule(self, uid: str, rule: TaintRule) -> None:
        path = f"{await self._context.api.path(_RULES)}/{rule.name}"
        await self._call_unless_done("DELETE", path, {"preconditions": {"uid": uid}})
        self._context.cache.delete(uid)
        log.info("Removed the taint from %s of %s.", rule.device, self._name)

    async def _write_condition(self) -> None:
        if self._wanted_condition() == self._node.condition:
            return
        async with self._context.write_slots:
            node, status, wanted = self._node, self._status, self._wanted_condition()
            if wanted == (current := node.condition):
                return
            # With the UID, the patch fails if the Node has been replaced.
            patch = {
                "metadata": {"uid": node.uid},
                "status": {"conditions": [_entry(wanted, current)]},
            }
            path = f"/api/v1/nodes/{self._name}/status"
            written = await self._context.api.call("PATCH", path, patch)
            self._context.cache.record_write(written)
        if wanted:
            log.info("%s of %s is %s (%s).", CONDITION_TYPE, self._name, *wanted[:2])
            before = current.unhealthy if current else {}
            events = verdicts.events(before, wanted.unhealthy, status)
            self._unsent.extend(self._event_manifest(event, node.uid) for event in events)

    def _wanted_condition(self) -> NodeCondition | None:
        node, now = self._node, time.monotonic()
        if not node.is_gpu_node:
            return None
        wanted = verdicts.wanted_condition(self._status, node.condition)
        if wanted.status != "Unknown":
            self._unknown_at = math.inf
            return wanted
        if self._unknown_at == math.inf:
            self._unknown_at = now + UNKNOWN_AFTER_SECONDS
            # The extra 10 ms make sure that `_unknown_at` has passed when the timer fires.
            asyncio.get_running_loop().call_later(UNKNOWN_AFTER_SECONDS + 0.01, self.changed.set)
        return wanted if now >= self._unknown_at else node.condition

    async def _send_events(self) -> None:
        while self._unsent:
            async with self._context.write_slots:
                await self._call_unless_done("POST", EVENTS_PATH, self._unsent[0])
            self._unsent.popleft()

    async def _call_unless_done(self, method: str, path: str, body: Json) -> None:
        """Create or delete an object, and succeed too if an earlier attempt already did so."""
        try:
            await self._context.api.call(method, path, body)
        except ApiError as error:
            is_gone = method == "DELETE" and error.status == HTTPStatus.NOT_FOUND
            if not (is_gone or error.status == HTTPStatus.CONFLICT):
                raise

    def _event_manifest(self, event: NodeEvent, uid: str) -> Json:
        return {
            "metadata": {"name": f"{self._name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": uid},
            "source": {"component": device_taints.MANAGER},
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), _timestamp()),
            "count": 1,
            **event._asdict(),
        }


class _Step:
    """One kind of write, which backs off after each failure and then calls `wake`."""

    def __init__(
        self, write: Callable[[], Awaitable[None]], node_name: str, wake: Callable[[], None]
    ) -> None:
        self._write = write
        self._node_name = node_name
        self._wake = wake
        self._backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        self._is_waiting = False
        self._logged = ""

    async def attempt(self) -> bool:
        """Return whether there is nothing left to write."""
        if self._is_waiting:
            return False
        try:
            await self._write()
        except ApiError as error:
            if str(error) != self._logged:
                log.warning("Cannot update %s, and will try again: %s", self._node_name, error)
            self._is_waiting, self._logged = True, str(error)
            asyncio.get_running_loop().call_later(self._backoff.next_with_jitter(), self._resume)
            return False
        self._backoff.reset()
        self._logged = ""
        return True

    def _resume(self) -> None:
        self._is_waiting = False
        self._wake()


def _entry(wanted: NodeCondition | None, current: NodeCondition | None) -> Json:
    """Return the part of a strategic merge patch that sets the condition, or removes it."""
    if not wanted:
        return {"type": CONDITION_TYPE, "$patch": "delete"}
    entry = {"type": CONDITION_TYPE, **wanted._asdict(), "lastHeartbeatTime": _timestamp()}
    is_transition = not current or current.status != wanted.status
    return entry | ({"lastTransitionTime": _timestamp()} if is_transition else {})


def _timestamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
