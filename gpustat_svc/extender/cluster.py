"""The nodes, their pods and their agents. Each node's standing is ready before it is asked for."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from gpustat_svc.extender.agent import AgentSettings, AgentWatcher
from gpustat_svc.extender.node_capacity import AgentReport, NodeCapacity, compute_capacity
from gpustat_svc.kube.objects import GpuNode, GpuPod, Json, parse_node, parse_pod

# The API server gives up on a request after a minute, so by then no lost Binding can still land.
DOUBT_SECONDS = 90.0


@dataclass
class NodeInfo:
    """What is known under one node's name. Its pods may come before it, or outlast it."""

    node: GpuNode | None = None
    uid: str = ""
    agent: AgentWatcher | None = None
    # By UID, and only those that have GPUs.
    pods: dict[str, GpuPod] = field(default_factory=dict)
    # Those that were sent a Binding, which the watch is yet to show.
    expected: dict[str, GpuPod] = field(default_factory=dict)
    capacity: NodeCapacity | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def stand(
        self, pods: Iterable[GpuPod], report: AgentReport, without: Iterable[str]
    ) -> NodeCapacity:
        """With these pods and the expected ones, less those with these UIDs."""
        assert self.node
        charged = self.expected | {pod.uid: pod for pod in pods}
        for uid in without:
            charged.pop(uid, None)
        capacity = compute_capacity(self.node, charged.values(), report)
        capacity.unsettled = bool(self.expected)
        return capacity

    def recompute(self, without: Iterable[str] = ()) -> NodeCapacity | None:
        report = self.agent.report if self.agent else AgentReport()
        return self.stand(self.pods.values(), report, without) if self.node else None


class ClusterCache:
    def __init__(self, agents: AgentSettings, default_memory: int | None) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.parse_pod = partial(parse_pod, default_memory=default_memory)
        self._agents = agents
        self._names: dict[str, str] = {}  # Of the node of each pod and node, by UID.
        self._expected_at: dict[str, dict[str, asyncio.TimerHandle]] = {}  # By UID, then node.

    def put_node(self, item: Json) -> None:
        node, uid = parse_node(item), item["metadata"]["uid"]
        info = self.nodes.setdefault(node.name, NodeInfo())
        self._names[uid], info.uid = node.name, uid
        if node != info.node:
            self._set_node(node.name, node)

    def drop_node(self, uid: str) -> None:
        name = self._names.pop(uid, "")
        if name in self.nodes and self.nodes[name].uid == uid:  # Or it has been made anew.
            self._set_node(name, None)

    def put_pod(self, item: Json) -> None:
        if (pod := self.parse_pod(item)).replicas:
            self._names[pod.uid] = pod.node
            info = self.nodes.setdefault(pod.node, NodeInfo())
            if info.pods.get(pod.uid) != pod:
                info.pods[pod.uid] = pod
                self._refresh(pod.node)
        for name in list(self._expected_at.get(pod.uid, ())):
            self.stop_expecting(pod.uid, name)

    def drop_pod(self, uid: str) -> None:
        if name := self._names.pop(uid, ""):
            del self.nodes[name].pods[uid]
            self._refresh(name)

    def expect(self, pod: GpuPod) -> bool:
        """Charge it to its node until the watch shows where it went. Tells whether that is new."""
        timers = self._expected_at.setdefault(pod.uid, {})
        if earlier := timers.get(pod.node):
            earlier.cancel()
        loop = asyncio.get_running_loop()
        timers[pod.node] = loop.call_later(DOUBT_SECONDS, self.stop_expecting, pod.uid, pod.node)
        self.nodes.setdefault(pod.node, NodeInfo()).expected[pod.uid] = pod
        self._refresh(pod.node)
        return not earlier

    def stop_expecting(self, uid: str, name: str) -> None:
        timers = self._expected_at.get(uid, {})
        if timer := timers.pop(name, None):
            timer.cancel()
            del self.nodes[name].expected[uid]
            self._refresh(name)
        if not timers:
            self._expected_at.pop(uid, None)

    def has_victims_for(self, pod: GpuPod) -> bool:
        """Whether a pod of lower priority holds GPUs of its kind on a node that is not shared."""
        unshared = (s for s in self.nodes.values() if s.capacity and not s.capacity.shared)
        return any(
            other.priority < pod.priority and not other.replicas.keys().isdisjoint(pod.replicas)
            for info in unshared
            for other in info.pods.values()
        )

    def close(self) -> None:
        for info in self.nodes.values():
            if info.agent:
                info.agent.close()

    def _set_node(self, name: str, node: GpuNode | None) -> None:
        info = self.nodes[name]
        info.node = node
        wanted = node if node and node.allocatable else None
        if info.agent and (not wanted or wanted.address != info.agent.address):
            info.agent.close()
            info.agent = None
        if wanted and not info.agent:
            info.agent = AgentWatcher(wanted, self._agents, partial(self._refresh, name))
        self._refresh(name)

    def _refresh(self, name: str) -> None:
        info = self.nodes[name]
        info.capacity = info.recompute()
        if not (info.node or info.pods or info.expected):
            del self.nodes[name]
