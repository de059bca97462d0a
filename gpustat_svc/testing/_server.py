"""The process of a `SimulatedServer`. Its argument is a `Setup` in JSON.

It prints its address. Each line of stdin is then a change to one GPU, which it answers with an
empty line. It exits at the end of stdin, so it never outlives its test.
"""

import asyncio
import json
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import anyio

from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc.agent.api.serve import serve
from gpustat_svc.agent.driver.simulated import Load, SimulatedLayout, SimulatedSource
from gpustat_svc.agent.service import Node
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.net.listeners import ListenAddresses
from gpustat_svc.net.security import ListenerSecurity

SYNC_TIMEOUT_SECONDS = 10.0


class Setup(NamedTuple):
    """The node, and the state that earlier servers have left its GPUs in."""

    gpu_count: int
    hostname: str
    directory: str
    port: int
    is_restart: bool
    lost: Sequence[int]
    loads: Sequence[tuple[int, Sequence[int]]]


class Commands:
    """The changes that a test can make to a GPU, by the names that it sends."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._source = cast("SimulatedSource", node.pipeline.source)
        self.raise_xid, self.lose_gpu = self._source.raise_xid, self._source.lose_gpu

    def set_load(self, index: int, *load: int) -> None:
        self._source.set_load(index, Load(*load))

    def heal(self, index: int) -> None:
        pipeline, uuid = self._node.pipeline, self._node.settings.simulated_layout.uuid(index)
        self._source.restore_gpu(index)
        for fault in pipeline.state.records.faults(uuid).values():
            pipeline.state.delete(fault)
        pipeline.health.forget_xids(uuid)


async def main(setup: Setup) -> bool:
    """Serve until a signal or the end of stdin, and return whether it was the latter."""
    # An empty host root keeps this machine's kubelet and CDI specs out of the results.
    (host_root := Path(setup.directory, "root")).mkdir(exist_ok=True)
    settings = NodeSettings(
        simulate=True,
        simulated_layout=SimulatedLayout(setup.gpu_count, f"{setup.hostname}/"),
        host_root=host_root,
        state_dir=Path(setup.directory, "state"),
        lease_grace=NodeSettings.lease_grace if setup.is_restart else 0,
    )
    commands = Commands(node := Node(settings, {"NODE_NAME": setup.hostname}))
    for index in setup.lost:
        commands.lose_gpu(index)
    for index, load in setup.loads:
        commands.set_load(index, *load)
    async with anyio.create_task_group() as tasks:
        addresses = ListenAddresses([TcpAddress("127.0.0.1", setup.port)])
        bound: Sequence[Address] = await tasks.start(serve, node, addresses, ListenerSecurity())
        await _settle(node)
        print(bound[0], flush=True)
        obeying = asyncio.create_task(_obey_stdin(node, commands))
    return not obeying.cancel()


async def _obey_stdin(node: Node, commands: Commands) -> None:
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in lines:
        name, *arguments = json.loads(line)
        getattr(commands, name)(*arguments)
        await _settle(node)
        print(flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


async def _settle(node: Node) -> None:
    """Wait until the snapshot and the database show all that has happened."""
    await node.pipeline.get(max_age=0)
    await node.pipeline.state.sync(SYNC_TIMEOUT_SECONDS)
    await node.pipeline.get(max_age=0)  # A slow disk may only now have given the stored faults.


if __name__ == "__main__":
    setup = Setup(**json.loads(sys.argv[1]))
    if asyncio.run(main(setup)):  # The test has died, so it cannot clean up.
        shutil.rmtree(setup.directory, ignore_errors=True)
