"""The `run` command, which waits for a lease and holds it while the user's command runs."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpustat_client import Client, GpuStatsError, Snapshot, Tls, UnavailableError
from gpustat_svc._base import identity
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.cli import values
from gpustat_svc.cli.client_options import client_options
from gpustat_svc.cli.options import demand_options, filter_options
from gpustat_svc.cli.output import CommandError, with_options
from gpustat_svc.cli.run.grant import JobRequest
from gpustat_svc.cli.run.job_view import FIELDS, LeasedJob
from gpustat_svc.cli.run.notices import NoticeHandler, notify
from gpustat_svc.cli.run.outages import StartDeadline
from gpustat_svc.cli.run.report import JobReport
from gpustat_svc.net import stderr
from gpustat_svc.v1.finding_pb2 import Finding

if TYPE_CHECKING:
    from gpustat_svc.cli.run.child import ChildProcess

EXIT_RUN_FAILED = 125
# A server that does not answer holds up the exit for at most this long.
LAST_SNAPSHOT_SECONDS = 2.0


class _RunCommand(click.Command):
    """A click command whose own failures, bad usage included, exit with status 125.

    The usual statuses 1 to 3 could not be told apart from those of the user's command.
    """

    def make_context(self, *arguments: Any, **details: Any) -> click.Context:
        with _errors_as_run_failure():
            return super().make_context(*arguments, **details)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_as_run_failure():
            return super().invoke(ctx)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@client_options
@filter_options
@demand_options
@click.option("--no-wait", is_flag=True, help="Fail instead of waiting if the demand does not fit.")
@click.option(
    "--wait-timeout",
    type=values.time_span,
    metavar="DURATION",
    help="Fail if the command cannot start within this time, such as 30m.",
)
@click.option(
    "--name",
    type=values.words,
    metavar="TEXT",
    help="What `queue` and `show` call this job.  [default: the command's name]",
)
@click.option(
    "--report", is_flag=True, help="At the end, print what the job used and who shared its GPUs."
)
@click.option(
    "--indices", is_flag=True, help="Give the GPUs as indices, for a program that takes no UUIDs."
)
@click.argument("command", nargs=-1, required=True)
def run(
    client: Client,
    no_wait: bool,
    wait_timeout: float | None,
    name: str | None,
    report: bool,
    indices: bool,
    command: tuple[str, ...],
    **demand: Any,
) -> None:
    """Wait for a lease, and run COMMAND with CUDA_VISIBLE_DEVICES set to the leased GPUs.

    The exit status is the command's, or 125 if `run` fails, 126 if the command cannot be run and
    127 if it is not found.
    """
    if sys.platform != "linux":
        raise click.UsageError("`run` works only on Linux, on the same host as the server.")
    if no_wait and wait_timeout:
        raise click.UsageError("Give either --no-wait or --wait-timeout.")
    if name and len(name) > identity.MAX_NAME_LENGTH:
        raise click.UsageError(
            f"--name is over the limit of {identity.MAX_NAME_LENGTH} characters."
        )
    from gpustat_svc.cli.run.child import ChildProcess  # This import works only on Linux.

    child = ChildProcess(command)
    child.forward_signals()
    logging.getLogger("gpustat_client").addHandler(NoticeHandler())
    _warn_of_untraced_container(command)
    name = name or Path(command[0]).name
    request = JobRequest(_connector(), name, identity.holder_name(name), demand, indices)
    deadline = StartDeadline(name, wait_timeout, no_wait=no_wait)
    try:
        grant = request.wait_for_grant(deadline)
        with grant.held:
            job = LeasedJob(request.holder, grant.lease, demand["memory_bytes"] or 0, time.time())
            job_report = JobReport(job, grant.poll_interval, deadline.elapsed_seconds)
            job_report.follow(client)
            stderr.writer().flush()  # Our lines should come before the command's own.
            status = child.run(grant.variables)
            job_report.end()
            has_failed = status and not child.was_ended_by_user(status)
            if report or has_failed:
                # A job usually dies of a fault or of a neighbour before the next poll shows it.
                job_report.add(_last_snapshot(request.connect, job))
            causes = job_report.possible_causes()
            last_lines = [*_survivor_lines(child), *(job_report.lines(name) if report else ())]
            # The user's signal may be seen only after the command has died of it.
            if causes and has_failed and not child.was_ended_by_user(status):
                last_lines.append(f"{name} failed with status {status}, perhaps because {causes}.")
        for line in last_lines:
            notify(line)
    finally:
        stderr.writer().flush()
    child.reraise_interrupt(status)
    raise click.exceptions.Exit(status)


def _survivor_lines(child: "ChildProcess") -> Iterator[str]:
    if survivors := child.survivors():
        names = short_list(f"{program} (PID {pid})" for pid, program in survivors.items())
        yield f"warning: the lease has ended, but these are still running: {names}."


def _last_snapshot(connect: Callable[[float], Client], job: LeasedJob) -> Snapshot:
    """Return a new snapshot of the job's devices, or else one that has only any outage."""
    try:
        with connect(LAST_SNAPSHOT_SECONDS) as client:
            return client.snapshot(devices=job.lease.uuids, fields=FIELDS, max_age=0)
    except UnavailableError as error:
        return Snapshot(error=Finding(code=error.code or ""))
    except (GpuStatsError, ValueError):
        return Snapshot()


def _connector() -> Callable[[float], Client]:
    """Return a function that opens a client like the command's own, but with another timeout."""
    options = click.get_current_context().params
    files = {name: options[f"tls_{name}"] for name in ("ca", "cert", "key", "server_name")}
    tls = Tls(**files) if any(files.values()) else None
    return lambda timeout: Client(options["server"][0], tls=tls, timeout=timeout)


def _warn_of_untraced_container(command: Sequence[str]) -> None:
    """Warn of a plain `docker run`, whose container is the engine's descendant and not ours."""
    program, *arguments = command[1:] if command[0] == "sudo" and command[1:] else command
    is_run = arguments[:1] == ["run"] or arguments[:2] == ["container", "run"]
    has_parent = any(argument.startswith("--cgroup-parent") for argument in arguments)
    if Path(program).name == "docker" and is_run and not has_parent:
        notify(
            "warning: without --cgroup-parent, the container's memory counts on top of the lease. "
            "See the recipe in docs/jobs.md."
        )


@contextmanager
def _errors_as_run_failure() -> Iterator[None]:
    """Turn usage errors and failed calls into a CommandError with status 125."""
    try:
        yield
    except click.ClickException as error:
        raise CommandError(error.format_message(), EXIT_RUN_FAILED) from error
    except CommandError as failure:
        if not isinstance(cause := failure.__cause__, GpuStatsError):
            raise
        message = with_options(str(failure))
        if cause.code == Code.NEVER_FITS and "CUDA_VISIBLE_DEVICES" in os.environ:
            message += " Only the GPUs in CUDA_VISIBLE_DEVICES were considered."
        raise CommandError(message, EXIT_RUN_FAILED) from cause
