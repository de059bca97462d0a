"""Many callers at once. They send and take raw bytes, to leave the cores to the server."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc

from tests.harness import channel_to

GET = "/gpustat_svc.v1.GpuStats/GetSnapshot"
WATCH = "/gpustat_svc.v1.GpuStats/WatchSnapshots"
STREAM_COUNT = 1000
CONNECTION_COUNT = 20

# One loop for every benchmark: gRPC delivers late events to the loop that a call was made on.
run = asyncio.new_event_loop().run_until_complete


@asynccontextmanager
async def streams(address: str, requests: Sequence[bytes]) -> AsyncIterator[list[Any]]:
    """STREAM_COUNT open streams, each past its first snapshot, taking the requests in turn."""
    async with AsyncExitStack() as stack:
        calls: list[Any] = []
        for _ in range(CONNECTION_COUNT):
            channel = await stack.enter_async_context(channel_to(address, grpc.aio))
            watch = channel.unary_stream(WATCH)
            for _ in range(STREAM_COUNT // CONNECTION_COUNT):
                calls.append(watch(requests[len(calls) % len(requests)]))
            await read_each(calls[-STREAM_COUNT // CONNECTION_COUNT :])
        yield calls


async def read_each(calls: Sequence[Any]) -> list[bytes]:
    return list(await asyncio.gather(*(call.read() for call in calls)))
