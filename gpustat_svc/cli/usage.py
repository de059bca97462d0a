"""The `usage` command, which adds up the GPU-hours of one node or of many."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import click

from gpustat_client import GetUsageResponse, Usage
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import quoted
from gpustat_svc.cli import output, values
from gpustat_svc.cli.client_options import servers_options
from gpustat_svc.cli.options import json_option
from gpustat_svc.cli.servers import Answer, Servers, exit_if_all_failed
from gpustat_svc.model.node_names import short_names

DEFAULT_PERIOD = timedelta(days=30)


def _moment(text: str) -> datetime:
    if text.strip().isdecimal():  # Elsewhere that means seconds, which nobody means here.
        raise ValueError(f"{quoted(text)} needs a unit, as in 30d.")
    return values.moment(text)


@click.command()
@servers_options
@click.option(
    "--since",
    type=_moment,
    metavar="TIME",
    help="The start, such as 7d or 2026-11-01, in local time. [default: 30 days before the end]",
)
@click.option(
    "--until",
    type=_moment,
    metavar="TIME",
    help="The first moment not to count. [default: now]",
)
@click.option(
    "--by",
    type=click.Choice(["user", "namespace"]),
    default="user",
    show_default=True,
    help="What each line is for.",
)
@click.option(
    "--csv",
    "as_csv",
    is_flag=True,
    help="Print CSV for a spreadsheet, in UTF-8 with a byte order mark. The total goes to stderr. "
    "A name that looks like a formula, a number or a date gets an apostrophe in front.",
)
@json_option
def usage(
    servers: Servers,
    since: datetime | None,
    until: datetime | None,
    by: str,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Print the GPU-hours that each user or namespace has held, and how many were busy.

    The exit status is 1 if the total may lack stored hours, and 3 if no node answered.
    """
    if as_csv and as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    end = until or datetime.now().astimezone()
    start = since or (end - DEFAULT_PERIOD).astimezone()
    if start >= end:
        raise click.UsageError(f"--since must be before {'--until' if until else 'now'}.")
    if servers.is_one:
        with servers.client() as client:
            response = client.usage(since=start, until=until, by=by)
        answers = [Answer(servers.addresses[0], response.hostname, response)]
    else:
        answers = servers.ask_each(lambda client: client.usage(since=start, until=until, by=by))
    names = short_names({answer.address: answer.hostname for answer in answers})
    counted, is_partial = _distinct(answers, names)
    if as_json:
        _print_json(answers)
    elif counted:
        from gpustat_svc.cli.render import usage as render

        report = render.UsageReport(by, start, end, _added_up(list(counted.values())), counted)
        (render.print_csv if as_csv else render.print_table)(report)
    for answer in answers:
        name = names[answer.address]
        if answer.error:
            output.print_notice(
                f"The usage of {name} is missing. {output.format_error(answer.error)}"
            )
        for finding in answer.response.findings if answer.response else ():
            output.print_notice(f"Usage of {name} may be missing. {finding.message}")
            is_partial |= finding.code != Code.NO_READING  # Unobserved time has no hours to lack.
    exit_if_all_failed([answer.error for answer in answers])
    if is_partial or any(answer.error for answer in answers):
        raise click.exceptions.Exit(output.EXIT_NEGATIVE_ANSWER)


def _print_json(answers: Sequence[Answer[GetUsageResponse]]) -> None:
    for answer in answers:
        if len(answers) == 1 and answer.response:
            output.print_json(answer.response)
        else:
            output.print_node_json(answer.address, answer.response, answer.error)


def _distinct(
    answers: Sequence[Answer[GetUsageResponse]], names: dict[str, str]
) -> tuple[dict[str, GetUsageResponse], bool]:
    """Return the responses that have no GPU in common, by name, and whether they lack any GPU.

    A server may be given under two addresses, and a node may have two servers.
    """
    responses = {names[answer.address]: answer.response for answer in answers if answer.response}
    counted_by: dict[tuple[str, str], str] = {}
    lacks_gpus = False
    for name, response in sorted(responses.items(), key=lambda entry: -len(entry[1].uuids)):
        devices = [(response.hostname, uuid) for uuid in response.uuids]
        if other := next(filter(None, map(counted_by.get, devices)), None):
            output.print_notice(f"{name} is not in the total, because {other} has the same GPUs.")
            lacks_gpus |= not all(device in counted_by for device in devices)
            del responses[name]
        else:
            counted_by |= dict.fromkeys(devices, name)
    return responses, lacks_gpus


def _added_up(responses: Sequence[GetUsageResponse]) -> list[Usage]:
    """Return the sum for each name, the largest first."""
    sums: dict[str, Usage] = {}
    for part in (part for response in responses for part in response.usages):
        total = sums.setdefault(part.name, Usage(name=part.name))
        total.held_gpu_hours += part.held_gpu_hours
        total.busy_gpu_hours += part.busy_gpu_hours
        total.unmeasured_gpu_hours += part.unmeasured_gpu_hours
    return sorted(sums.values(), key=lambda total: (-total.held_gpu_hours, total.name))
