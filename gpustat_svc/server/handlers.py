"""The GpuStats service. Handlers take and return bytes, so that nothing is encoded per caller."""

import logging
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import grpc
from grpc import StatusCode

from gpustat_svc.capacity.demand import parse_demand
from gpustat_svc.capacity.lease_request import parse_lease_request
from gpustat_svc.errors import CODE_TRAILER, Code, ServiceError
from gpustat_svc.node.node import Node
from gpustat_svc.server import requests
from gpustat_svc.v1 import gpu_stats_pb2

SERVICE = gpu_stats_pb2.DESCRIPTOR.services_by_name["GpuStats"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


log = logging.getLogger(__name__)


class GpuStats:
    def __init__(self, node: Node, listen_addresses: Sequence[str]) -> None:
        self._node = node
        self._listen_addresses = listen_addresses

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "GetSnapshot": grpc.unary_unary_rpc_method_handler(self.get_snapshot),
            "WatchSnapshots": grpc.unary_stream_rpc_method_handler(self.watch_snapshots),
            "GetConfig": grpc.unary_unary_rpc_method_handler(self.get_config),
            "PreviewInjection": grpc.unary_unary_rpc_method_handler(self.preview_injection),
            "FindFit": grpc.unary_unary_rpc_method_handler(self.find_fit),
            "HoldLease": grpc.unary_stream_rpc_method_handler(self.hold_lease),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    async def get_snapshot(self, raw: bytes, context: Context) -> bytes:
        try:
            return await self._node.snapshot(*requests.get_snapshot(raw))
        except Exception as error:
            await _abort(context, error)

    async def watch_snapshots(self, raw: bytes, context: Context) -> None:
        # Not a generator: gRPC would finalise a cancelled one late, and in another task.
        try:
            async with self._node.watch(*requests.watch_snapshots(raw)) as stream:
                while True:
                    await context.write(await stream.next())
        except grpc.aio.InternalError:
            pass  # The client left in the middle of a write.
        except Exception as error:
            await _abort(context, error)

    async def get_config(self, raw: bytes, context: Context) -> bytes:
        try:
            runtime = requests.decode(gpu_stats_pb2.GetConfigRequest, raw).runtime
            return (await self._node.config(self._listen_addresses, runtime)).SerializeToString()
        except Exception as error:
            await _abort(context, error)

    async def preview_injection(self, raw: bytes, context: Context) -> bytes:
        try:
            request = requests.decode(gpu_stats_pb2.PreviewInjectionRequest, raw)
            return (await self._node.preview(request)).SerializeToString()
        except Exception as error:
            await _abort(context, error)

    async def find_fit(self, raw: bytes, context: Context) -> bytes:
        try:
            demand = parse_demand(requests.decode(gpu_stats_pb2.FindFitRequest, raw).demand)
            return (await self._node.find_fit(demand)).SerializeToString()
        except Exception as error:
            await _abort(context, error)

    async def hold_lease(self, raw: bytes, context: Context) -> None:
        try:
            request = requests.decode(gpu_stats_pb2.HoldLeaseRequest, raw)
            owner = request.process if request.HasField("process") else None
            async with self._node.hold_lease(parse_lease_request(request), owner) as responses:
                while True:
                    await context.write(await responses.next())
        except grpc.aio.InternalError:
            pass  # As above.
        except Exception as error:
            await _abort(context, error)


async def _abort(context: Context, error: Exception) -> NoReturn:
    if not isinstance(error, ServiceError):  # Left to itself, gRPC would send the client its text.
        log.error("A call failed.", exc_info=error)
        error = ServiceError(Code.INTERNAL, "The server failed. Its log has the cause.")
    await context.abort(StatusCode[error.status], str(error), ((CODE_TRAILER, error.code.value),))
