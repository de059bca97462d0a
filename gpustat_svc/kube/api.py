"""Calls to the Kubernetes API server.

Objects are returned as plain JSON, because the client library's model classes are slow to build.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import aiohttp
from kubernetes_asyncio import client

from gpustat_svc.errors import StartError
from gpustat_svc.kube import credentials
from gpustat_svc.kube.objects import Json

REQUEST_TIMEOUT_SECONDS = 10
# The server ends a watch after this long. A watch that is still open one request timeout later is
# on a dead connection.
WATCH_TIMEOUT_SECONDS = 60

Kind = Literal["nodes", "pods"]
Method = Callable[..., Awaitable[Any]]


class ApiError(Exception):
    """A failed call to the API server. `status` is the HTTP status, or None without a response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_client_error(self) -> bool:
        """Whether the status is 4xx. After any other error, the request may still take effect."""
        return self.status is not None and 400 <= self.status < 500


class KubeApi:
    """A connection to the API server. Every method raises ApiError when its call fails."""

    def __init__(self, connection: client.ApiClient, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        self._core: Any = client.CoreV1Api(connection)
        nodes, pods = self._core.list_node, self._core.list_pod_for_all_namespaces
        self._list: dict[Kind, Method] = {"nodes": nodes, "pods": pods}

    async def get_pod(self, namespace: str, name: str) -> Json:
        return await self._call(self._core.read_namespaced_pod, name, namespace)

    async def bind_pod(self, namespace: str, name: str, uid: str, node: str) -> None:
        """Create a Binding. The server refuses it if the pod of that name has another UID."""
        metadata = {"name": name, "namespace": namespace, "uid": uid}
        target = {"kind": "Node", "name": node}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
        await self._call(self._core.create_namespaced_pod_binding, name, namespace, binding)

    async def list(self, kind: Kind, selector: str, **paging: Any) -> Json:
        """Return the list of objects that match a field selector, in all namespaces.

        No resourceVersion is sent, so the read is consistent and never comes from a stale cache.
        """
        return await self._call(self._list[kind], field_selector=selector, **paging)

    async def watch(self, kind: Kind, selector: str, version: str) -> AsyncGenerator[Json, None]:
        """Yield the events after a resource version, until the watch ends.

        The first event is a bookmark at `version`, which tells the caller that the watch is open.
        """
        options = {"watch": True, "resource_version": version, "allow_watch_bookmarks": True}
        options |= {"field_selector": selector, "timeout_seconds": WATCH_TIMEOUT_SECONDS}
        timeout = WATCH_TIMEOUT_SECONDS + REQUEST_TIMEOUT_SECONDS
        async with self._request(self._list[kind], timeout, **options) as response:
            yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
            async for line in _lines(response.content):
                if (event := json.loads(line))["type"] == "ERROR":
                    raise ApiError(event["object"].get("message"), event["object"].get("code"))
                yield event

    async def _call(self, method: Method, *arguments: object, **options: Any) -> Json:
        """Return the decoded body of a response."""
        async with self._request(method, REQUEST_TIMEOUT_SECONDS, *arguments, **options) as reply:
            body: Json = json.loads(await reply.read())
            return body

    @asynccontextmanager
    async def _request(
        self, method: Method, timeout: int, *arguments: object, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. A failure while reading it also becomes an ApiError."""
        options |= {"_preload_content": False, "_request_timeout": timeout}
        try:
            async with await method(*arguments, **options) as response:
                if response.ok:
                    yield response
                    return
                is_json = response.content_type == "application/json"
                message = (await response.json()).get("message") if is_json else response.reason
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise ApiError(f"the API server cannot be reached: {cause}") from error
        if response.status == HTTPStatus.UNAUTHORIZED:
            # The token may have expired, so it is reloaded for the caller's next attempt.
            try:
                await credentials.load(self._core.api_client.configuration, self._kubeconfig)
            except StartError as error:
                message = f"{message}. {error}"
        raise ApiError(f"the API server says: {message}", response.status)


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[KubeApi]:
    """Yield a client that uses a kubeconfig, or the pod's service account. Raises StartError."""
    settings = client.Configuration()
    # Since Python 3.13, strict checks refuse the CA of many older clusters, which kubectl accepts.
    # The chain and the name are still verified.
    # See https://github.com/tomplus/kubernetes_asyncio/issues/349
    settings.disable_strict_ssl_verification = True
    await credentials.load(settings, kubeconfig)
    try:
        connection = client.ApiClient(settings)
    except (OSError, ValueError) as error:  # A certificate or key file cannot be loaded.
        raise credentials.load_error(kubeconfig, error) from error
    async with connection:
        yield KubeApi(connection, kubeconfig)


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yield a stream's lines, however long they are.

    aiohttp's own line reader has a limit that one large pod can exceed:
    https://github.com/aio-libs/aiohttp/issues/4453
    """
    rest = b""
    async for chunk in content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
