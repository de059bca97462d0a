"""The options of `events`."""

from datetime import datetime, timedelta

import click
from click.core import ParameterSource

from gpustat_svc.cli import options, values
from gpustat_svc.cli.client_options import servers_options
from gpustat_svc.cli.events.listing import list_events
from gpustat_svc.cli.events.selection import EventSelection
from gpustat_svc.cli.servers import Servers
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING

DEFAULT_SPAN_HOURS = 24

_SEVERITIES = {"warning": SEVERITY_WARNING, "error": SEVERITY_ERROR}


# The command refuses extra arguments itself, because click would repeat a misplaced URL.
@click.command(context_settings={"allow_extra_args": True})
@servers_options
@click.option(
    "--since",
    type=values.moment,
    default=f"{DEFAULT_SPAN_HOURS}h",
    metavar="TIME",
    help="Start this long ago, such as 12h, or at a date such as 2026-11-01T09:30.  "
    f"[default: {DEFAULT_SPAN_HOURS}h before the end; with --follow, now]",
)
@click.option("--until", type=values.moment, metavar="TIME", help="End before this time.")
@click.option(
    "--severity",
    type=click.Choice(list(_SEVERITIES)),
    help="Only events that matter at least this much.  [default: all; with --webhook, warning]",
)
@click.option("--follow", is_flag=True, help="Print events as they happen, until stopped.")
@options.setting(
    "--webhook", metavar="URL", help="With --follow, post them to Slack or Mattermost too."
)
@options.devices_option
@options.json_option
def events(
    servers: Servers,
    since: datetime,
    until: datetime | None,
    severity: str | None,
    follow: bool,
    webhook: str | None,
    devices: list[str],
    as_json: bool,
) -> None:
    """Print what has happened: XIDs, health changes, outages, cordons, leases, ended processes."""
    if click.get_current_context().args:
        raise click.UsageError("Got an unexpected argument. `events` takes only options.")
    least = _SEVERITIES[severity] if severity else SEVERITY_INFO
    if follow:
        from gpustat_svc.cli.events.following import follow_events

        if until:
            raise click.UsageError("--follow has no end, so it cannot go with --until.")
        if webhook is not None and not severity:
            least = SEVERITY_WARNING
        start = since if _is_given("since") else None
        follow_events(servers, EventSelection(start, None, least, devices), as_json, webhook)
        return
    if _is_given("webhook"):
        raise click.UsageError("--webhook needs --follow.")
    if until and not _is_given("since"):
        since = until - timedelta(hours=DEFAULT_SPAN_HOURS)
    if until and until <= since:
        raise click.UsageError("--until must be later than --since.")
    list_events(servers, EventSelection(since, until, least, devices), as_json)


def _is_given(option: str) -> bool:
    """Return whether an option is on the command line."""
    return click.get_current_context().get_parameter_source(option) == ParameterSource.COMMANDLINE
