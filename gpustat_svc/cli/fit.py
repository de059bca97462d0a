"""The `fit` command, which asks a server where a demand would fit."""

import itertools
import sys
import time
from typing import Any

import click

from gpustat_client import Client
from gpustat_svc.cli.options import client_options, demand_options, filter_options, json_option
from gpustat_svc.cli.output import EXIT_NEGATIVE_ANSWER, print_json, print_notice
from gpustat_svc.errors import VerdictCode
from gpustat_svc.v1.gpu_stats_pb2 import FindFitResponse

GRACE_POLL_INTERVAL_SECONDS = 0.2
# These attempts outlast the default grace period, so a normal restart prints no notice.
ATTEMPTS_BEFORE_NOTICE = 20


@click.command()
@client_options
@filter_options
@demand_options
@json_option
def fit(client: Client, as_json: bool, **demand: Any) -> None:
    """Print which GPUs fit a demand now, and why the others do not. Nothing is reserved."""
    response = find_fit_after_grace(client, **demand)
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.fit import fit_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(fit_view(response, demand["gpu_count"]))
    if not response.fits:
        sys.exit(EXIT_NEGATIVE_ANSWER)


def find_fit_after_grace(client: Client, **demand: Any) -> FindFitResponse:
    """Return the answer of FindFit once the server's lease grace period is over.

    For a few seconds after it starts, a server reserves its GPUs for the previous lease holders.
    """
    for attempt in itertools.count(1):
        response = client.find_fit(**demand)
        if all(verdict.code != VerdictCode.RECOVERING for verdict in response.verdicts):
            break
        if attempt == ATTEMPTS_BEFORE_NOTICE:
            print_notice("waiting for the server's --lease-grace period to end.")
        time.sleep(GRACE_POLL_INTERVAL_SECONDS)
    return response
