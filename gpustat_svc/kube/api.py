"""Calls to Kubernetes' API server. Objects stay JSON: the library's models are slow to build."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import aiohttp
from kubernetes_asyncio import client

from gpustat_svc.errors import StartError
from gpustat_svc.kube import credentials
from gpustat_svc.kube.objects import GpuPod, Json

TIMEOUT = 10
PAGE_SIZE = 500
# The server ends a watch after this long. If it has not a little later, the connection is dead.
WATCH_SECONDS = 60

Kind = Literal["nodes", "pods"]
Call = Callable[..., Awaitable[Any]]

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def surely_refused(self) -> bool:
        """Otherwise the request may have taken effect, or may yet."""
        return self.status is not None and 400 <= self.status < 500


class KubeApi:
    def __init__(self, connection: client.ApiClient, renew: Callable[[], Awaitable[None]]) -> None:
        self._renew = renew
        self._core: Any = client.CoreV1Api(connection)

    async def pod(self, namespace: str, name: str) -> Json:
        return await self._json(self._core.read_namespaced_pod, name, namespace)

    async def pods_on(self, node: str) -> list[Json]:
        """As they are now: without a resourceVersion, the read is consistent."""
        selector = f"spec.nodeName={node},{_UNFINISHED}"
        listed = await self._json(self._core.list_pod_for_all_namespaces, field_selector=selector)
        return list(listed["items"])

    async def bind(self, pod: GpuPod) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "target": {"kind": "Node", "name": pod.node},
        }
        await self._json(self._core.create_namespaced_pod_binding, pod.name, pod.namespace, binding)

    async def pages(self, kind: Kind) -> AsyncIterator[Json]:
        """Of every node, or every bound pod that has not finished."""
        call, options = self._listing(kind)
        while True:
            yield (page := await self._json(call, limit=PAGE_SIZE, **options))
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
        async with self._response(call, **options) as response:
            on_open()
            async for line in _lines(response.content):
                if (event := json.loads(line))["type"] == "ERROR":
                    raise ApiError(event["object"].get("message"), event["object"].get("code"))
                yield event

    def _listing(self, kind: Kind) -> tuple[Call, dict[str, Any]]:
        if kind == "nodes":
            return self._core.list_node, {}
        selector = f"spec.nodeName!=,{_UNFINISHED}"
        return self._core.list_pod_for_all_namespaces, {"field_selector": selector}

    async def _json(self, call: Call, *arguments: object, **options: Any) -> Json:
        async with self._response(call, *arguments, _request_timeout=TIMEOUT, **options) as reply:
            body: Json = json.loads(await reply.read())
            return body

    @asynccontextmanager
    async def _response(
        self, call: Call, *arguments: object, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with await call(*arguments, _preload_content=False, **options) as response:
                if response.ok:
                    yield response
                    return
                is_json = response.content_type == "application/json"
                message = (await response.json()).get("message") if is_json else response.reason
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise ApiError(f"the API server cannot be reached: {cause}") from error
        if response.status == HTTPStatus.UNAUTHORIZED:  # Tokens expire. Our callers all retry.
            try:
                await self._renew()
            except StartError as error:
                message = f"{message}. {error}"
        raise ApiError(f"the API server says: {message}", response.status)


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[KubeApi]:
    """Raises StartError."""
    settings = client.Configuration()
    await (renew := partial(credentials.load, settings, kubeconfig))()
    try:
        connection = client.ApiClient(settings)
    except (OSError, ValueError) as error:  # Of a certificate or a key.
        raise credentials.unusable(kubeconfig, error) from error
    async with connection:
        yield KubeApi(connection, renew)


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Of any length. aiohttp's own have a limit, which one large pod can pass."""
    rest = b""
    async for chunk in content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
