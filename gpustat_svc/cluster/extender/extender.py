"""The extender's three verbs: filter, preempt and bind."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from gpustat_svc.cluster.extender.admission import check_admission
from gpustat_svc.cluster.extender.cluster import ClusterCache, NodeInfo
from gpustat_svc.cluster.extender.node_capacity import NodeCapacity, agent_report
from gpustat_svc.cluster.extender.rejection import Rejection, RetryOn
from gpustat_svc.cluster.kube.api import ApiError, KubeApi
from gpustat_svc.cluster.kube.gpu_objects import UNFINISHED_PODS, GpuPod
from gpustat_svc.cluster.kube.informer import Informer

# With more rejected nodes than this, details are left out so that the pod's event stays readable.
MAX_DETAILED_NODES = 5
# How far the extender's pod watch may be behind the scheduler's. See `Extender.filter`. If it is
# further behind, a pod waits for the next event, or for the scheduler's own retry in five minutes.
WATCH_LAG_SECONDS = 0.025
FIRST_REPORT_TIMEOUT_SECONDS = 2.0

_UNKNOWN_NODE = Rejection("had not yet been seen by the GPU extender")

log = logging.getLogger(__name__)


class FilterResult(NamedTuple):
    """The nodes that reject a pod. Every other candidate passes."""

    rejections: Mapping[str, Rejection]
    # Set to make the scheduler retry the pod within seconds, which it does only after an error.
    error: str = ""

    def reasons(self, *kinds: RetryOn) -> dict[str, str]:
        """Return the scheduler's message for each node whose rejection is of one of these kinds."""
        detailed = len(self.rejections) <= MAX_DETAILED_NODES
        chosen = ((name, r) for name, r in self.rejections.items() if r.retry_on in kinds)
        return {name: f"node(s) {r if detailed else r.summary}" for name, r in chosen}


@dataclass
class Extender:
    """Answers kube-scheduler's calls. `protocol` translates them from and to HTTP."""

    api: KubeApi
    cache: ClusterCache
    informers: Collection[Informer]

    async def filter(self, pod: GpuPod, names: Sequence[str]) -> FilterResult:
        """Return which of the named nodes reject a pod, according to the cache.

        The scheduler filters the next pod before it has bound the previous one, so this can pass a
        node that is about to be full. `bind` therefore checks again.
        """
        if not pod.replicas or not names:
            return FilterResult({})
        watch_deadline = anyio.current_time() + WATCH_LAG_SECONDS
        capacities = {name: self._capacity(pod, name) for name in names}
        rejections = _check_nodes(pod, capacities)
        if len(rejections) == len(capacities) and _soonest_retry(rejections) == RetryOn.POD_REMOVED:
            # The scheduler and the extender have separate watches, which allows this race:
            #   1. A pod is deleted. The scheduler sees that first, and retries a waiting pod.
            #   2. The extender still charges the deleted pod, and rejects the waiting one.
            #   3. The extender sees the deletion, but no further event wakes the scheduler.
            # So wait for the watch to catch up, and check again the nodes that have changed.
            await anyio.sleep_until(watch_deadline)
            latest = ((name, self._capacity(pod, name)) for name in capacities)
            changed = {name: now for name, now in latest if now is not capacities[name]}
            rejections = {name: r for name, r in rejections.items() if name not in changed}
            rejections |= _check_nodes(pod, changed)
        result = FilterResult(rejections)
        if len(rejections) < len(capacities) or not self._needs_timed_retry(pod, rejections):
            return result
        reasons = Counter(result.reasons(*RetryOn).values()).most_common(MAX_DETAILED_NODES)
        summary = ", ".join(f"{count} {reason}" for reason, count in reasons)
        return FilterResult(rejections, f"no node fits now, and the pod will be retried: {summary}")

    def preempt(self, pod: GpuPod, victims: Mapping[str, Collection[str]]) -> list[str]:
        """Return the nodes where evicting the proposed victims, given by UID, could admit a pod."""

        def could_admit(name: str) -> bool:
            info = self.cache.nodes.get(name)
            capacity = info and info.recompute(without=[pod.uid, *victims[name]])
            rejection = capacity and check_admission(pod, capacity)
            # The victims' memory still shows as used, so a temporary rejection proves nothing.
            return not rejection or rejection.retry_on == RetryOn.BACKOFF

        return [name for name in victims if could_admit(name)]

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> str:
        """Bind a pod to a node if it still fits. Return the reason if not, or an empty string."""
        try:
            pod = self.cache.parse_pod(await self.api.get_pod(namespace, name))
            if pod.uid != uid:
                return "the pod has been replaced by another of the same name"
            if pod.node:
                return "" if pod.node == node else f"the pod is already bound to {pod.node}"
            if not pod.replicas:
                await self.api.bind_pod(namespace, name, uid, node)
            elif rejection := await self._bind_if_admitted(pod._replace(node=node)):
                return f"{node} {rejection}"
            return ""
        except ApiError as error:
            log.warning("Cannot bind %s/%s to %s: %s", namespace, name, node, error)
            return str(error)

    def _needs_timed_retry(self, pod: GpuPod, rejections: Mapping[str, Rejection]) -> bool:
        """Return whether to answer with an error, so that the scheduler retries after a back-off.

        That is needed if a node could admit the pod later without an event to wake the scheduler.
        """
        if _soonest_retry(rejections) != RetryOn.BACKOFF and all(i.synced for i in self.informers):
            return False
        # After an error the scheduler skips preemption and clears the pod's nominated node:
        # https://github.com/kubernetes/kubernetes/blob/master/pkg/scheduler/schedule_one.go
        # So a pod that could preempt gets a plain rejection on every other attempt, and a nominated
        # pod gets one on every attempt.
        return not (pod.nominated or (pod.scheduler_error and self.cache.has_victims_for(pod)))

    async def _bind_if_admitted(self, pod: GpuPod) -> Rejection | None:
        """Check a pod and bind it under the node's lock, or return the rejection."""
        if not (info := self.cache.nodes.get(pod.node)):
            return _UNKNOWN_NODE
        if info.agent:  # The agent's first report may show that the node is shared.
            with anyio.move_on_after(FIRST_REPORT_TIMEOUT_SECONDS):
                await info.agent.ready.wait()
        async with info.bind_lock:
            if rejection := await self._recheck(pod, info):
                return rejection
            is_first_attempt = self.cache.assume_pod(pod)
            try:
                await self.api.bind_pod(pod.namespace, pod.name, pod.uid, pod.node)
            except ApiError as error:
                # The pod stays charged if this Binding, or an earlier one, may still take effect.
                if error.is_client_error and is_first_attempt:
                    self.cache.forget_pod(pod.uid, pod.node)
                raise
        return None

    async def _recheck(self, pod: GpuPod, info: NodeInfo) -> Rejection | None:
        """Check admission against a consistent list of the node's pods and a new GPU reading."""
        if not info.capacity:
            return _UNKNOWN_NODE
        if not info.capacity.shared or not (agent := info.agent):
            return None
        # The assumed pods are copied before the list is taken, because of this race:
        #   1. The Binding of pod A times out, so A stays assumed.
        #   2. The list below is taken, and does not have A.
        #   3. The Binding takes effect. The watch shows that, and A is no longer assumed.
        # Without the copy, A would now be in neither set, and would not be charged.
        pods = list(info.assumed.values())
        selector = f"spec.nodeName={pod.node},{UNFINISHED_PODS}"
        listed = await self.api.list("pods", {"fieldSelector": selector})
        pods += map(self.cache.parse_pod, listed["items"])
        report = agent_report(await self.cache.agents.fetch(agent))
        capacity = info.capacity_with(pods, report, without=[pod.uid])
        return check_admission(pod, capacity) if capacity else _UNKNOWN_NODE

    def _capacity(self, pod: GpuPod, name: str) -> NodeCapacity | None:
        """Return a node's cached capacity, without any charge for an earlier attempt of `pod`."""
        if not (info := self.cache.nodes.get(name)):
            return None
        return info.recompute(without=[pod.uid]) if pod.uid in info.assumed else info.capacity


def _check_nodes(pod: GpuPod, nodes: Mapping[str, NodeCapacity | None]) -> dict[str, Rejection]:
    """Return the rejection of each node that does not admit a pod."""
    results = ((name, check_admission(pod, c) if c else _UNKNOWN_NODE) for name, c in nodes.items())
    return {name: rejection for name, rejection in results if rejection}


def _soonest_retry(rejections: Mapping[str, Rejection]) -> RetryOn:
    return min(rejection.retry_on for rejection in rejections.values())
