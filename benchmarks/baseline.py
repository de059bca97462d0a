"""A bare grpc.aio server that answers with constant bytes, to compare the real server with.

Its arguments are a loopback port, the size of a response, and the seconds between stream messages.
"""

import asyncio
import sys
from typing import Any

import grpc
import uvloop


async def serve(port: int, size: int, period: float) -> None:
    payload = bytes(size)
    tick = asyncio.Event()

    async def get(_request: bytes, _context: Any) -> bytes:
        return payload

    async def watch(_request: bytes, context: Any) -> None:
        while True:
            await context.write(payload)
            await tick.wait()

    methods: dict[str, Any] = {
        "GetSnapshot": grpc.unary_unary_rpc_method_handler(get),
        "WatchSnapshots": grpc.unary_stream_rpc_method_handler(watch),
    }
    handler = grpc.method_handlers_generic_handler("gpustat_svc.v1.GpuStats", methods)
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    while True:
        await asyncio.sleep(period)
        tick.set()
        tick.clear()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
