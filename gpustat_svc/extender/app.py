"""The extender's life: list the cluster, follow it, and answer."""

import logging
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import anyio
from aiohttp import web

import gpustat_svc
from gpustat_svc import sockets
from gpustat_svc.common.address import TcpAddress
from gpustat_svc.errors import StartError
from gpustat_svc.extender.cluster import ClusterCache
from gpustat_svc.extender.extender import FIRST_REPORT_TIMEOUT_SECONDS, Extender
from gpustat_svc.extender.protocol import make_app
from gpustat_svc.kube.api import connect
from gpustat_svc.kube.informer import Informer

STOP_GRACE = 5.0  # For bindings in flight.

log = logging.getLogger(__name__)


async def serve(
    cluster: ClusterCache, address: TcpAddress, kubeconfig: Path | None, insecure: bool
) -> None:
    """Until SIGTERM or SIGINT. Raises StartError, or ApiError if the first lists cannot be had."""
    endpoints = sockets.resolve(address)
    if not insecure and not all(endpoint.is_loopback for endpoint in endpoints):
        raise StartError(
            f"{address} is not a loopback address, and whoever can connect can bind pods. Run the "
            "extender in the scheduler's pod, or give --insecure."
        )
    with ExitStack() as cleanup:
        try:
            listeners = sockets.bind(endpoints, cleanup)
        except OSError as error:
            raise StartError(f"Cannot listen on {address}: {error.strerror}.") from error
        cleanup.callback(cluster.close)
        async with connect(kubeconfig) as api:
            informers = [
                Informer(api, "pods", cluster.put_pod, cluster.drop_pod),
                Informer(api, "nodes", cluster.put_node, cluster.drop_node),
            ]
            for informer in informers:
                await informer.load()
            runner = web.AppRunner(
                make_app(Extender(api, cluster, informers)),
                access_log=None,
                shutdown_timeout=STOP_GRACE,
            )
            async with anyio.create_task_group() as tasks:
                for informer in informers:
                    tasks.start_soon(informer.follow)
                await _hear_from_agents(cluster)
                await _answer(runner, listeners, address)
                tasks.cancel_scope.cancel()


async def _hear_from_agents(cluster: ClusterCache) -> None:
    with anyio.move_on_after(FIRST_REPORT_TIMEOUT_SECONDS):
        for agent in [info.agent for info in cluster.nodes.values() if info.agent]:
            await agent.ready.wait()


async def _answer(
    runner: web.AppRunner, listeners: list[socket.socket], address: TcpAddress
) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener).start()
        bound = address._replace(port=listeners[0].getsockname()[1])
        log.info("The gpustat-svc %s extender is listening on %s.", gpustat_svc.__version__, bound)
        log.info("Stopping on %s.", (await anext(signals)).name)
        await runner.cleanup()
