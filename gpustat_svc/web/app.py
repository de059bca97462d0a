"""The page's HTTP server. It serves the files in static/, and the `/state` that they poll."""

import logging
import re
import signal
from pathlib import Path

import anyio
from aiohttp import web

from gpustat_svc import __version__
from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc._base.errors import StartError
from gpustat_svc.net import sockets
from gpustat_svc.net.http_connections import Handler, serving_app
from gpustat_svc.net.listeners import ListenAddresses, Listeners
from gpustat_svc.net.security import ListenerSecurity
from gpustat_svc.web.lab import Lab

STATIC = Path(__file__).with_name("static")
MAX_CONNECTIONS = 512
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


async def serve(lab: Lab, address: Address, insecure: bool) -> None:
    """Serve until SIGTERM or SIGINT. Raises StartError if the address is in use or unsafe."""
    is_tcp = isinstance(address, TcpAddress)
    endpoints = sockets.resolve(address) if isinstance(address, TcpAddress) else []
    if not insecure and not all(endpoint.is_loopback for endpoint in endpoints):
        raise StartError(
            f"{address} is not a loopback address. The page has no TLS or login, so put a reverse "
            "proxy in front of a Unix socket, or give --insecure to serve anyone who can connect."
        )
    own_host = address.host if isinstance(address, TcpAddress) and not insecure else None
    with (
        anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        Listeners(ListenAddresses(http=address), ListenerSecurity(insecure=insecure)) as listeners,
    ):
        listener = listeners.bind_http(address)
        async with anyio.create_task_group() as tasks:
            await tasks.start(lab.run)
            async with serving_app(_make_app(lab, own_host), listener, MAX_CONNECTIONS):
                place = f"http://{listener.address}/" if is_tcp else listener.address
                log.info("gpustat-svc %s is serving the page at %s", __version__, place)
                log.info("Stopping on %s.", (await anext(signals)).name)
            tasks.cancel_scope.cancel()


def _make_app(lab: Lab, own_host: str | None) -> web.Application:
    """Return the routes. With `own_host`, they answer only to that name and to loopback names."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Otherwise any site could read the page, by pointing a name of its own at 127.0.0.1:
        # https://en.wikipedia.org/wiki/DNS_rebinding
        if own_host and not _names_this_host(request.host, own_host):
            advice = "Open it as localhost, or start `gpustat-svc web` with --insecure."
            raise web.HTTPForbidden(text=f"This page is not served under that name. {advice}")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def index(_request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC / "index.html")

    async def state(request: web.Request) -> web.Response:
        try:
            after = float(request.query.get("after", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="`after` must be a number.") from None
        body = lab.state_json(after, request.query.get("node"))
        return web.Response(body=body, content_type="application/json")

    app = web.Application(middlewares=[guard])
    app.router.add_get("/", index)
    app.router.add_get("/state", state)
    app.router.add_static("/static", STATIC)
    return app


def _names_this_host(header: str, own_host: str) -> bool:
    host = re.sub(r":[0-9]+$", "", header).strip("[]").lower()
    return host == own_host.lower() or TcpAddress(host, 0).is_loopback
