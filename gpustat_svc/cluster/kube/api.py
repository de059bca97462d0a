"""Calls to the Kubernetes API server.

Objects are returned as plain JSON, because the client library's model classes are slow to build.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import aiohttp
from kubernetes_asyncio import client

from gpustat_svc._base.errors import StartError
from gpustat_svc.cluster.kube import credentials
from gpustat_svc.cluster.kube.objects import Json

REQUEST_TIMEOUT_SECONDS = 10
# The server ends a watch after this long. A watch that is still open one request timeout later is
# on a dead connection.
WATCH_TIMEOUT_SECONDS = 60

DRA = "resource.k8s.io"

Kind = Literal["nodes", "pods", "resourceslices", "devicetaintrules"]


class ApiError(Exception):
    """A failed call to the API server. `status` is the HTTP status, or None without a response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_client_error(self) -> bool:
        """Whether the status is 4xx. After any other error, the request may still take effect."""
        return self.status is not None and 400 <= self.status < 500


class NotServedError(ApiError):
    """The API server serves no version of a kind."""


class KubeApi:
    """A connection to the API server. Every method raises ApiError when its call fails."""

    def __init__(self, connection: client.ApiClient, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        self._connection: Any = connection
        self._versions: dict[Kind, str] = {"nodes": "v1", "pods": "v1"}

    async def get_pod(self, namespace: str, name: str) -> Json:
        return await self.call("GET", _pod_path(namespace, name))

    async def bind_pod(self, namespace: str, name: str, uid: str, node: str) -> None:
        """Create a Binding. The server refuses it if the pod of that name has another UID."""
        metadata = {"name": name, "namespace": namespace, "uid": uid}
        target = {"kind": "Node", "name": node}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target}
        await self.call("POST", f"{_pod_path(namespace, name)}/binding", binding)

    async def api_version(self, kind: Kind) -> str:
        """Return the newest apiVersion that has a kind. Raises NotServedError if there is none."""
        if kind not in self._versions:
            groups = (await self.call("GET", "/apis"))["groups"]
            served = (v for group in groups if group["name"] == DRA for v in group["versions"])
            for version in (entry["groupVersion"] for entry in served):
                resources = (await self.call("GET", f"/apis/{version}"))["resources"]
                if any(resource["name"] == kind for resource in resources):
                    self._versions[kind] = version
                    break
            else:
                raise NotServedError(f"the API server serves no version of {kind}.{DRA}")
        return self._versions[kind]

    async def path(self, kind: Kind) -> str:
        """Return the path of all objects of a kind."""
        version = await self.api_version(kind)
        return f"/{'apis' if '/' in version else 'api'}/{version}/{kind}"

    async def list(self, kind: Kind, query: Json) -> Json:
        """Return a list of objects in all namespaces. `query` has the selectors and the paging.

        No resourceVersion is sent, so the read is consistent and never comes from a stale cache.
        """
        try:
            return await self.call("GET", await self.path(kind), query=query)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and "/" in self._versions.get(kind, ""):
                del self._versions[kind]  # An upgrade of the cluster has removed that version.
            raise

    async def watch(self, kind: Kind, query: Json, version: str) -> AsyncGenerator[Json, None]:
        """Yield the events after a resource version, until the watch ends.

        The first event is a bookmark at `version`, which tells the caller that the watch is open.
        """
        query = {**query, "watch": "true", "allowWatchBookmarks": "true"}
        query |= {"resourceVersion": version, "timeoutSeconds": WATCH_TIMEOUT_SECONDS}
        timeout = WATCH_TIMEOUT_SECONDS + REQUEST_TIMEOUT_SECONDS
        async with self._request("GET", await self.path(kind), None, query, timeout) as response:
            yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
            async for line in _lines(response.content):
                if (event := json.loads(line))["type"] == "ERROR":
                    raise ApiError(event["object"].get("message"), event["object"].get("code"))
                yield event

    async def call(
        self, method: str, path: str, body: Json | None = None, *, query: Json | None = None
    ) -> Json:
        """Return the decoded body of a response. A PATCH is a strategic merge patch."""
        async with self._request(method, path, body, query or {}, REQUEST_TIMEOUT_SECONDS) as reply:
            decoded: Json = json.loads(await reply.read())
            return decoded

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, query: Json, timeout: int
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. A failure while reading it also becomes an ApiError."""
        body_type = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Accept": "application/json", "Content-Type": f"application/{body_type}"}
        try:
            async with await self._connection.call_api(
                path,
                method,
                query_params=[(name, value) for name, value in query.items() if value],
                header_params=headers,
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=timeout,
            ) as response:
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
                await credentials.load(self._connection.configuration, self._kubeconfig)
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


def _pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"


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
