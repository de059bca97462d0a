"""Calls to Kubernetes' API server. Objects stay JSON: the library's models are slow to build."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import aiohttp
from kubernetes_asyncio import client, config

from gpustat_svc.extender.objects import Json, Pod
from gpustat_svc.sockets import StartError

TIMEOUT = 10
PAGE_SIZE = 500
# The server ends a watch after this long. If it has not a little later, the connection is dead.
WATCH_SECONDS = 60

Kind = Literal["nodes", "pods"]

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def surely_refused(self) -> bool:
        """Otherwise the request may have taken effect, or may yet."""
        return self.status is not None and 400 <= self.status < 500


class Api:
    def __init__(self, connection: client.ApiClient) -> None:
        self._core: Any = client.CoreV1Api(connection)

    async def pod(self, namespace: str, name: str) -> Json:
        return await _json(self._core.read_namespaced_pod, name, namespace)

    async def pods_on(self, node: str) -> list[Json]:
        """As they are now: without a resourceVersion, the read is consistent."""
        selector = f"spec.nodeName={node},{_UNFINISHED}"
        listed = await _json(self._core.list_pod_for_all_namespaces, field_selector=selector)
        return list(listed["items"])

    async def bind(self, pod: Pod) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "target": {"kind": "Node", "name": pod.node},
        }
        await _json(self._core.create_namespaced_pod_binding, pod.name, pod.namespace, binding)

    async def pages(self, kind: Kind) -> AsyncIterator[Json]:
        """Of every node, or every bound pod that has not finished."""
        call, options = self._listing(kind)
        while True:
            yield (page := await _json(call, limit=PAGE_SIZE, **options))
            if not (token := page["metadata"].get("continue")):
                return
            options["_continue"] = token

    async def events(
        self, kind: Kind, version: str, on_open: Callable[[], None]
    ) -> AsyncGenerator[Json, None]:
        """The changes to those since this version, for a while. Bookmarks are among them."""
        call, options = self._listing(kind)
        options |= {"watch": True, "resource_version": version, "allow_watch_bookmarks": True}
        options |= {"timeout_seconds": WATCH_SECONDS, "_request_timeout": WATCH_SECONDS + TIMEOUT}
        async with _response(call, **options) as response:
            on_open()
            async for line in response.content:
                if (event := json.loads(line))["type"] == "ERROR":
                    raise ApiError(event["object"].get("message"), event["object"].get("code"))
                yield event

    def _listing(self, kind: Kind) -> tuple[Any, dict[str, Any]]:
        if kind == "nodes":
            return self._core.list_node, {}
        selector = f"spec.nodeName!=,{_UNFINISHED}"
        return self._core.list_pod_for_all_namespaces, {"field_selector": selector}


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    """Never by ~/.kube/config, which could be any cluster's. Raises StartError."""
    settings = client.Configuration()
    try:
        if kubeconfig:
            kubeconfig.open().close()  # The library takes an absent file for an empty one.
            await config.load_kube_config(
                str(kubeconfig), client_configuration=settings, persist_config=False
            )
        else:
            config.load_incluster_config(client_configuration=settings)
        connection = client.ApiClient(settings)
    except Exception as error:  # It lets every error of a malformed file through.
        if not kubeconfig:
            raise StartError(f"Outside a pod, give --kubeconfig. {error}") from error
        raise StartError(f"Cannot use {kubeconfig} as a kubeconfig: {_cause(error)}") from error
    async with connection:
        yield Api(connection)


async def _json(call: Callable[..., Awaitable[Any]], *arguments: object, **options: Any) -> Json:
    async with _response(call, *arguments, _request_timeout=TIMEOUT, **options) as response:
        body: Json = json.loads(await response.read())
        return body


@asynccontextmanager
async def _response(
    call: Callable[..., Awaitable[Any]], *arguments: object, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with await call(*arguments, _preload_content=False, **options) as response:
            if not response.ok:
                is_json = response.content_type == "application/json"
                message = (await response.json()).get("message") if is_json else response.reason
                raise ApiError(f"the API server says: {message}", response.status)
            yield response
    except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
        raise ApiError(f"the API server cannot be reached: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        return str(error.strerror)
    return " ".join(str(error).split())[:300] or type(error).__name__
