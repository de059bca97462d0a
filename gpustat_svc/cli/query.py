"""The commands that ask servers once: `show`, `queue` and `config`."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import click

from gpustat_client import Client, GpuStatsError, NodeState, Snapshot, UnavailableError
from gpustat_svc.cli import options
from gpustat_svc.cli.client_options import client_options, servers_options, usage_options
from gpustat_svc.cli.options import json_option
from gpustat_svc.cli.output import (
    EXIT_UNAVAILABLE,
    print_json,
    print_notice,
)
from gpustat_svc.cli.servers import Servers, exit_if_all_failed
from gpustat_svc.cli.snapshots import SELECTION_NOTE, is_selection, print_nodes, print_snapshot
from gpustat_svc.model.node_names import readable
from gpustat_svc.model.usage_filter import UsageFilter

_QUEUE_FIELDS = ("sharing", "mig_devices.uuid", "mig_devices.profile", "mig_devices.sharing")

# The `render` package is imported inside the commands, so that `serve` and --json never load rich.


@click.command()
@servers_options
@options.filter_options
@usage_options
@json_option
def show(servers: Servers, wanted: UsageFilter, as_json: bool, **selection: Any) -> None:
    """Print the GPUs, their tenants and their processes, of one node or of many."""
    if servers.is_one:
        with servers.client() as client:
            try:
                snapshot = client.snapshot(**selection)
            except UnavailableError as error:
                if error.code:  # Without a code, the server did not answer at all.
                    _note_node_faults(client)
                raise
        print_snapshot(snapshot, wanted, as_json)
        _note_left_out([snapshot], wanted)
    else:
        print_nodes(nodes := servers.snapshots(**selection), wanted, as_json)
        _note_left_out([node.snapshot for node in nodes if node.snapshot], wanted)
        if is_selection(selection) and not as_json:
            print_notice(SELECTION_NOTE)
        _exit_if_none_is_readable(nodes)


@click.command()
@servers_options
@json_option
def queue(servers: Servers, as_json: bool) -> None:
    """Print who holds leases and who is waiting for one, with their sizes and ages."""
    if servers.is_one:
        with servers.client() as client:
            snapshot = client.snapshot(fields=_QUEUE_FIELDS)
        if as_json:
            print_snapshot(snapshot, UsageFilter(), as_json)
        else:
            from gpustat_svc.cli.render.screen import print_view
            from gpustat_svc.cli.render.tenants import queue_view

            print_view(queue_view(snapshot))
        return
    nodes = servers.snapshots(fields=_QUEUE_FIELDS)
    if as_json:
        print_nodes(nodes, UsageFilter(), as_json)
    else:
        from gpustat_svc.cli.render.fleet import queues_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(queues_view(nodes))
    _exit_if_none_is_readable(nodes)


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


def _note_node_faults(client: Client) -> None:
    """Print a notice for each fault of the node. During an outage, only a stream has those."""
    with suppress(GpuStatsError), closing(client.watch(fields="index")) as snapshots:
        for fault in next(snapshots).conditions:
            print_notice(f"Node {fault.code}: {fault.message} {fault.remedy}")


def _note_left_out(snapshots: Sequence[Snapshot], wanted: UsageFilter) -> None:
    for note in wanted.notes(snapshots):
        print_notice(note)


def _exit_if_none_is_readable(nodes: Sequence[NodeState]) -> None:
    exit_if_all_failed([node.error for node in nodes])
    if not any(map(readable, nodes)):
        raise click.exceptions.Exit(EXIT_UNAVAILABLE)
