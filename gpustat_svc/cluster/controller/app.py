"""Starts and stops the controller: its informers, its agent watches and a task for each node."""

import asyncio
import logging
import signal
from pathlib import Path
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup

from gpustat_svc import __version__
from gpustat_svc._base.backoff import Backoff
from gpustat_svc._base.errors import StartError
from gpustat_svc.cluster.controller import device_taints
from gpustat_svc.cluster.controller.cache import ObjectCache
from gpustat_svc.cluster.controller.reconciler import ControllerContext, NodeReconciler
from gpustat_svc.cluster.kube.agents import Agents
from gpustat_svc.cluster.kube.api import ApiError, KubeApi, NotServedError, connect
from gpustat_svc.cluster.kube.informer import Informer

MAX_CONCURRENT_WRITES = 8
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 5.0
_RBAC = "rbac.authorization.k8s.io/v1"

log = logging.getLogger(__name__)


async def run(
    agents: Agents, kubeconfig: Path | None, taint_devices: bool, taint_owner: str | None
) -> None:
    """Run until SIGTERM or SIGINT. Raises StartError if the cluster cannot taint devices."""
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with connect(kubeconfig) as api, agents.fleet:
            controller = Controller(api, agents, taint_devices)
            work = asyncio.create_task(controller.run(taint_owner))
            stop = asyncio.ensure_future(anext(signals))
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                stop.cancel()
                work.result()
            log.info("Stopping on %s.", stop.result().name)
            work.cancel()
            await asyncio.wait([work])


class Controller:
    """Runs a `NodeReconciler` for each node with GPUs, or with objects that the controller made."""

    def __init__(self, api: KubeApi, agents: Agents, taint_devices: bool) -> None:
        cache = ObjectCache(self._on_change)
        self._context = ControllerContext(
            api, agents, cache, asyncio.Semaphore(MAX_CONCURRENT_WRITES)
        )
        self._informers = [Informer(api, "nodes", cache.update_node, cache.delete)]
        if taint_devices:
            nvidias = {"fieldSelector": f"spec.driver={device_taints.DRIVER}"}
            ours = {"labelSelector": f"{device_taints.MANAGED_BY}={device_taints.MANAGER}"}
            self._informers += [
                Informer(api, "resourceslices", cache.update_slice, cache.delete, nvidias),
                Informer(api, "devicetaintrules", cache.update_rule, cache.delete, ours),
            ]
        self._reconcilers: dict[str, NodeReconciler] = {}
        # This is None until every kind of object has been listed, so no reconciler writes earlier.
        self._tasks: TaskGroup | None = None

    async def run(self, taint_owner: str | None) -> None:
        await self._list_until_it_works(taint_owner)
        log.info("The gpustat-svc %s controller is running.", __version__)
        async with anyio.create_task_group() as self._tasks:
            for informer in self._informers:
                self._tasks.start_soon(informer.run)
            for name in self._context.cache.nodes:
                self._on_change(name)

    async def _list_until_it_works(self, taint_owner: str | None) -> None:
        backoff, logged = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS), ""
        while True:
            try:
                for informer in self._informers:
                    await informer.relist()
                if taint_owner:
                    await self._look_up_owner(taint_owner)
                return
            except NotServedError as error:
                raise StartError(
                    f"Cannot use --taint-devices: {error}. Turn on the feature gates and the API "
                    "version that docs/kubernetes.md lists for your Kubernetes version."
                ) from error
            except ApiError as error:
                if str(error) != logged:
                    log.warning("Cannot start yet, and will try again: %s", logged := str(error))
            await asyncio.sleep(backoff.next_with_jitter())

    async def _look_up_owner(self, name: str) -> None:
        path = f"/apis/{_RBAC}/clusterroles/{quote(name, safe='')}"
        uid = (await self._context.api.call("GET", path))["metadata"]["uid"]
        owner = {"apiVersion": _RBAC, "kind": "ClusterRole", "name": name, "uid": uid}
        self._context.rule_owners = [owner]

    def _on_change(self, name: str) -> None:
        if reconciler := self._reconcilers.get(name):
            reconciler.changed.set()
        elif self._tasks:
            self._reconcilers[name] = NodeReconciler(name, self._context)
            self._tasks.start_soon(self._reconcile, name)

    async def _reconcile(self, name: str) -> None:
        await self._reconcilers[name].run()
        del self._reconcilers[name]
