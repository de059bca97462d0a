"""Opens many calls at once. They send and receive raw bytes, to leave the CPU to the server."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import grpc

from tests.harness import channel_to

GET = "/gpustat_svc.v1.GpuStats/GetSnapshot"
WATCH = "/gpustat_svc.v1.GpuStats/WatchSnapshots"
HOLD = "/gpustat_svc.v1.GpuStats/HoldLease"
STREAM_COUNT = 1000
STREAMS_PER_CONNECTION = 50

# All benchmarks share one loop, because gRPC delivers late events to the loop that made the call.
run = asyncio.new_event_loop().run_until_complete


@asynccontextmanager
async def open_calls(
    address: str, method: str, requests: Sequence[bytes], per_connection: int
) -> AsyncIterator[list[Any]]:
    """Yield an open streaming call for each request, with its first response already read."""
    async with AsyncExitStack() as stack:
        calls: list[Any] = []
        for start in range(0, len(requests), per_connection):
            channel = await stack.enter_async_context(channel_to(address, grpc.aio))
            calls += map(channel.unary_stream(method), requests[start : start + per_connection])
            await read_each(calls[start:])
        yield calls


def watches(address: str, requests: Sequence[bytes]) -> AbstractAsyncContextManager[list[Any]]:
    """Return `open_calls` for STREAM_COUNT watches, which cycle through the requests."""
    repeated = [requests[number % len(requests)] for number in range(STREAM_COUNT)]
    return open_calls(address, WATCH, repeated, STREAMS_PER_CONNECTION)


async def read_each(calls: Sequence[Any]) -> list[bytes]:
    """Return the next response of each call."""
    return list(await asyncio.gather(*(call.read() for call in calls)))
