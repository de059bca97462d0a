"""What the scheduler asks: which nodes take a pod, where evictions would help, and to bind it."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import anyio

from gpustat_svc.extender.admission import check_admission
from gpustat_svc.extender.cluster import ClusterCache, NodeInfo
from gpustat_svc.extender.node_capacity import NodeCapacity
from gpustat_svc.extender.rejection import Rejection, RetryOn
from gpustat_svc.kube.api import ApiError, KubeApi
from gpustat_svc.kube.informer import Informer
from gpustat_svc.kube.objects import GpuPod

# With more nodes than this, the scheduler's list of reasons is readable only without figures.
MOST_DETAILED = 5
# The scheduler retries a pod as soon as another leaves, and our own watch may be a moment behind.
# A refusal given in that moment would stand until the next event.
WATCH_LAG_SECONDS = 0.025
FIRST_REPORT_TIMEOUT_SECONDS = 2.0

_UNKNOWN_NODE = Rejection("had not yet been seen by the GPU extender")

log = logging.getLogger(__name__)


class FilterResult(NamedTuple):
    rejections: Mapping[str, Rejection]
    # Set to have the scheduler try again within seconds. It does so only after an error.
    error: str = ""

    def texts(self, *untils: RetryOn) -> dict[str, str]:
        detailed = len(self.rejections) <= MOST_DETAILED
        chosen = ((name, r) for name, r in self.rejections.items() if r.retry_on in untils)
        return {
            name: f"node(s) {refusal if detailed else refusal.summary}" for name, refusal in chosen
        }


class Extender:
    def __init__(
        self, api: KubeApi, cluster: ClusterCache, informers: Collection[Informer]
    ) -> None:
        self._api = api
        self._cluster = cluster
        self._informers = informers
        self.parse_pod = cluster.parse_pod

    async def filter(self, pod: GpuPod, names: Sequence[str]) -> FilterResult:
        """From memory. It may be too hopeful, because bindings lag: `bind` has the last word."""
        if not pod.replicas or not names:
            return FilterResult({})
        caught_up = anyio.current_time() + WATCH_LAG_SECONDS
        names = list(dict.fromkeys(names))
        seen = {name: self._standing(pod, name) for name in names}
        rejections = _judge_all(pod, seen)
        if len(rejections) == len(names) and _soonest(rejections) == RetryOn.POD_REMOVED:
            await anyio.sleep_until(caught_up)
            changed = {n: now for n in names if (now := self._standing(pod, n)) is not seen[n]}
            rejections = {n: r for n, r in rejections.items() if n not in changed}
            rejections |= _judge_all(pod, changed)
        filtered = FilterResult(rejections)
        if len(rejections) < len(names) or not self._needs_retry(pod, rejections):
            return filtered
        reasons = Counter(filtered.texts(*RetryOn).values()).most_common(MOST_DETAILED)
        listed = ", ".join(f"{count} {text}" for text, count in reasons)
        return FilterResult(
            rejections, f"no node has room now, and the pod will be tried again: {listed}"
        )

    def preempt(self, pod: GpuPod, victims: Mapping[str, Collection[str]]) -> list[str]:
        """Of the nodes where these UIDs would be evicted, all but those that would still refuse."""

        def is_futile(name: str) -> bool:
            info = self._cluster.nodes.get(name)
            capacity = info and info.recompute(without=[pod.uid, *victims[name]])
            refusal = capacity and check_admission(pod, capacity)
            # The victims' memory still shows as used, so use is no ground.
            return bool(refusal and refusal.retry_on != RetryOn.BACKOFF)

        return [name for name in victims if not is_futile(name)]

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> str:
        """Why the pod was not bound, or nothing if it was."""
        try:
            pod = self.parse_pod(await self._api.pod(namespace, name))
            if pod.uid != uid:
                return "the pod has been replaced by another of the same name"
            if pod.node:
                return "" if pod.node == node else f"the pod is already bound to {pod.node}"
            pod = pod._replace(node=node)
            if not pod.replicas:
                await self._api.bind(pod)
                return ""
            if refusal := await self._bind_if_it_fits(pod):
                return f"{node} {refusal}"
            return ""
        except ApiError as error:
            log.warning("Cannot bind %s/%s to %s: %s", namespace, name, node, error)
            return str(error)

    def _needs_retry(self, pod: GpuPod, rejections: Mapping[str, Rejection]) -> bool:
        """Whether room could come with nothing to wake the scheduler."""
        if _soonest(rejections) != RetryOn.BACKOFF and all(m.current for m in self._informers):
            return False
        # After an error the scheduler preempts nowhere, and forgets where it has begun to. So a pod
        # that might preempt gets a plain refusal every other time, and until its victims are gone.
        return not (pod.nominated or (pod.erred and self._cluster.has_victims_for(pod)))

    async def _bind_if_it_fits(self, pod: GpuPod) -> Rejection | None:
        if not (info := self._cluster.nodes.get(pod.node)):
            return _UNKNOWN_NODE
        if info.agent:  # It may be about to say that the node is shared.
            with anyio.move_on_after(FIRST_REPORT_TIMEOUT_SECONDS):
                await info.agent.ready.wait()
        async with info.lock:
            if refusal := await self._recheck(pod, info):
                return refusal
            is_first_try = self._cluster.expect(pod)
            try:
                await self._api.bind(pod)
            except ApiError as error:
                if error.surely_refused and is_first_try:
                    self._cluster.stop_expecting(pod.uid, pod.node)
                raise
        return None

    async def _recheck(self, pod: GpuPod, info: NodeInfo) -> Rejection | None:
        """By what the API server and the agent say now."""
        if not info.capacity:
            return _UNKNOWN_NODE
        if not info.capacity.shared or not (agent := info.agent):
            return None
        # A doubtful Binding may land just after the list, and the watch then ends the doubt.
        expected = list(info.expected.values())
        listed = [self.parse_pod(item) for item in await self._api.pods_on(pod.node)]
        report = await agent.fetch_report()
        if not info.node:
            return _UNKNOWN_NODE
        return check_admission(pod, info.stand([*expected, *listed], report, without=[pod.uid]))

    def _standing(self, pod: GpuPod, name: str) -> NodeCapacity | None:
        if not (info := self._cluster.nodes.get(name)):
            return None
        return info.recompute(without=[pod.uid]) if pod.uid in info.expected else info.capacity


def _judge_all(pod: GpuPod, standings: Mapping[str, NodeCapacity | None]) -> dict[str, Rejection]:
    verdicts = ((n, check_admission(pod, s) if s else _UNKNOWN_NODE) for n, s in standings.items())
    return {name: refusal for name, refusal in verdicts if refusal}


def _soonest(rejections: Mapping[str, Rejection]) -> RetryOn:
    return min(refusal.retry_on for refusal in rejections.values())
