"""Prints the events of one node or many as they happen, and passes them to a webhook."""

import asyncio
import signal
from typing import TYPE_CHECKING

import anyio
import click

from gpustat_client import AsyncClient
from gpustat_svc.cli.events.node_watch import NodeUpdate, NodeWatch
from gpustat_svc.cli.events.printing import compact_json, error_fields, message_fields, print_piece
from gpustat_svc.cli.events.selection import EventSelection
from gpustat_svc.cli.render.events import EventLines
from gpustat_svc.cli.servers import Servers, exit_if_all_failed
from gpustat_svc.model.node_names import short_names
from gpustat_svc.net.sockets import allow_many_connections

if TYPE_CHECKING:
    from gpustat_svc.cli.events.poster import Poster


def follow_events(servers: Servers, wanted: EventSelection, as_json: bool, url: str | None) -> None:
    """Follow until a signal comes, nobody reads any more, or every server refuses the call."""
    poster = None
    if url is not None:
        from gpustat_svc.cli.events.poster import Poster
        from gpustat_svc.cli.events.webhook import Webhook

        try:
            poster = Poster(Webhook(url).post)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    allow_many_connections()
    follower = _Follower(servers, wanted, as_json, poster)
    asyncio.run(follower.run())
    if follower.write_error:
        raise follower.write_error
    refusals = [watch.refusal for watch in follower.watches]
    if servers.is_one and refusals[0]:
        raise refusals[0]
    exit_if_all_failed(refusals)


class _Follower:
    def __init__(
        self, servers: Servers, wanted: EventSelection, as_json: bool, poster: "Poster | None"
    ) -> None:
        self.watches = [NodeWatch(each, wanted, self._on_update) for each in servers.addresses]
        self.write_error: click.ClickException | None = None
        self._servers, self._as_json, self._poster = servers, as_json, poster
        self._lines = EventLines()
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            if self._poster:
                # The poster gets to make a last post when the service is stopped.
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stopped.set)
                tasks.start_soon(self._poster.run)
            for watch in self.watches:
                tasks.start_soon(self._run_watch, watch)
            await self._stopped.wait()
            tasks.cancel_scope.cancel()

    async def _run_watch(self, watch: NodeWatch) -> None:
        client = AsyncClient(watch.address, tls=self._servers.tls)
        try:
            await watch.run(client)
        finally:
            with anyio.move_on_after(0.1, shield=True):
                await client.close()

    def _on_update(self, update: NodeUpdate) -> None:
        if all(watch.refusal for watch in self.watches):
            self._stopped.set()
            if self._servers.is_one:  # The refusal becomes the command's own error.
                return
        names = short_names({watch.address: watch.hostname for watch in self.watches})
        name = names[update.address]
        if self._poster:
            for event in update.events:
                self._poster.add(name, event)
        if self._as_json:
            text = _json_line(update)
        else:
            column = "" if self._servers.is_one else name
            text = self._lines.render([(column, event) for event in update.events])
        try:
            is_wanted = print_piece(text) or self._poster is not None
        except click.ClickException as error:
            self.write_error, is_wanted = error, False
        if not is_wanted:
            self._stopped.set()


def _json_line(update: NodeUpdate) -> str:
    fields: dict[str, object] = {"server": update.address}
    if update.error:
        fields["error"] = error_fields(update.error)
    elif update.response:
        fields |= message_fields(update.response)
    return compact_json(fields) + "\n"
