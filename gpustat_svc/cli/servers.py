"""The servers that a command was given, and how it asks several at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import click

from gpustat_client import AsyncClient, Client, Fleet, GpuStatsError, NodeState, Tls
from gpustat_svc.cli import output

# This leaves time to connect and to print, so that a dead node delays the output by less than 2 s.
NODE_TIMEOUT_SECONDS = 1.8

T = TypeVar("T")


@dataclass
class Answer(Generic[T]):
    """One server's response to a call, or its error."""

    address: str
    hostname: str = ""
    response: T | None = None
    error: GpuStatsError | None = None


class Servers(NamedTuple):
    """The values of --server and the TLS options."""

    addresses: Sequence[str]
    tls: Tls | None

    @property
    def is_one(self) -> bool:
        return len(self.addresses) == 1

    def client(self) -> Client:
        """Return a client of the only server."""
        (address,) = self.addresses
        return Client(address, tls=self.tls)

    def fleet(self, timeout: float = NODE_TIMEOUT_SECONDS, **arguments: Any) -> Fleet:
        return Fleet(self.addresses, tls=self.tls, timeout=timeout, **arguments)

    def snapshots(self, **selection: Any) -> list[NodeState]:
        """Return each node's snapshot, or why it has none."""
        with self.fleet(**selection) as fleet:
            return fleet.nodes

    def ask_each(self, call: Callable[[AsyncClient], Awaitable[T]]) -> list[Answer[T]]:
        """Make a call to all servers at once, and return their answers in order."""

        async def ask_all() -> list[Answer[T]]:
            return await asyncio.gather(*(self._ask(address, call) for address in self.addresses))

        return asyncio.run(ask_all())

    async def _ask(self, address: str, call: Callable[[AsyncClient], Awaitable[T]]) -> Answer[T]:
        answer = Answer[T](address)
        async with AsyncClient(address, timeout=NODE_TIMEOUT_SECONDS, tls=self.tls) as client:
            hostname = asyncio.create_task(_hostname(client))
            try:
                answer.response = await call(client)
            except GpuStatsError as error:
                answer.error = error
            answer.hostname = await hostname
        return answer


def exit_if_all_failed(errors: Sequence[GpuStatsError | None]) -> None:
    """End the command if no server answered. Each one's error has been printed already."""
    if all(errors):
        raise click.exceptions.Exit(max(output.exit_status(error) for error in errors if error))


async def _hostname(client: AsyncClient) -> str:
    with suppress(GpuStatsError):
        return (await client.snapshot(fields="index")).hostname
    return ""
