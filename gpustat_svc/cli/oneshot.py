"""Runs a part of the server inside a command, for just long enough to answer one question."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from gpustat_svc.agent.driver.source import SourceCallbacks
from gpustat_svc.v1.snapshot_pb2 import Snapshot


class _Service(Protocol):
    async def run(self) -> None: ...


S = TypeVar("S", bound=_Service)
T = TypeVar("T")


def ask_once(service: S, ask: Callable[[S], Awaitable[T]]) -> T:
    """Start a `Node` or a `Source`, return the result of `ask` on it, and stop it again."""

    async def main() -> T:
        running = asyncio.create_task(service.run())
        try:
            return await ask(service)
        finally:
            running.cancel()
            await asyncio.wait([running])

    # The command reports problems itself, so the server's log would only repeat them.
    logging.getLogger("gpustat_svc").setLevel(logging.CRITICAL)
    return asyncio.run(main())


def read_nvml() -> Snapshot:
    """Return one reading of every GPU that this process can open."""
    from gpustat_svc.agent.driver.supervisor import NvmlSource

    return ask_once(NvmlSource(SourceCallbacks()), NvmlSource.read)
