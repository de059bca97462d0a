"""The options of `watch`, and its output where there is no terminal."""

import asyncio
from contextlib import closing, suppress
from typing import Any

import click

from gpustat_client import GpuStatsError, NodeState
from gpustat_svc.cli import options, values
from gpustat_svc.cli.client_options import servers_options, usage_options
from gpustat_svc.cli.output import print_line, print_notice
from gpustat_svc.cli.servers import Servers
from gpustat_svc.cli.snapshots import SELECTION_NOTE, is_selection, print_nodes, print_snapshot
from gpustat_svc.model.usage_filter import UsageFilter

DEFAULT_PRINT_INTERVAL_SECONDS = 1.0


@click.command()
@servers_options
@options.filter_options
@usage_options
@click.option(
    "--interval",
    type=values.interval,
    metavar="DURATION",
    help="Time between snapshots, such as 250ms.  [default: the server's]",
)
@options.json_option
def watch(servers: Servers, wanted: UsageFilter, as_json: bool, **request: Any) -> None:
    """Show the GPUs of one node or many live, also through driver outages and server restarts."""
    with suppress(KeyboardInterrupt):  # Ctrl-C is a normal way to stop.
        if not as_json and _is_terminal():
            from gpustat_svc.cli.watch.terminal import run_display

            run_display(servers, wanted, request)
        elif servers.is_one:
            _print_one(servers, wanted, as_json, request)
        else:
            asyncio.run((_print_updates if as_json else _print_tables)(servers, wanted, request))


def _is_terminal() -> bool:
    from gpustat_svc.cli.render.screen import stdout_console

    console = stdout_console()
    return console.file.isatty() and not console.is_dumb_terminal


def _print_one(
    servers: Servers, wanted: UsageFilter, as_json: bool, request: dict[str, Any]
) -> None:
    connected = False

    def on_disconnect(error: GpuStatsError) -> None:
        if not connected:
            # A failure before the first snapshot usually means a wrong address, so do not retry.
            raise error
        print_notice(f"reconnecting. {error}")

    with (
        servers.client() as client,
        closing(client.watch(**request, on_disconnect=on_disconnect)) as snapshots,
    ):
        for snapshot in snapshots:
            connected = True
            print_snapshot(snapshot, wanted, as_json)
            if not as_json:
                print_line("")


async def _print_tables(servers: Servers, wanted: UsageFilter, request: dict[str, Any]) -> None:
    if is_selection(request):
        print_notice(SELECTION_NOTE)
    async with servers.fleet(**request) as fleet:
        while True:
            print_nodes(fleet.nodes, wanted, as_json=False)
            print_line("")
            await asyncio.sleep(request["interval"] or DEFAULT_PRINT_INTERVAL_SECONDS)


async def _print_updates(servers: Servers, wanted: UsageFilter, request: dict[str, Any]) -> None:
    """Print a line of JSON for each snapshot, and one when a node turns stale or unreachable."""
    updates: asyncio.Queue[NodeState] = asyncio.Queue()
    statuses: dict[str, str] = {}
    async with servers.fleet(**request, on_update=updates.put_nowait):
        while True:
            node = await updates.get()
            if node.snapshot or statuses.get(node.address) != node.status:
                print_nodes([node], wanted, as_json=True)
            statuses[node.address] = node.status
