"""What the scheduler asks: which nodes take a pod, where evictions would help, and to bind it."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import anyio

from gpustat_svc.extender.admission import judge
from gpustat_svc.extender.cluster import Cluster, NodeInfo
from gpustat_svc.extender.node_capacity import NodeCapacity
from gpustat_svc.extender.rejection import Rejection, Until
from gpustat_svc.kube.api import Api, ApiError
from gpustat_svc.kube.informer import Informer
from gpustat_svc.kube.objects import KubePod

# With more nodes than this, the scheduler's list of reasons is readable only without figures.
MOST_DETAILED = 5
# The scheduler retries a pod as soon as another leaves, and our own watch may be a moment behind.
# A refusal given in that moment would stand until the next event.
WATCH_LAG = 0.025
FIRST_REPORT_TIMEOUT_SECONDS = 2.0

_UNKNOWN_NODE = Rejection("had not yet been seen by the GPU extender")

log = logging.getLogger(__name__)


class Filtered(NamedTuple):
    refusals: Mapping[str, Rejection]
    # Set to have the scheduler try again within seconds. It does so only after an error.
    error: str = ""

    def texts(self, *untils: Until) -> dict[str, str]:
        detailed = len(self.refusals) <= MOST_DETAILED
        chosen = ((name, r) for name, r in self.refusals.items() if r.until in untils)
        return {
            name: f"node(s) {refusal if detailed else refusal.summary}" for name, refusal in chosen
        }


class Extender:
    def __init__(self, api: Api, cluster: Cluster, mirrors: Collection[Informer]) -> None:
        self._api = api
        self._cluster = cluster
        self._mirrors = mirrors
        self.read_pod = cluster.read_pod

    async def filter(self, pod: KubePod, names: Sequence[str]) -> Filtered:
        """From memory. It may be too hopeful, because bindings lag: `bind` has the last word."""
        if not pod.replicas or not names:
            return Filtered({})
        caught_up = anyio.current_time() + WATCH_LAG
        names = list(dict.fromkeys(names))
        seen = {name: self._standing(pod, name) for name in names}
        refusals = _judge_all(pod, seen)
        if len(refusals) == len(names) and _soonest(refusals) == Until.A_POD_LEAVES:
            await anyio.sleep_until(caught_up)
            changed = {n: now for n in names if (now := self._standing(pod, n)) is not seen[n]}
            refusals = {n: r for n, r in refusals.items() if n not in changed}
            refusals |= _judge_all(pod, changed)
        filtered = Filtered(refusals)
        if len(refusals) < len(names) or not self._needs_retry(pod, refusals):
            return filtered
        reasons = Counter(filtered.texts(*Until).values()).most_common(MOST_DETAILED)
        listed = ", ".join(f"{count} {text}" for text, count in reasons)
        return Filtered(
            refusals, f"no node has room now, and the pod will be tried again: {listed}"
        )

    def preempt(self, pod: KubePod, victims: Mapping[str, Collection[str]]) -> list[str]:
        """Of the nodes where these UIDs would be evicted, all but those that would still refuse."""

        def is_futile(name: str) -> bool:
            site = self._cluster.sites.get(name)
            standing = site and site.recompute(without=[pod.uid, *victims[name]])
            refusal = standing and judge(pod, standing)
            # The victims' memory still shows as used, so use is no ground.
            return bool(refusal and refusal.until != Until.ANY_MOMENT)

        return [name for name in victims if not is_futile(name)]

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> str:
        """Why the pod was not bound, or nothing if it was."""
        try:
            pod = self.read_pod(await self._api.pod(namespace, name))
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

    def _needs_retry(self, pod: KubePod, refusals: Mapping[str, Rejection]) -> bool:
        """Whether room could come with nothing to wake the scheduler."""
        if _soonest(refusals) != Until.ANY_MOMENT and all(m.current for m in self._mirrors):
            return False
        # After an error the scheduler preempts nowhere, and forgets where it has begun to. So a pod
        # that might preempt gets a plain refusal every other time, and until its victims are gone.
        return not (pod.nominated or (pod.erred and self._cluster.has_victims_for(pod)))

    async def _bind_if_it_fits(self, pod: KubePod) -> Rejection | None:
        if not (site := self._cluster.sites.get(pod.node)):
            return _UNKNOWN_NODE
        if site.agent:  # It may be about to say that the node is shared.
            with anyio.move_on_after(FIRST_REPORT_TIMEOUT_SECONDS):
                await site.agent.heard.wait()
        async with site.lock:
            if refusal := await self._recheck(pod, site):
                return refusal
            is_first_try = self._cluster.expect(pod)
            try:
                await self._api.bind(pod)
            except ApiError as error:
                if error.surely_refused and is_first_try:
                    self._cluster.stop_expecting(pod.uid, pod.node)
                raise
        return None

    async def _recheck(self, pod: KubePod, site: NodeInfo) -> Rejection | None:
        """By what the API server and the agent say now."""
        if not site.standing:
            return _UNKNOWN_NODE
        if not site.standing.shared or not (agent := site.agent):
            return None
        # A doubtful Binding may land just after the list, and the watch then ends the doubt.
        expected = list(site.expected.values())
        listed = [self.read_pod(item) for item in await self._api.pods_on(pod.node)]
        report = await agent.ask_now()
        if not site.node:
            return _UNKNOWN_NODE
        return judge(pod, site.stand([*expected, *listed], report, without=[pod.uid]))

    def _standing(self, pod: KubePod, name: str) -> NodeCapacity | None:
        if not (site := self._cluster.sites.get(name)):
            return None
        return site.recompute(without=[pod.uid]) if pod.uid in site.expected else site.standing


def _judge_all(pod: KubePod, standings: Mapping[str, NodeCapacity | None]) -> dict[str, Rejection]:
    verdicts = ((n, judge(pod, s) if s else _UNKNOWN_NODE) for n, s in standings.items())
    return {name: refusal for name, refusal in verdicts if refusal}


def _soonest(refusals: Mapping[str, Rejection]) -> Until:
    return min(refusal.until for refusal in refusals.values())
