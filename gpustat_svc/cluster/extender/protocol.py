"""Translates kube-scheduler's extender protocol into calls on `Extender`.

The messages are defined in https://github.com/kubernetes/kube-scheduler/blob/master/extender/v1/types.go
"""

import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from gpustat_svc.cluster.extender.extender import Extender
from gpustat_svc.cluster.extender.rejection import RetryOn
from gpustat_svc.cluster.kube.objects import Json

# Without nodeCacheCapable, a request holds every node in full.
MAX_REQUEST_BYTES = 256 << 20


def make_app(extender: Extender) -> web.Application:
    """Return the HTTP application, with one route for each verb."""
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/filter", partial(_filter, extender))
    app.router.add_post("/preempt", partial(_preempt, extender))
    app.router.add_post("/bind", partial(_bind, extender))
    return app


async def _filter(extender: Extender, request: web.Request) -> web.Response:
    async with _parsing(request, "ExtenderArgs") as args:
        # The scheduler sends names with nodeCacheCapable, and otherwise whole Nodes.
        pod, nodes = extender.cache.parse_pod(args["pod"]), args.get("nodes")
        items = {item["metadata"]["name"]: item for item in nodes["items"] or ()} if nodes else {}
        names = _strings(items if nodes else args["nodenames"])
    result = await extender.filter(pod, names)
    passed = [name for name in names if name not in result.rejections]
    reply = {
        "Nodes": {"items": [items[name] for name in passed]} if nodes else None,
        "NodeNames": None if nodes else passed,
        "FailedNodes": result.reasons(RetryOn.BACKOFF, RetryOn.POD_REMOVED),
        "FailedAndUnresolvableNodes": result.reasons(RetryOn.POD_UPDATED),
        "Error": result.error,
    }
    return web.json_response(reply)


async def _preempt(extender: Extender, request: web.Request) -> web.Response:
    async with _parsing(request, "ExtenderPreemptionArgs") as args:
        pod = extender.cache.parse_pod(args["pod"])
        # The scheduler sends the victims' UIDs with nodeCacheCapable, and otherwise whole Pods.
        candidates = args.get("nodenametometavictims") or args["nodenametovictims"] or {}
        victims = {
            name: _strings(p.get("UID") or p["metadata"]["uid"] for p in candidate["Pods"] or ())
            for name, candidate in candidates.items()
        }
    kept = {
        name: candidates[name] | {"Pods": [{"UID": uid} for uid in victims[name]]}
        for name in extender.preempt(pod, victims)
    }
    return web.json_response({"NodeNameToMetaVictims": kept})


async def _bind(extender: Extender, request: web.Request) -> web.Response:
    async with _parsing(request, "ExtenderBindingArgs") as args:
        binding = _strings(args[key] for key in ("podnamespace", "podname", "poduid", "node"))
    return web.json_response({"Error": await extender.bind(*binding)})


@asynccontextmanager
async def _parsing(request: web.Request, message_type: str) -> AsyncIterator[Json]:
    """Yield a request's JSON body, and answer 400 if the block finds it malformed.

    The top-level keys are put in lower case, because Go matches JSON keys without regard to case.
    """
    try:
        # A web page can post other content types to a loopback address without a CORS preflight.
        if request.content_type != "application/json":
            raise ValueError("its Content-Type is not application/json")
        yield {key.lower(): value for key, value in json.loads(await request.read()).items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        body = json.dumps({"Error": f"the request is not a valid {message_type}: {cause}"})
        raise web.HTTPBadRequest(text=body, content_type="application/json") from None


def _strings(values: Iterable[str]) -> list[str]:
    """Return names from a request as a list. Raises ValueError unless all are nonempty strings."""
    names = list(values)
    if not all(name and isinstance(name, str) for name in names):
        raise ValueError("a name is empty or is not a string")
    return names
