"""Plays many copies of the simulated node, and writes a line for each call that they get.

Usage: python -m benchmarks.lab_agents PORT COUNT LOG
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import anyio
import grpc
import uvloop

from benchmarks.agents import serve
from gpustat_svc.agent.api import requests
from gpustat_svc.agent.api.handlers import SERVICE
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Snapshot


def methods_of(node: Node, log: TextIO, number: int) -> dict[str, Any]:
    # Serialized messages merge when they are joined, so this replaces the host name.
    name = pb.GetSnapshotResponse(snapshot=Snapshot(hostname=f"node{number}")).SerializeToString()

    async def watch(raw: bytes, _context: object) -> AsyncIterator[bytes]:
        print(number, "WatchSnapshots", time.monotonic(), file=log, flush=True)
        while True:
            yield await node.snapshot(requests.parse_watch_snapshots(raw)[0], None) + name
            await asyncio.sleep(1)

    async def watch_events(_raw: bytes, _context: object) -> AsyncIterator[bytes]:
        print(number, "WatchEvents", time.monotonic(), file=log, flush=True)
        yield pb.WatchEventsResponse(resume_token="0").SerializeToString()
        await asyncio.Event().wait()

    async def unary(method: str, raw: bytes, _context: object) -> bytes:
        print(number, method, time.monotonic(), file=log, flush=True)
        if method == "GetSnapshot":
            return await node.snapshot(*requests.parse_get_snapshot(raw)) + name
        return b""

    methods = (method.name for method in pb.DESCRIPTOR.pool.FindServiceByName(SERVICE).methods)
    handlers: dict[str, Any]
    handlers = {m: grpc.unary_unary_rpc_method_handler(partial(unary, m)) for m in methods}
    streams = {"WatchSnapshots": watch, "WatchEvents": watch_events}
    return handlers | {m: grpc.unary_stream_rpc_method_handler(s) for m, s in streams.items()}


async def main(port: int, count: int, log: TextIO) -> None:
    node = Node(NodeSettings(simulate=True, lease_grace=0), {})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(node.run)
        await serve(port, count, partial(methods_of, node, log))


if __name__ == "__main__":
    with Path(sys.argv[3]).open("w") as file:
        uvloop.run(main(int(sys.argv[1]), int(sys.argv[2]), file))
