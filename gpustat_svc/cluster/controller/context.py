"""What the reconcilers of all nodes share."""

import asyncio
from collections.abc import Sequence

from gpustat_svc.cluster.controller.cache import ObjectCache
from gpustat_svc.cluster.controller.node_taint import TaintQuota
from gpustat_svc.cluster.controller.settings import ControllerSettings
from gpustat_svc.cluster.kube.agents import Agents
from gpustat_svc.cluster.kube.api import Kind, KubeApi
from gpustat_svc.cluster.kube.informer import Informer
from gpustat_svc.cluster.kube.objects import Json

MAX_CONCURRENT_WRITES = 8


class ControllerContext:
    """The connections, the cache and the limits of one controller."""

    def __init__(
        self,
        settings: ControllerSettings,
        api: KubeApi,
        agents: Agents,
        cache: ObjectCache,
        informers: Sequence[Informer],
    ) -> None:
        self.settings = settings
        self.api = api
        self.agents = agents
        self.cache = cache
        self.informers = informers
        # The kinds that have never been listed, and those of them that the cluster lacks.
        self.unlisted_kinds: set[Kind] = set()
        self.unserved_kinds: set[Kind] = set()
        self.rule_owners: Sequence[Json] = ()
        limit = settings.taint_limit
        self.quota = TaintQuota(limit, cache.gpu_nodes, cache.tainted_nodes) if limit else None
        # This limits all concurrent writes but those of taints, which a thousand others must not
        # delay.
        self.write_slots = asyncio.Semaphore(MAX_CONCURRENT_WRITES)

    @property
    def is_synced(self) -> bool:
        """Whether the cache is up to date with every kind of object that the cluster serves."""
        return all(each.synced or each.kind in self.unserved_kinds for each in self.informers)

    @property
    def can_taint_devices(self) -> bool:
        return self.settings.taint_devices and self.unlisted_kinds <= {"pods"}

    @property
    def knows_all_pods(self) -> bool:
        return any(each.kind == "pods" and each.synced for each in self.informers)
