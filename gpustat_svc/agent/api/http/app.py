"""The HTTP server and its routes."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from aiohttp import web

from gpustat_svc.agent.api.http import dcgm, metrics, statistics
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.net.http_connections import Handler, serving_app
from gpustat_svc.net.listeners import HttpListener


def serving(
    node: Node, listener: HttpListener, max_connections: int
) -> AbstractAsyncContextManager[None]:
    """Serve HTTP for as long as the block runs."""
    routes, app = _Routes(node, listener), web.Application(middlewares=[_errors_as_json])
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/gpu/stats", partial(routes.readings, statistics.stats))
    app.router.add_get("/gpu/count", partial(routes.readings, statistics.count))
    app.router.add_get("/gpu/summary", partial(routes.readings, statistics.summary))
    app.router.add_get("/health", routes.health)
    app.router.add_get("/config", routes.config)
    return serving_app(app, listener, max_connections)


class _Routes:
    def __init__(self, node: Node, listener: HttpListener) -> None:
        self._node = node
        self._derived = dcgm.Derived()
        node.pipeline.subscribe(self._derived.record)
        self._address = listener.address
        self._rendered: tuple[Publication, bytes] | None = None

    async def metrics(self, _request: web.Request) -> web.Response:
        """Return the metrics, also during an outage, so that an alert can fire on it."""
        pipeline, host_label = self._node.pipeline, self._node.settings.dcgm_host_label
        publication = await pipeline.get()
        if not self._rendered or self._rendered[0] is not publication:
            text = metrics.render(publication, self._derived, host_label)
            self._rendered = publication, text
        age = pipeline.clock.monotonic() - publication.started_at
        totals, findings = pipeline.source.sampler_totals, self._node.cdi_findings
        body = self._rendered[1] + metrics.render_changing(age, totals, findings)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def readings(
        self, to_json: Callable[[Publication], dict[str, Any]], _request: web.Request
    ) -> web.Response:
        publication = await self._node.pipeline.get()
        if publication.error_code:
            return web.json_response(statistics.failure(publication), status=503)
        return web.json_response(to_json(publication))

    async def health(self, _request: web.Request) -> web.Response:
        publication = await self._node.pipeline.get()
        status = 503 if publication.error_code else 200
        return web.json_response(statistics.health(publication), status=status)

    async def config(self, _request: web.Request) -> web.Response:
        await self._node.pipeline.get()  # The GPUs are only counted by the first reading.
        filtering, interval = self._node.pipeline.visibility.state, self._node.settings.interval
        return web.json_response(statistics.config(self._address, interval, filtering))


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        paths = ", ".join(resource.canonical for resource in request.app.router.resources())
        return web.json_response({"error": f"There is no such route. Try {paths}."}, status=404)
