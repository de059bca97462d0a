"""Serves the controller's metrics and its liveness check."""

import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpustat_svc import __version__
from gpustat_svc._base.address import TcpAddress
from gpustat_svc.cluster.controller.controller import Controller
from gpustat_svc.net import sockets

log = logging.getLogger(__name__)


class ControllerMetrics(Collector):
    """The gauges that describe a controller now."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        context, reconcilers = self._controller.context, self._controller.reconcilers
        yield _by_label("info", "The controller's version.", "version", {__version__: 1})
        yield _gauge("synced", "1 while it can watch the API server.", context.is_synced)
        failing = sum(reconciler.is_failing for reconciler in reconcilers.values())
        yield _gauge("failing_writes", "The number of nodes that it cannot update.", failing)
        agents = {name: r.is_agent_up for name, r in reconcilers.items() if r.has_agent}
        yield _by_label("agent_up", "1 if the node's agent answers.", "node", agents)
        if quota := context.quota:
            tainted = dict.fromkeys(context.cache.tainted_nodes, 1)
            yield _by_label("node_tainted", "1 for each node that has the taint.", "node", tainted)
            words = "1 for each node that only --max-tainted-nodes keeps from being tainted."
            yield _by_label("taint_withheld", words, "node", dict.fromkeys(quota.withheld, 1))
            yield _gauge("max_tainted_nodes", "How many nodes may be tainted.", quota.max_count)
        if context.settings.taint_devices:
            words = "0 if the cluster serves no DeviceTaintRules or no ResourceSlices."
            yield _gauge("device_taints_served", words, not context.unserved_kinds)


@asynccontextmanager
async def serve_http(controller: Controller, address: TcpAddress) -> AsyncIterator[None]:
    """Answer at an address while the block runs. Raises StartError if it cannot be bound."""

    async def metrics(_request: web.Request) -> web.Response:
        body = generate_latest(ControllerMetrics(controller))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def liveness(_request: web.Request) -> web.Response:
        # An answer shows that the event loop runs, and a task that fails ends the process. The API
        # server is not asked, because a restart of the controller would not bring that back.
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", liveness)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    async with AsyncExitStack() as cleanup:
        with sockets.as_start_error(address):
            listeners = sockets.bind(sockets.resolve(address), cleanup.enter_context(ExitStack()))
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        for listener in listeners:
            await web.SockSite(runner, listener).start()
        bound = address._replace(port=listeners[0].getsockname()[1])
        log.info("Serving /metrics and /healthz on %s.", bound)
        yield


def _gauge(name: str, words: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpustat_controller_{name}", words, value=value)


def _by_label(name: str, words: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"gpustat_controller_{name}", words, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family
