"""The server's life: listen, serve, and leave promptly when told to."""

import logging
import signal
from collections.abc import Sequence

import anyio
import grpc
from anyio.abc import TaskStatus
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import gpustat_svc
from gpustat_svc.common.address import Address, TcpAddress
from gpustat_svc.node.node import Node
from gpustat_svc.server.handlers import SERVICE, GpuStats
from gpustat_svc.server.listeners import HttpListener, listening
from gpustat_svc.server.security import ListenerSecurity
from gpustat_svc.text import valid_unicode

MAX_REQUEST_BYTES = 1 << 20
# Streams are ended at once. This is for calls in flight; stalled readers use it all up.
STOP_GRACE = 0.5

GRPC_OPTIONS = {
    # On by default: a second server would bind too, and take some of the connections.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Past the default of 1,000, gRPC cancels calls of a burst at random.
    "grpc.server.max_pending_requests": 20_000,
    "grpc.server.max_pending_requests_hard_limit": 30_000,
    # Frees a dead peer's streams within 20 s. Which timeout applies depends on gRPC's version.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}
_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING

log = logging.getLogger(__name__)


async def serve(
    node: Node, addresses: Sequence[Address], http: Address | None, security: ListenerSecurity
) -> None:
    """Serve until SIGTERM or SIGINT. Raises StartError if an address cannot be had."""
    server = grpc.aio.server(options=list(GRPC_OPTIONS.items()))
    with (
        anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        listening(server, addresses, http, security) as (bound, http_listener),
    ):
        GpuStats(node, [valid_unicode(str(address)) for address in bound]).add_to(server)
        checks = await _add_standard_services(server)
        async with anyio.create_task_group() as tasks:
            node.feed.on_readable = lambda readable: tasks.start_soon(
                checks.set, SERVICE, _SERVING if readable else _NOT_SERVING
            )
            tasks.start_soon(node.run)
            try:
                await server.start()
                if http_listener:
                    await tasks.start(_serve_http, node, http_listener)
                    log.info("HTTP is served on %s.", _places([http_listener.address], security))
                version = gpustat_svc.__version__
                log.info("gpustat-svc %s is listening on %s.", version, _places(bound, security))
                log.info("Stopping on %s.", (await anext(signals)).name)
            finally:
                # The worker leaves while the calls do, so that neither waits for the other.
                tasks.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    node.close()
                    with anyio.move_on_after(STOP_GRACE):  # It waits for each health watcher.
                        await checks.enter_graceful_shutdown()
                    await server.stop(STOP_GRACE)


async def _add_standard_services(server: grpc.aio.Server) -> "health.aio.HealthServicer":
    checks = health.aio.HealthServicer()  # The service "" is liveness, and starts out SERVING.
    await checks.set(SERVICE, _NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return checks


async def _serve_http(node: Node, listener: HttpListener, task_status: TaskStatus[None]) -> None:
    from gpustat_svc.server.http.app import serving  # aiohttp takes longer to load than all else.

    async with serving(node, listener):
        task_status.started()
        await anyio.sleep_forever()


def _places(bound: Sequence[Address], security: ListenerSecurity) -> str:
    return ", ".join(f"{a} ({security})" if isinstance(a, TcpAddress) else str(a) for a in bound)
