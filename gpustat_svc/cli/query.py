"""The commands that query a server: `show`, `watch`, `queue`, `events` and `config`."""

from contextlib import ExitStack, closing, suppress
from typing import Any

import click

from gpustat_client import Client, GpuStatsError
from gpustat_svc.cli import values
from gpustat_svc.cli.options import client_options, devices_option, filter_options, json_option
from gpustat_svc.cli.output import print_json, print_notice
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse, WatchSnapshotsResponse

# The `render` package is imported inside the commands, so that `serve` and --json never load rich.


@click.command()
@client_options
@filter_options
@json_option
def show(client: Client, as_json: bool, **selection: Any) -> None:
    """Print the GPUs, their tenants and their processes."""
    snapshot = client.snapshot(**selection)
    if as_json:
        print_json(GetSnapshotResponse(snapshot=snapshot))
    else:
        from gpustat_svc.cli.render.screen import print_view
        from gpustat_svc.cli.render.snapshot import SnapshotView

        print_view(SnapshotView(snapshot))


@click.command()
@client_options
@filter_options
@click.option(
    "--interval",
    type=values.interval,
    metavar="DURATION",
    help="Time between snapshots, such as 250ms.  [default: the server's]",
)
@json_option
def watch(client: Client, interval: float | None, as_json: bool, **selection: Any) -> None:
    """Show the GPUs live. It continues through driver outages and server restarts."""
    screen = None
    connected = False

    def on_disconnect(error: GpuStatsError) -> None:
        if not connected:
            # A failure before the first snapshot usually means a wrong address, so do not retry.
            raise error
        if screen and screen.is_live:
            screen.show_disconnected(str(error))
        else:
            print_notice(f"reconnecting. {error}")

    with ExitStack() as stack, suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop.
        snapshots = client.watch(**selection, interval=interval, on_disconnect=on_disconnect)
        stack.enter_context(closing(snapshots))
        if not as_json:
            from gpustat_svc.cli.render.screen import WatchScreen

            screen = stack.enter_context(closing(WatchScreen()))
        for snapshot in snapshots:
            connected = True
            if screen:
                screen.show(snapshot)
            else:
                print_json(WatchSnapshotsResponse(snapshot=snapshot))


@click.command()
@client_options
@json_option
def queue(client: Client, as_json: bool) -> None:
    """Print who holds leases and who is waiting for one, with their sizes and ages."""
    fields = ("sharing", "mig_devices.uuid", "mig_devices.profile", "mig_devices.sharing")
    snapshot = client.snapshot(fields=fields)
    if as_json:
        print_json(GetSnapshotResponse(snapshot=snapshot))
    else:
        from gpustat_svc.cli.render.screen import print_view
        from gpustat_svc.cli.render.tenants import queue_view

        print_view(queue_view(snapshot))


@click.command()
@client_options
@click.option(
    "--since",
    type=values.time_span,
    default="24h",
    show_default=True,
    metavar="DURATION",
    help="How far back to go, such as 30m, 12h or 7d.",
)
@devices_option
@json_option
def events(client: Client, since: float, devices: list[str], as_json: bool) -> None:
    """Print what has happened: XIDs, health changes, outages, cordons, leases, ended processes."""
    response = client.events(since=since, devices=devices)
    for finding in response.findings:
        print_notice(f"Events may be missing. {finding.message}")
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.events import events_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(events_view(response.events))


@click.command()
@client_options
@json_option
def config(client: Client, as_json: bool) -> None:
    """Print the server's settings, its visible GPUs, and its CDI and time-slicing state."""
    response = client.config()
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.config import config_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(config_view(response))
