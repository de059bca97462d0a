"""Runs the controller's informers, and a task for each node."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup

from gpustat_svc import __version__
from gpustat_svc._base.backoff import Backoff
from gpustat_svc._base.errors import StartError
from gpustat_svc.cluster.controller.cache import ObjectCache
from gpustat_svc.cluster.controller.context import ControllerContext
from gpustat_svc.cluster.controller.device_taints import DRIVER, MANAGED_BY, MANAGER
from gpustat_svc.cluster.controller.reconciler import NodeReconciler
from gpustat_svc.cluster.controller.settings import ControllerSettings
from gpustat_svc.cluster.kube.agents import Agents
from gpustat_svc.cluster.kube.api import ApiError, KubeApi, NotServedError
from gpustat_svc.cluster.kube.gpu_objects import BOUND_PODS
from gpustat_svc.cluster.kube.informer import Informer

FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 5.0
# Every node is looked at this often, for what only time changes: its heartbeat, the wait for an
# agent that is away, and room under the limit on taints. So is a kind that the cluster lacks.
RESYNC_SECONDS = 10.0
_RBAC = "rbac.authorization.k8s.io/v1"
_GATES = (
    "Turn on the feature gates and the API version that docs/kubernetes.md lists for your "
    "Kubernetes version."
)

log = logging.getLogger(__name__)


class Controller:
    """Runs a `NodeReconciler` for each node with GPUs, or with objects that the controller made."""

    def __init__(self, api: KubeApi, agents: Agents, settings: ControllerSettings) -> None:
        cache = ObjectCache(self._on_change)
        informers = [Informer(api, "nodes", cache.update_node, cache.delete)]
        if settings.advertise_memory:
            informers.append(Informer(api, "pods", cache.update_pod, cache.delete, BOUND_PODS))
        if settings.taint_devices:
            nvidias = {"fieldSelector": f"spec.driver={DRIVER}"}
            ours = {"labelSelector": f"{MANAGED_BY}={MANAGER}"}
            informers += [
                Informer(api, "resourceslices", cache.update_slice, cache.delete, nvidias),
                Informer(api, "devicetaintrules", cache.update_rule, cache.delete, ours),
            ]
        self.context = ControllerContext(settings, api, agents, cache, informers)
        self.reconcilers: dict[str, NodeReconciler] = {}
        # This is None until every kind of object has been listed, so no reconciler writes earlier.
        self._tasks: TaskGroup | None = None

    async def run(self) -> None:
        """Run until cancelled. Raises StartError if the cluster cannot taint devices."""
        context = self.context
        for informer in context.informers:
            await _until_it_works(partial(self._list_first, informer))
        log.info("The gpustat-svc %s controller is running.", __version__)
        async with anyio.create_task_group() as self._tasks:
            for informer in context.informers:
                self._tasks.start_soon(self._follow, informer)
            for name in context.cache.nodes:
                self._on_change(name)
            while True:
                await asyncio.sleep(RESYNC_SECONDS)
                for reconciler in self.reconcilers.values():
                    reconciler.changed.set()

    async def _list_first(self, informer: Informer) -> None:
        """List a kind. If that is refused, only the work that needs it must wait."""
        context = self.context
        try:
            await self._list(informer)
        except NotServedError as error:
            if not context.settings.wait_for_device_taints:
                raise StartError(f"Cannot use --taint-devices: {error}. {_GATES}") from error
            log.error("No device is tainted for now, because %s. %s", error, _GATES)
            context.unserved_kinds.add(informer.kind)
        except ApiError as error:
            if informer.kind == "nodes" or error.status != HTTPStatus.FORBIDDEN:
                raise
            log.error("Going on without the %s for now, because %s", informer.kind, error)
        else:
            return
        context.unlisted_kinds.add(informer.kind)

    async def _follow(self, informer: Informer) -> None:
        while informer.kind in self.context.unlisted_kinds:
            await asyncio.sleep(RESYNC_SECONDS)
            with suppress(ApiError):
                await self._list(informer)
                log.info("The %s can now be listed.", informer.kind)
                self.context.unlisted_kinds.remove(informer.kind)
                self.context.unserved_kinds.discard(informer.kind)
        await informer.run()

    async def _list(self, informer: Informer) -> None:
        if informer.kind == "devicetaintrules" and (owner := self.context.settings.taint_owner):
            await self._look_up_owner(owner)
        await informer.relist()

    async def _look_up_owner(self, name: str) -> None:
        path = f"/apis/{_RBAC}/clusterroles/{quote(name, safe='')}"
        uid = (await self.context.api.call("GET", path))["metadata"]["uid"]
        owner = {"apiVersion": _RBAC, "kind": "ClusterRole", "name": name, "uid": uid}
        self.context.rule_owners = [owner]

    def _on_change(self, name: str) -> None:
        if reconciler := self.reconcilers.get(name):
            reconciler.changed.set()
        elif self._tasks:
            self.reconcilers[name] = NodeReconciler(name, self.context)
            self._tasks.start_soon(self._reconcile, name)

    async def _reconcile(self, name: str) -> None:
        await self.reconcilers[name].run()
        del self.reconcilers[name]


async def _until_it_works(step: Callable[[], Awaitable[None]]) -> None:
    backoff, logged = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS), ""
    while True:
        try:
            return await step()
        except ApiError as error:
            if str(error) != logged:
                log.warning("Cannot start yet, and will try again: %s", logged := str(error))
        await asyncio.sleep(backoff.next_with_jitter())
