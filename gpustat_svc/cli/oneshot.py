"""Runs a part of the server inside a command, for just long enough to answer one question."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Protocol, TypeVar

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import outages, table
from gpustat_svc.agent.driver.source import Plan, Reading, SourceCallbacks
from gpustat_svc.cli.output import print_notice
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Snapshot

RETRY_INTERVAL_SECONDS = 0.1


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


async def wait_for_driver(read_outage: Callable[[], Awaitable[Finding]]) -> None:
    """Take readings for as long as NVML is starting, and say so."""
    has_said = False
    while outages.ends_by_itself(outage := await read_outage()):
        if outage.code == Code.NVML_STARTING and not has_said:
            print_notice(outage.message)
            has_said = True
        await asyncio.sleep(RETRY_INTERVAL_SECONDS)


def read_nvml(samplers: Collection[str] = table.SAMPLERS) -> Reading:
    """Return one reading of every GPU that this process can open, by these samplers."""
    from gpustat_svc.agent.driver.supervisor import NvmlSource

    clock, latest = Clock(), Reading(Snapshot())
    disabled = [name for name in table.CAN_BE_DISABLED if name not in samplers]
    source = NvmlSource(SourceCallbacks(), clock, disabled_samplers=disabled)

    async def read_outage() -> Finding:
        nonlocal latest
        latest = await source.read(Plan(clock.monotonic())) or latest
        return latest.header.error

    ask_once(source, lambda _source: wait_for_driver(read_outage))
    return latest
