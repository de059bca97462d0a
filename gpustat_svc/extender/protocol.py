"""kube-scheduler's extender protocol. It translates, and decides nothing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aiohttp import web

from gpustat_svc.extender.extender import Extender
from gpustat_svc.extender.rejection import RetryOn

# Without nodeCacheCapable, a request holds every node in full.
MAX_REQUEST_BYTES = 256 << 20


def make_app(extender: Extender) -> web.Application:
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/filter", partial(_filter, extender))
    app.router.add_post("/preempt", partial(_preempt, extender))
    app.router.add_post("/bind", partial(_bind, extender))
    return app


async def _filter(extender: Extender, request: web.Request) -> web.Response:
    with _reading("ExtenderArgs"):
        arguments = await _arguments(request)
        pod, nodes = extender.parse_pod(arguments["pod"]), arguments.get("nodes")
        items = {item["metadata"]["name"]: item for item in nodes["items"] or ()} if nodes else {}
        names = _texts(*(items if nodes else arguments["nodenames"]))
    filtered = await extender.filter(pod, names)
    passed = [name for name in names if name not in filtered.rejections]
    return web.json_response(
        {
            "Nodes": {"items": [items[name] for name in passed]} if nodes else None,
            "NodeNames": None if nodes else passed,
            "FailedNodes": filtered.texts(RetryOn.BACKOFF, RetryOn.POD_REMOVED),
            "FailedAndUnresolvableNodes": filtered.texts(RetryOn.POD_UPDATED),
            "Error": filtered.error,
        }
    )


async def _preempt(extender: Extender, request: web.Request) -> web.Response:
    with _reading("ExtenderPreemptionArgs"):
        arguments = await _arguments(request)
        pod = extender.parse_pod(arguments["pod"])
        # Victims come by UID with nodeCacheCapable, and otherwise in full.
        plans = arguments.get("nodenametometavictims") or arguments["nodenametovictims"] or {}
        victims = {
            name: _texts(
                *(item.get("UID") or item["metadata"]["uid"] for item in plan["Pods"] or ())
            )
            for name, plan in plans.items()
        }
    kept = {
        name: plans[name] | {"Pods": [{"UID": uid} for uid in victims[name]]}
        for name in extender.preempt(pod, victims)
    }
    return web.json_response({"NodeNameToMetaVictims": kept})


async def _bind(extender: Extender, request: web.Request) -> web.Response:
    with _reading("ExtenderBindingArgs"):
        arguments = await _arguments(request)
        given = _texts(*(arguments[key] for key in ("podnamespace", "podname", "poduid", "node")))
    return web.json_response({"Error": await extender.bind(*given)})


async def _arguments(request: web.Request) -> dict[str, Any]:
    """Go matches keys in any case."""
    # A web page can post other types to a loopback address without the browser asking first.
    if request.content_type != "application/json":
        raise ValueError("its Content-Type is not application/json")
    return {key.lower(): value for key, value in json.loads(await request.read()).items()}


def _texts(*values: object) -> list[str]:
    if not all(value and isinstance(value, str) for value in values):
        raise ValueError("a name is empty, or not text")
    return [str(value) for value in values]


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        body = json.dumps({"Error": f"the request is no {kind}: {cause}"})
        raise web.HTTPBadRequest(text=body, content_type="application/json") from None
