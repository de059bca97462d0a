"""The process of a `SimulatedServer`. Its arguments are the number of GPUs and the host name.

It prints its address. Each line of stdin is then a call of a method of `SimulatedSource`, which it
answers with an empty line. It exits at the end of stdin, so it never outlives its test.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import anyio

from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc.agent.api.serve import serve
from gpustat_svc.agent.driver.simulated import SimulatedLayout
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.net.listeners import ListenAddresses
from gpustat_svc.net.security import ListenerSecurity


async def main(gpu_count: int, hostname: str, host_root: Path) -> None:
    layout = SimulatedLayout(gpu_count, f"{hostname}/")
    settings = NodeSettings(
        simulate=True, simulated_layout=layout, host_root=host_root, lease_grace=0
    )
    node = Node(settings, {"NODE_NAME": hostname})
    async with anyio.create_task_group() as tasks:
        addresses = ListenAddresses([TcpAddress("127.0.0.1", 0)])
        bound: Sequence[Address] = await tasks.start(serve, node, addresses, ListenerSecurity())
        await node.pipeline.get()
        print(bound[0], flush=True)
        obeying = asyncio.create_task(_obey_stdin(node))
    obeying.cancel()


async def _obey_stdin(node: Node) -> None:
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in lines:
        method, *arguments = json.loads(line)
        getattr(node.pipeline.source, method)(*arguments)
        await node.pipeline.get(max_age=0)
        print(flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # An empty host root keeps this machine's kubelet and CDI specs out of the results.
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(int(sys.argv[1]), sys.argv[2], Path(directory)))
