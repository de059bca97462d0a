"""Accepts HTTP connections, and closes those that are idle.

aiohttp has no limit on connections, and never closes one that has sent no request.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import anyio
from aiohttp import web

from gpustat_svc.net.listeners import HttpListener

IDLE_TIMEOUT_SECONDS = 20.0
ACCEPT_RETRY_SECONDS = 0.1
STOP_GRACE_SECONDS = 0.25

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@asynccontextmanager
async def serving_app(
    app: web.Application, listener: HttpListener, max_connections: int
) -> AsyncIterator[None]:
    """Serve an application for as long as the block runs."""
    connections = HttpConnections(max_connections)

    @web.middleware
    async def note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        connections.note_request(request.protocol)
        return await handler(request)

    app.middlewares.insert(0, note_request)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=STOP_GRACE_SECONDS)
    await runner.setup()
    try:
        assert runner.server
        async with anyio.create_task_group() as tasks:
            for bound in listener.sockets:
                tasks.start_soon(connections.accept, bound, runner.server, listener.tls)
            yield
            tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


class HttpConnections:
    """The open connections. At the limit, a new one displaces the one that is idle the longest."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        # By their protocols, from the one that has been idle the longest.
        self._open: dict[object, tuple[socket.socket, asyncio.TimerHandle]] = {}

    async def accept(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Accept connections until cancelled."""
        listener.setblocking(False)
        async with anyio.create_task_group() as handshakes:
            while True:
                try:
                    connection, _peer = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # The process is out of descriptors, or the peer has left.
                    await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                    continue
                if len(self._open) >= self._max_count:
                    self._close(next(iter(self._open)))
                self._start_timer(protocol := new_protocol(), connection)
                handshakes.start_soon(_connect, protocol, connection, tls)

    def note_request(self, protocol: object) -> None:
        if protocol in self._open:
            connection, timer = self._open.pop(protocol)
            timer.cancel()
            self._start_timer(protocol, connection)

    def _start_timer(self, protocol: object, connection: socket.socket) -> None:
        timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._close, protocol)
        self._open[protocol] = connection, timer

    def _close(self, protocol: object) -> None:
        connection, timer = self._open.pop(protocol)
        timer.cancel()
        # The transport sees the end of the stream, even in a TLS handshake, and closes the socket.
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


async def _connect(
    protocol: asyncio.Protocol, connection: socket.socket, tls: ssl.SSLContext | None
) -> None:
    with suppress(OSError):  # The TLS handshake has failed.
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: protocol, connection, ssl=tls)
