"""The gRPC handlers of the GpuStats service.

Handlers take and return serialized messages, so that many callers can share one encoded snapshot.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeAlias

import grpc

from gpustat_svc._base.errors import CODE_TRAILER, Code, ServiceError
from gpustat_svc.agent.api import requests
from gpustat_svc.agent.leases.demand import parse_demand
from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.service import Node
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.usage_pb2 import GetUsageRequest

SERVICE = pb.DESCRIPTOR.services_by_name["GpuStats"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
MethodHandler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"

log = logging.getLogger(__name__)


class _Responses(Protocol):
    """The endless sequence of serialized responses of one streaming call."""

    def next(self) -> Awaitable[bytes]: ...


@dataclass
class GpuStatsService:
    """The GpuStats service of one node. Each method decodes a request and passes it to the node."""

    node: Node
    listen_addresses: Sequence[str]
    read_only: bool = False

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the service's methods with a server."""
        methods = {
            "GetSnapshot": _unary(self._get_snapshot),
            "WatchSnapshots": _streaming(self._watch_snapshots),
            "GetConfig": _unary(self._get_config),
            "PreviewInjection": _unary(self._preview_injection),
            "FindFit": _unary(self._find_fit),
            "HoldLease": _streaming(self._hold_lease),
            "ListEvents": _unary(self._list_events),
            "WatchEvents": _streaming(self._watch_events),
            "GetUsage": _unary(self._get_usage),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    def _get_snapshot(self, raw: bytes) -> Awaitable[bytes]:
        return self.node.snapshot(*requests.parse_get_snapshot(raw), read_only=self.read_only)

    def _watch_snapshots(self, raw: bytes) -> AbstractAsyncContextManager[_Responses]:
        return self.node.watch(*requests.parse_watch_snapshots(raw), read_only=self.read_only)

    async def _get_config(self, raw: bytes) -> bytes:
        runtime = requests.decode(pb.GetConfigRequest, raw).runtime
        return (await self.node.config(self.listen_addresses, runtime)).SerializeToString()

    async def _preview_injection(self, raw: bytes) -> bytes:
        request = requests.decode(pb.PreviewInjectionRequest, raw)
        return (await self.node.preview(request)).SerializeToString()

    async def _find_fit(self, raw: bytes) -> bytes:
        demand = parse_demand(requests.decode(pb.FindFitRequest, raw).demand)
        return (await self.node.find_fit(demand, read_only=self.read_only)).SerializeToString()

    def _hold_lease(self, raw: bytes) -> AbstractAsyncContextManager[_Responses]:
        if self.read_only:
            message = "This address is read-only. Take leases on the node, at its --listen address."
            raise ServiceError(Code.READ_ONLY, message)
        request = requests.decode(pb.HoldLeaseRequest, raw)
        owner = request.process if request.HasField("process") else None
        return self.node.hold_lease(parse_lease_request(request), owner)

    async def _list_events(self, raw: bytes) -> bytes:
        request = requests.decode(pb.ListEventsRequest, raw)
        return (await self.node.list_events(request)).SerializeToString()

    def _watch_events(self, raw: bytes) -> AbstractAsyncContextManager[_Responses]:
        request = requests.decode(pb.WatchEventsRequest, raw)
        return self.node.watch_events(request, read_only=self.read_only)

    async def _get_usage(self, raw: bytes) -> bytes:
        return (await self.node.usage(requests.decode(GetUsageRequest, raw))).SerializeToString()


def _unary(respond: Callable[[bytes], Awaitable[bytes]]) -> MethodHandler:
    """Return the handler of a unary method, which turns exceptions into gRPC statuses."""

    async def handle(raw: bytes, context: Context) -> bytes:
        try:
            return await respond(raw)
        except Exception as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(start: Callable[[bytes], AbstractAsyncContextManager[_Responses]]) -> MethodHandler:
    """Return the handler of a streaming method, which writes responses until the call ends.

    The handler is not an async generator, because gRPC never closes one. After a cancellation, its
    cleanup would run late and in another task:
    https://github.com/grpc/grpc/blob/master/src/python/grpcio/grpc/_cython/_cygrpc/aio/server.pyx.pxi
    """

    async def handle(raw: bytes, context: Context) -> None:
        try:
            async with start(raw) as responses:
                while True:
                    await context.write(await responses.next())
        except grpc.aio.InternalError:
            pass  # gRPC raises this instead of CancelledError if the client leaves during a write.
        except Exception as error:
            await _abort(context, error)

    return grpc.unary_stream_rpc_method_handler(handle)


async def _abort(context: Context, error: Exception) -> NoReturn:
    """End a call with the status, message and code of an error.

    An unexpected exception is logged and replaced, because gRPC would send its text to the client.
    """
    if not isinstance(error, ServiceError):
        log.error("A call failed.", exc_info=error)
        error = ServiceError(Code.INTERNAL, "The server failed. Its log has the cause.")
    trailers = ((CODE_TRAILER, error.code.value),)
    await context.abort(grpc.StatusCode[error.status], str(error), trailers)
