"""The options of `events`."""

from collections.abc import Sequence
from typing import Any

import click

from gpustat_svc.cli import options, values
from gpustat_svc.cli.client_options import servers_options
from gpustat_svc.cli.options import json_option
from gpustat_svc.cli.output import (
    format_error,
    print_json,
    print_node_json,
    print_notice,
)
from gpustat_svc.cli.servers import Answer, Servers, exit_if_all_failed
from gpustat_svc.model.node_names import short_names
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsResponse


@click.command()
@servers_options
@click.option(
    "--since",
    type=values.time_span,
    default="24h",
    show_default=True,
    metavar="DURATION",
    help="How far back to go, such as 30m, 12h or 7d.",
)
@options.devices_option
@json_option
def events(servers: Servers, as_json: bool, **selection: Any) -> None:
    """Print what has happened: XIDs, health changes, outages, cordons, leases, ended processes."""
    if not servers.is_one:
        answers = servers.ask_each(lambda client: client.events(**selection))
        _print_many_nodes_events(answers, as_json)
        exit_if_all_failed([answer.error for answer in answers])
        return
    with servers.client() as client:
        response = client.events(**selection)
    for finding in response.findings:
        print_notice(f"Events may be missing. {finding.message}")
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.events import EventsView
        from gpustat_svc.cli.render.screen import print_view

        print_view(EventsView({"": response.events}))


def _print_many_nodes_events(answers: Sequence[Answer[ListEventsResponse]], as_json: bool) -> None:
    if as_json:
        for answer in answers:
            print_node_json(answer.address, answer.response, answer.error)
        return
    from gpustat_svc.cli.render.events import EventsView
    from gpustat_svc.cli.render.screen import print_view

    names = short_names({answer.address: answer.hostname for answer in answers})
    if found := {names[a.address]: a.response.events for a in answers if a.response}:
        print_view(EventsView(found))
    for answer in answers:
        name = names[answer.address]
        if answer.error:
            print_notice(f"The events of {name} are missing. {format_error(answer.error)}")
        for finding in answer.response.findings if answer.response else ():
            print_notice(f"Events of {name} may be missing. {finding.message}")
