"""Runs many simulated agents in one process. Usage: python -m benchmarks.agents PORT COUNT"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import grpc
import uvloop

from gpustat_svc.agent.api.handlers import SERVICE
from gpustat_svc.agent.api.serve import GRPC_OPTIONS
from gpustat_svc.net.sockets import allow_many_connections
from gpustat_svc.v1.gpu_stats_pb2 import WatchSnapshotsRequest, WatchSnapshotsResponse
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Workload

GPU_COUNT, REPLICA_COUNT, PODS_PER_NODE = 8, 10, 10
GIB = 1 << 30


def address_of(number: int) -> str:
    """Return the loopback address of the agent with this number."""
    return f"127.1.{number // 250}.{number % 250 + 1}"


async def watch(number: int, raw: bytes, _context: object) -> AsyncIterator[bytes]:
    """Serve WatchSnapshots for one node, whose pods are spread over its time-sliced GPUs."""
    interval = WatchSnapshotsRequest.FromString(raw).interval.ToNanoseconds() / 1e9
    response = WatchSnapshotsResponse()
    snapshot = response.snapshot
    snapshot.simulated = True
    for index in range(GPU_COUNT):
        gpu = snapshot.gpus.add(index=index, uuid=f"GPU-{number:08x}-0000-4000-8000-{index:012x}")
        gpu.health.state = HEALTH_STATE_HEALTHY
        gpu.memory.total_bytes, gpu.memory.reserved_bytes = 80 * GIB, GIB // 2
        gpu.sharing.replica_count, gpu.sharing.resource_name = REPLICA_COUNT, "nvidia.com/gpu"
        for slot in range(index, PODS_PER_NODE, GPU_COUNT):
            pod = Workload(pod_namespace="default", pod_name=f"pod{number}-{slot}")
            gpu.sharing.tenants.add(workload=pod, replica_count=1, used_bytes=GIB)
    while True:
        snapshot.sample_time.GetCurrentTime()
        for gpu in snapshot.gpus:  # Every snapshot differs from the last, as on a busy node.
            gpu.sharing.placement_time.CopyFrom(snapshot.sample_time)
            gpu.sharing.unattributed_bytes += 1
        yield response.SerializeToString()
        await asyncio.sleep(interval)


def methods_of(number: int) -> dict[str, Any]:
    return {"WatchSnapshots": grpc.unary_stream_rpc_method_handler(partial(watch, number))}


async def serve(port: int, count: int, methods: Callable[[int], dict[str, Any]]) -> None:
    """Serve agents forever. `methods` gives each one's handlers, by its number."""
    allow_many_connections()
    servers = [grpc.aio.server(options=list(GRPC_OPTIONS.items())) for _ in range(count)]
    for number, server in enumerate(servers):
        handler = grpc.method_handlers_generic_handler(SERVICE, methods(number))
        server.add_generic_rpc_handlers([handler])
        server.add_insecure_port(f"{address_of(number)}:{port}")
        await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2]), methods_of))
