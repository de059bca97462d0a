"""Starts the gRPC server, and stops it on a signal."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence

import anyio
import grpc
from anyio.abc import TaskGroup, TaskStatus
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import gpustat_svc
from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.api import descriptors, systemd
from gpustat_svc.agent.api.handlers import SERVICE, GpuStatsService
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.net.listeners import HttpListener, ListenAddresses, Listeners
from gpustat_svc.net.security import ListenerSecurity

MAX_REQUEST_BYTES = 1 << 20
# How long unary calls get to finish at shutdown. Streams are ended at once.
STOP_GRACE_SECONDS = 0.5

GRPC_OPTIONS = {
    # With gRPC's default, a second server could bind the same port and take some connections.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Above the default of 1,000 pending calls, gRPC cancels calls at random. See
    # https://github.com/grpc/grpc/blob/master/src/core/server/server.h
    "grpc.server.max_pending_requests": 20_000,
    "grpc.server.max_pending_requests_hard_limit": 30_000,
    # These free a dead peer's streams within 20 s. gRPC's version decides which timeout applies.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    # These free the descriptor of a peer that never speaks, or has no calls. Channels reconnect.
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.max_connection_idle_ms": 30_000,
}
_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING

log = logging.getLogger(__name__)


async def serve(
    node: Node,
    addresses: ListenAddresses,
    security: ListenerSecurity,
    task_status: TaskStatus[Sequence[Address]] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until SIGTERM or SIGINT. Raises StartError if an address cannot be bound."""
    limits = descriptors.connection_limits(with_http=addresses.http is not None)
    checks = health.aio.HealthServicer()  # The service "" is liveness, and starts out SERVING.
    await checks.set(SERVICE, _NOT_SERVING)
    # A handler cannot tell on which address a call arrived, so read-only ones have their own
    # server. It gets its own share of the connections, so that its callers cannot take them all.
    count = 2 if addresses.read_only else 1
    servers = [_new_server(max(1, limits.grpc // count), checks) for _ in range(count)]
    with (
        anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        Listeners(addresses, security) as listeners,
    ):
        bound = listeners.bind_grpc(servers[0], addresses.grpc)
        read_only = listeners.bind_grpc(servers[-1], addresses.read_only)
        http = listeners.bind_http(addresses.http) if addresses.http else None
        names = [valid_unicode(str(address)) for address in bound]
        for server in servers:
            GpuStatsService(node, names, read_only=server is not servers[0]).add_to(server)
        async with anyio.create_task_group() as tasks:
            node.pipeline.subscribe(_readiness_listener(checks, tasks))
            tasks.start_soon(node.run)
            tasks.start_soon(descriptors.warn_when_full, limits)
            try:
                for server in servers:
                    await server.start()
                if http:
                    await tasks.start(_serve_http, node, http, limits.http)
                    protection = "no TLS" if security.http_plain else security
                    log.info("HTTP is served on %s.", _describe([http.address], protection))
                if read_only:
                    log.info("Read-only calls are served on %s.", _describe(read_only, security))
                version = gpustat_svc.__version__
                log.info("gpustat-svc %s is listening on %s.", version, _describe(bound, security))
                systemd.notify_ready()
                task_status.started(bound)
                log.info("Stopping on %s.", (await anext(signals)).name)
            finally:
                # Cancelling first lets the NVML worker exit while the calls are being ended.
                tasks.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    node.close()
                    # This call waits for every health watcher, and one of them may have stalled.
                    with anyio.move_on_after(STOP_GRACE_SECONDS):
                        await checks.enter_graceful_shutdown()
                    await asyncio.gather(*(server.stop(STOP_GRACE_SECONDS) for server in servers))


def _new_server(max_connections: int, checks: "health.aio.HealthServicer") -> grpc.aio.Server:
    """Return a server that has the standard services for health and reflection."""
    options = GRPC_OPTIONS | {"grpc.max_allowed_incoming_connections": max_connections}
    server = grpc.aio.server(options=list(options.items()))
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


def _readiness_listener(
    checks: "health.aio.HealthServicer", tasks: TaskGroup
) -> Callable[[Publication], None]:
    """Return a listener that reports GpuStats as SERVING while the driver can be read."""
    reported = None

    def listen(publication: Publication) -> None:
        nonlocal reported
        if (status := _NOT_SERVING if publication.error_code else _SERVING) != reported:
            reported = status
            tasks.start_soon(checks.set, SERVICE, status)

    return listen


async def _serve_http(
    node: Node, listener: HttpListener, max_connections: int, task_status: TaskStatus[None]
) -> None:
    # aiohttp is slow to import, so only a server with --http loads it.
    from gpustat_svc.agent.api.http.app import serving

    async with serving(node, listener, max_connections):
        task_status.started()
        await anyio.sleep_forever()


def _describe(bound: Sequence[Address], security: object) -> str:
    return ", ".join(f"{a} ({security})" if isinstance(a, TcpAddress) else str(a) for a in bound)
