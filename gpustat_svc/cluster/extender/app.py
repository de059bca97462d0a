"""Starts and stops the extender: its informers, its agent watches and its HTTP server."""

import logging
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import anyio
from aiohttp import web

from gpustat_svc import __version__
from gpustat_svc._base.address import TcpAddress
from gpustat_svc._base.errors import StartError
from gpustat_svc.cluster.extender.cluster import ClusterCache
from gpustat_svc.cluster.extender.extender import (
    FIRST_REPORT_TIMEOUT_SECONDS,
    Extender,
)
from gpustat_svc.cluster.extender.protocol import make_app
from gpustat_svc.cluster.kube.api import connect
from gpustat_svc.cluster.kube.gpu_objects import BOUND_PODS
from gpustat_svc.cluster.kube.informer import Informer
from gpustat_svc.net import sockets

# How long bindings that are in flight may take to finish.
SHUTDOWN_TIMEOUT_SECONDS = 5.0

log = logging.getLogger(__name__)


async def serve(
    cache: ClusterCache, address: TcpAddress, kubeconfig: Path | None, insecure: bool
) -> None:
    """Run until SIGTERM or SIGINT. Raises StartError, or ApiError if the first lists fail."""
    endpoints = sockets.resolve(address)
    if not insecure and not all(endpoint.is_loopback for endpoint in endpoints):
        raise StartError(
            f"{address} is not a loopback address, and anyone who can connect can bind pods. Run "
            "the extender in the scheduler's pod, or give --insecure."
        )
    with ExitStack() as cleanup:
        with sockets.as_start_error(address):
            listeners = sockets.bind(endpoints, cleanup)
        async with connect(kubeconfig) as api, cache.agents.fleet:
            pods = Informer(api, "pods", cache.update_pod, cache.delete_pod, BOUND_PODS)
            nodes = Informer(api, "nodes", cache.update_node, cache.delete_node)
            await pods.relist()
            await nodes.relist()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pods.run)
                tasks.start_soon(nodes.run)
                with anyio.move_on_after(FIRST_REPORT_TIMEOUT_SECONDS):
                    for agent in [info.agent for info in cache.nodes.values() if info.agent]:
                        await agent.ready.wait()
                await _serve_http(Extender(api, cache, [pods, nodes]), listeners, address.host)
                tasks.cancel_scope.cancel()


async def _serve_http(extender: Extender, listeners: list[socket.socket], host: str) -> None:
    """Answer the scheduler until a stop signal arrives."""
    app = make_app(extender)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener).start()
        bound = TcpAddress(host, listeners[0].getsockname()[1])
        log.info("The gpustat-svc %s extender is listening on %s.", __version__, bound)
        log.info("Stopping on %s.", (await anext(signals)).name)
        await runner.cleanup()
