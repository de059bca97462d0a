"""Makes one node's taints, memory, condition and Events agree with its agent.

It writes only differences, and the condition's heartbeat.
"""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from http import HTTPStatus

from gpustat_svc.cluster.controller import device_taints, memory, node_taint, verdicts
from gpustat_svc.cluster.controller.cache import NodeObjects
from gpustat_svc.cluster.controller.context import ControllerContext
from gpustat_svc.cluster.controller.device_taints import TaintRule
from gpustat_svc.cluster.controller.memory import Advertisement
from gpustat_svc.cluster.controller.node_taint import TaintQuota
from gpustat_svc.cluster.controller.retry import RetriedWrite
from gpustat_svc.cluster.controller.verdicts import CONDITION_TYPE, NodeCondition, NodeEvent
from gpustat_svc.cluster.kube import agents
from gpustat_svc.cluster.kube.agents import Agent, AgentStatus
from gpustat_svc.cluster.kube.api import ApiError, Kind
from gpustat_svc.cluster.kube.objects import Json

# This is the kubelet's period too. Each node adds up to a tenth, so that not all write at once.
HEARTBEAT_SECONDS = 300.0
# A write of the taint that conflicts with another's is made again this often without a pause.
MAX_TAINT_ATTEMPTS = 5
MAX_UNSENT_EVENTS = 64
# By convention, Events about nodes are in this namespace.
EVENTS_PATH = "/api/v1/namespaces/default/events"
_RULES: Kind = "devicetaintrules"

log = logging.getLogger(__name__)


class NodeReconciler:
    """The work for one node name. `changed` must be set whenever one of its inputs changes."""

    def __init__(self, name: str, context: ControllerContext) -> None:
        self.changed = asyncio.Event()
        self._name = name
        self._context = context
        self._agent: Agent | None = None
        self._path = f"/api/v1/nodes/{name}"
        self._unknown_since = math.inf
        self._heartbeat_seconds = HEARTBEAT_SECONDS * random.uniform(1, 1.1)
        self._unsent: deque[Json] = deque(maxlen=MAX_UNSENT_EVENTS)
        writers = (
            *(self._write_rules, self._write_unhealthy_taint, self._write_memory),
            *(self._write_condition, self._send_events),
        )
        self._writes = [RetriedWrite(write, name, self.changed.set) for write in writers]
        self._rule_write = self._writes[0]

    @property
    def has_agent(self) -> bool:
        return self._agent is not None

    @property
    def is_agent_up(self) -> bool:
        return self._status.problem in ("", agents.NO_DRIVER, agents.SIMULATED)

    @property
    def is_failing(self) -> bool:
        return any(write.error for write in self._writes)

    async def run(self) -> None:
        """Reconcile after each change, and return once the node needs nothing more."""
        while True:
            self.changed.clear()
            self._follow_agent()
            # If the API server refuses one kind of write, the other kinds are still attempted.
            outcomes = [await write.attempt() for write in self._writes]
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
        node, all_agents = self._node, self._context.agents
        if self._agent and (not node.is_gpu_node or node.ip != self._agent.ip):
            all_agents.unwatch(self._agent)
            self._agent = None
        if node.is_gpu_node and not self._agent:
            self._agent = all_agents.watch(self._name, node.ip, self.changed.set)

    def _wanted_rules(self) -> set[TaintRule]:
        node, gpus = self._node, verdicts.trusted_gpus(self._status)
        if not node.uid:
            return set()
        return device_taints.wanted_rules(self._name, gpus, node.devices, node.rules.values())

    async def _write_rules(self) -> None:
        if not self._context.can_taint_devices:
            return
        existing, wanted = dict(self._node.rules), self._wanted_rules()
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

    async def _write_unhealthy_taint(self) -> None:
        if quota := self._context.quota:
            await self._write_taint(node_taint.UNHEALTHY, partial(self._wants_taint, quota))

    async def _write_taint(self, key: str, wants_it: Callable[[], bool]) -> None:
        api, cache = self._context.api, self._context.cache
        for attempt in range(1, MAX_TAINT_ATTEMPTS + 1):
            if (is_wanted := wants_it()) == (key in self._node.own.taint_keys):
                return
            patch = node_taint.patch_for(await api.call("GET", self._path), key, is_wanted)
            try:
                cache.record_response(await api.call("PATCH", self._path, patch))
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or attempt == MAX_TAINT_ATTEMPTS:
                    raise
            else:
                change = "now has" if is_wanted else "no longer has"
                log.info("%s %s the taint %s.", self._name, change, key)
                return

    def _wants_taint(self, quota: TaintQuota) -> bool:
        """Return whether the node needs the taint and may have it, and report it if it may not."""
        node, condition = self._node, self._wanted_condition()
        is_needed = node.is_gpu_node and node_taint.needs_taint(
            condition, node.own.is_tainted, self._tainted_gpus()
        )
        if not is_needed:
            quota.release(self._name)
            return False
        was_withheld = self._name in quota.withheld
        if not (is_admitted := quota.admit(self._name)) and not was_withheld:
            message = (
                f"{self._name} has a sick GPU and still gets new pods. It is not tainted, because "
                f"--max-tainted-nodes={quota.limit} allows only {quota.max_count}."
            )
            log.error("%s", message)
            self._add_event(NodeEvent("Warning", "TaintWithheld", message), node.uid)
        return is_admitted

    def _tainted_gpus(self) -> set[str]:
        """Return the UUIDs of the GPUs that device taints keep all new pods off."""
        node = self._node
        # Pods that get their GPUs from the device plugin know nothing of device taints.
        if not self._context.can_taint_devices or (node.resources and node.resources.capacity):
            return set()
        wanted = self._wanted_rules()
        failed = wanted.difference(node.rules.values()) if self._rule_write.error else set()
        return {rule.gpu_uuid for rule in wanted} - {rule.gpu_uuid for rule in failed}

    async def _write_memory(self) -> None:
        if not self._context.knows_all_pods:
            return
        if self._new_advertisement():
            async with self._context.write_slots:
                if wanted := self._new_advertisement():
                    await self._patch_status(wanted.patch(self._node.uid))
                    log.info("%s advertises %d MiB.", self._name, wanted.capacity or 0)
        await self._write_taint(node_taint.OVERCOMMITTED, self._is_overcommitted)

    def _is_overcommitted(self) -> bool:
        return memory.is_overcommitted(self._node.own.advertisement, self._node.pods.values())

    def _new_advertisement(self) -> Advertisement | None:
        """Return what the node should advertise, if that is not what it does."""
        node, current = self._node, self._node.own.advertisement
        if not node.uid:
            return None
        resources = node.resources if node.is_gpu_node else None
        wanted = memory.wanted_advertisement(resources, self._status, node.pods.values(), current)
        return None if wanted == current else wanted

    async def _write_condition(self) -> None:
        if not self._is_condition_due():
            return
        async with self._context.write_slots:
            if not self._is_condition_due():
                return
            uid, status = self._node.uid, self._status
            current, wanted = self._node.own.condition, self._wanted_condition()
            # With the UID, the patch fails if the Node has been replaced.
            conditions = [_entry(wanted, current)]
            await self._patch_status(
                {"metadata": {"uid": uid}, "status": {"conditions": conditions}}
            )
        if wanted and wanted != current:
            log.info("%s of %s is %s (%s).", CONDITION_TYPE, self._name, *wanted[:2])
            before = current.unhealthy if current else {}
            for event in verdicts.events(before, wanted.unhealthy, status):
                self._add_event(event, uid)

    def _is_condition_due(self) -> bool:
        own, wanted = self._node.own, self._wanted_condition()
        is_old = abs(time.time() - own.heartbeat_time) >= self._heartbeat_seconds
        return wanted != own.condition or (bool(wanted) and is_old)

    def _wanted_condition(self) -> NodeCondition | None:
        node, now = self._node, time.monotonic()
        if not node.is_gpu_node:
            return None
        wanted = verdicts.wanted_condition(self._status, node.own.condition)
        if wanted.status != "Unknown":
            self._unknown_since = math.inf
        elif self._unknown_since == math.inf:
            self._unknown_since = now
            # The extra 10 ms make sure that the delay has passed when the timer fires.
            delay = verdicts.UNKNOWN_AFTER_SECONDS + 0.01
            asyncio.get_running_loop().call_later(delay, self.changed.set)
        return verdicts.delayed(wanted, node.own.condition, now - self._unknown_since)

    async def _patch_status(self, patch: Json) -> None:
        written = await self._context.api.call("PATCH", f"{self._path}/status", patch)
        self._context.cache.record_response(written)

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

    def _add_event(self, event: NodeEvent, uid: str) -> None:
        manifest = {
            "metadata": {"name": f"{self._name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": uid},
            "source": {"component": device_taints.MANAGER},
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), _timestamp()),
            "count": 1,
            **event._asdict(),
        }
        self._unsent.append(manifest)


def _entry(wanted: NodeCondition | None, current: NodeCondition | None) -> Json:
    """Return the part of a strategic merge patch that sets the condition, or removes it."""
    if not wanted:
        return {"type": CONDITION_TYPE, "$patch": "delete"}
    entry = {"type": CONDITION_TYPE, **wanted._asdict(), "lastHeartbeatTime": _timestamp()}
    is_transition = not current or current.status != wanted.status
    return entry | ({"lastTransitionTime": _timestamp()} if is_transition else {})


def _timestamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
