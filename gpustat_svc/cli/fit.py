"""The `fit` command."""

import sys
import time
from typing import Any

import click

from gpustat_client import Client
from gpustat_svc.cli.options import client_options, demand_options, filter_options, json_option
from gpustat_svc.cli.output import EXIT_NO, print_json, print_notice
from gpustat_svc.errors import VerdictCode
from gpustat_svc.v1.gpu_stats_pb2 import FindFitResponse

GRACE_POLL_INTERVAL_SECONDS = 0.2
ATTEMPTS_BEFORE_NOTICE = 20  # More than the usual grace period takes.


@click.command()
@client_options
@filter_options
@demand_options
@json_option
def fit(client: Client, selection: dict[str, Any], demand: dict[str, Any], as_json: bool) -> None:
    """Say which GPUs have room now, and why the others have not. It reserves nothing."""
    response = find_fit_after_grace(client, **selection, **demand)
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.fit import fit_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(fit_view(response, demand["gpu_count"]))
    if not response.fits:
        sys.exit(EXIT_NO)


def find_fit_after_grace(client: Client, **demand: Any) -> FindFitResponse:
    """A server that has just started keeps its GPUs for earlier holders, for a few seconds."""
    tries = 0
    while True:
        response = client.find_fit(**demand)
        if all(verdict.code != VerdictCode.RECOVERING for verdict in response.verdicts):
            return response
        if (tries := tries + 1) == ATTEMPTS_BEFORE_NOTICE:
            print_notice("waiting for the end of the server's --lease-grace.")
        time.sleep(GRACE_POLL_INTERVAL_SECONDS)
