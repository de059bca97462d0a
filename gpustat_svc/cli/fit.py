"""The `fit` command, which asks servers where a demand would fit."""

import itertools
import sys
import time
from typing import Any

import click

from gpustat_client import Client
from gpustat_svc._base.errors import VerdictCode
from gpustat_svc.cli.client_options import servers_options
from gpustat_svc.cli.options import demand_options, filter_options, json_option
from gpustat_svc.cli.output import EXIT_NEGATIVE_ANSWER, print_json, print_node_json, print_notice
from gpustat_svc.cli.servers import Answer, Servers, exit_if_all_failed
from gpustat_svc.v1.gpu_stats_pb2 import FindFitResponse

GRACE_POLL_INTERVAL_SECONDS = 0.2
# This many attempts outlast the default grace period, so a normal restart prints no notice.
ATTEMPTS_BEFORE_NOTICE = 20


@click.command()
@servers_options
@filter_options
@demand_options
@json_option
def fit(servers: Servers, as_json: bool, **demand: Any) -> None:
    """Print which GPUs fit a demand now, and why the others do not. Nothing is reserved.

    With several servers, the best node comes first.
    """
    if not (_fit_on_one if servers.is_one else _fit_on_many)(servers, as_json, demand):
        sys.exit(EXIT_NEGATIVE_ANSWER)


def _fit_on_one(servers: Servers, as_json: bool, demand: dict[str, Any]) -> bool:
    with servers.client() as client:
        response = find_fit_after_grace(client, **demand)
    if as_json:
        print_json(response)
    else:
        from gpustat_svc.cli.render.fit import fit_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(fit_view(response, demand["gpu_count"]))
    return response.fits


def _fit_on_many(servers: Servers, as_json: bool, demand: dict[str, Any]) -> bool:
    answers = servers.ask_each(lambda client: client.find_fit(**demand))
    answers.sort(key=lambda answer: _rank(answer, demand["memory_bytes"], demand["spread"]))
    if as_json:
        for answer in answers:
            print_node_json(answer.address, answer.response, answer.error)
    else:
        from gpustat_svc.cli.render.fit import many_fits_view
        from gpustat_svc.cli.render.screen import print_view

        print_view(many_fits_view(answers))
    exit_if_all_failed([answer.error for answer in answers])
    return any(answer.response and answer.response.fits for answer in answers)


def _rank(answer: Answer[FindFitResponse], memory: int | None, spread: bool) -> tuple[int, ...]:
    """Return a sort key that puts the best node first.

    Nodes where the demand fits come first, then nodes where it does not, and then nodes that gave
    no answer. Of the nodes where it fits, the fullest is best, or with `spread` the emptiest.
    """
    if not (response := answer.response):
        return (2,)
    if not response.fits:
        return (1,)
    available_bytes = sum(v.available_bytes for v in response.verdicts if v.uuid in response.uuids)
    fitting_count = sum(verdict.fits for verdict in response.verdicts)
    if spread:
        available_bytes, fitting_count = -available_bytes, -fitting_count
    # A demand for memory compares nodes by the memory that is available on the chosen devices. A
    # demand for whole devices compares them by how many devices fit. The other figure breaks ties.
    if memory:
        return (0, available_bytes, fitting_count)
    return (0, fitting_count, available_bytes)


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
