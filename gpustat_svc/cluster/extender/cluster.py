"""A cache of the cluster's nodes, their GPU pods and their agents' reports.

Each node's capacity is recomputed whenever an input changes, so a filter call only has to read it.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from gpustat_svc.cluster.extender.node_capacity import (
    AgentReport,
    NodeCapacity,
    agent_report,
    compute_capacity,
)
from gpustat_svc.cluster.kube.agents import Agent, Agents
from gpustat_svc.cluster.kube.gpu_objects import GpuNode, GpuPod, parse_node, parse_pod
from gpustat_svc.cluster.kube.objects import Json

# The API server abandons a request after a minute. After this long, a Binding that got no response
# can therefore no longer take effect.
ASSUME_TIMEOUT_SECONDS = 90.0


@dataclass
class NodeInfo:
    """Everything that is known under one node name.

    `node` is None if the watches show pods before their Node is added, or after it is deleted.
    """

    node: GpuNode | None = None
    uid: str = ""
    agent: Agent | None = None
    pods: dict[str, GpuPod] = field(default_factory=dict)  # Bound pods with GPUs, by UID.
    assumed: dict[str, GpuPod] = field(default_factory=dict)  # See `ClusterCache.assume_pod`.
    capacity: NodeCapacity | None = None
    bind_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def capacity_with(
        self, pods: Iterable[GpuPod], report: AgentReport, without: Iterable[str]
    ) -> NodeCapacity | None:
        """Return the capacity with `pods` and the assumed pods charged, but no UID in `without`."""
        if not self.node:
            return None
        charged = self.assumed | {pod.uid: pod for pod in pods}
        for uid in without:
            charged.pop(uid, None)
        capacity = compute_capacity(self.node, charged.values(), report)
        capacity.has_assumed_pods = bool(self.assumed)
        return capacity

    def recompute(self, without: Iterable[str] = ()) -> NodeCapacity | None:
        """Return the capacity from the cached pods and report, leaving out some pods by UID."""
        report = agent_report(self.agent.status) if self.agent else AgentReport()
        return self.capacity_with(self.pods.values(), report, without)


class ClusterCache:
    """Every node's `NodeInfo`, fed by the informers.

    The cache watches each GPU node's agent, until the node is deleted.
    """

    def __init__(self, agents: Agents, default_memory: int | None) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        self.parse_pod = partial(parse_pod, default_memory=default_memory)
        self.agents = agents
        self._node_names: dict[str, str] = {}  # By the UID of a Node, or of a pod on it.
        # The expiry of each assumed pod, by its UID and then by node name.
        self._assume_timers: dict[str, dict[str, asyncio.TimerHandle]] = {}

    def update_node(self, item: Json) -> None:
        node, uid = parse_node(item), item["metadata"]["uid"]
        info = self.nodes.setdefault(node.name, NodeInfo())
        self._node_names[uid], info.uid = node.name, uid
        if node != info.node:
            self._set_node(node.name, node)

    def delete_node(self, uid: str) -> None:
        name = self._node_names.pop(uid, "")
        # If the UID differs, a new Node of the same name has already replaced the deleted one.
        if name in self.nodes and self.nodes[name].uid == uid:
            self._set_node(name, None)

    def update_pod(self, item: Json) -> None:
        """Record a bound pod. Its node is now known, so it is no longer assumed on any node."""
        if (pod := self.parse_pod(item)).replicas:
            self._node_names[pod.uid] = pod.node
            info = self.nodes.setdefault(pod.node, NodeInfo())
            if info.pods.get(pod.uid) != pod:
                info.pods[pod.uid] = pod
                self._refresh(pod.node)
        for name in list(self._assume_timers.get(pod.uid, ())):
            self.forget_pod(pod.uid, name)

    def delete_pod(self, uid: str) -> None:
        if name := self._node_names.pop(uid, ""):
            del self.nodes[name].pods[uid]
            self._refresh(name)

    def assume_pod(self, pod: GpuPod) -> bool:
        """Charge a pod to `pod.node` until the watch shows the pod bound, or a timeout passes.

        As in kube-scheduler's cache, this covers the time from sending a Binding to seeing its
        result. Return False if the pod was already assumed on that node by an earlier attempt.
        """
        timers = self._assume_timers.setdefault(pod.uid, {})
        if earlier := timers.get(pod.node):
            earlier.cancel()
        call_later = asyncio.get_running_loop().call_later
        timers[pod.node] = call_later(ASSUME_TIMEOUT_SECONDS, self.forget_pod, pod.uid, pod.node)
        self.nodes.setdefault(pod.node, NodeInfo()).assumed[pod.uid] = pod
        self._refresh(pod.node)
        return not earlier

    def forget_pod(self, uid: str, node_name: str) -> None:
        """Undo `assume_pod`, if the pod is still assumed on that node."""
        timers = self._assume_timers.get(uid, {})
        if timer := timers.pop(node_name, None):
            timer.cancel()
            del self.nodes[node_name].assumed[uid]
            self._refresh(node_name)
        if not timers:
            self._assume_timers.pop(uid, None)

    def has_victims_for(self, pod: GpuPod) -> bool:
        """Return whether a lower-priority pod on an unshared node holds a resource `pod` needs."""
        unshared = (n for n in self.nodes.values() if n.capacity and not n.capacity.shared)
        others = (other for info in unshared for other in info.pods.values())
        return any(o.priority < pod.priority and o.replicas.keys() & pod.replicas for o in others)

    def _set_node(self, name: str, node: GpuNode | None) -> None:
        """Store a Node, and start, restart or stop the watch of its agent to match."""
        info = self.nodes[name]
        info.node = node
        gpu_node = node if node and node.allocatable else None
        if info.agent and (not gpu_node or gpu_node.address != info.agent.ip):
            self.agents.unwatch(info.agent)
            info.agent = None
        if gpu_node and not info.agent:
            info.agent = self.agents.watch(name, gpu_node.address, partial(self._refresh, name))
        self._refresh(name)

    def _refresh(self, name: str) -> None:
        """Recompute a node's capacity, and drop its entry once the entry is empty."""
        info = self.nodes[name]
        info.capacity = info.recompute()
        if not (info.node or info.pods or info.assumed):
            del self.nodes[name]
