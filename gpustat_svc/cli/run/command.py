"""The `run` command, which waits for a lease and holds it while the user's command runs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from gpustat_client import Client, GpuStatsError
from gpustat_client._allowed_devices import narrow_selectors
from gpustat_svc._base import identity, proc
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.cli import values
from gpustat_svc.cli.client_options import client_options
from gpustat_svc.cli.fit import find_fit_after_grace
from gpustat_svc.cli.options import demand_options, filter_options
from gpustat_svc.cli.output import CommandError, notice, print_notice, with_options
from gpustat_svc.net import stderr
from gpustat_svc.v1.capacity_pb2 import Waiting

EXIT_RUN_FAILED = 125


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
    help="Fail if there is no room within this time, such as 30m.",
)
@click.option(
    "--name",
    type=values.words,
    metavar="TEXT",
    help="What `queue` and `show` call this job.  [default: the command's name]",
)
@click.argument("command", nargs=-1, required=True)
def run(
    client: Client,
    no_wait: bool,
    wait_timeout: float | None,
    name: str | None,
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
    config = client.config()
    if not config.server.boot_id or config.server.boot_id != proc.boot_id():
        raise click.UsageError(
            "The server is on another host, or this is a sandbox with its own kernel, so the "
            "command might not get the GPUs that were leased. Use a server that runs here."
        )
    if config.server.simulated:
        print_notice("The server is simulated, so the GPUs that it grants do not exist.")
    demand["devices"] = narrow_selectors(demand["devices"], client, config)
    if no_wait:
        # A server that has just started would refuse the lease even if its GPUs are free.
        find_fit_after_grace(client, **demand)
    logging.getLogger("gpustat_client").addHandler(_NoticeHandler())
    labels = _device_labels(client) if os.isatty(2) else None
    holder, wait = identity.holder_name(name or Path(command[0]).name), wait_timeout or not no_wait
    try:
        with client.lease(
            **demand, holder=holder, wait=wait, on_wait=_QueueProgress().show
        ) as lease:
            if labels is not None:
                _notify(f"running on {', '.join(labels.get(uuid, uuid) for uuid in lease.uuids)}.")
            stderr.writer().flush()  # Our lines should come before the command's own.
            status = child.run({"CUDA_VISIBLE_DEVICES": ",".join(lease.uuids)})
            if survivors := child.survivors():
                names = short_list(f"{program} (PID {pid})" for pid, program in survivors.items())
                _notify(f"warning: the lease has ended, but these are still running: {names}.")
    finally:
        stderr.writer().flush()
    child.reraise_interrupt(status)
    raise click.exceptions.Exit(status)


def _device_labels(client: Client) -> dict[str, str]:
    """Return words such as "GPU 3 (NVIDIA H100)" for each device, by UUID."""
    labels = {}
    for gpu in client.snapshot(fields=["name", "mig_devices"]).gpus:
        labels[gpu.uuid] = f"GPU {gpu.index} ({gpu.name or gpu.uuid})"
        labels |= {d.uuid: f"GPU {gpu.index} (MIG {d.profile or d.uuid})" for d in gpu.mig_devices}
    return labels


def _notify(message: str) -> None:
    """Print a notice without waiting for stderr, which must not hold up the lease."""
    stderr.writer().write_line(notice(with_options(message)))


class _QueueProgress:
    """Prints why `run` is waiting, whenever its queue position or a verdict's code changes."""

    _last_state: object = None

    def show(self, waiting: Waiting) -> None:
        state = (waiting.position, [verdict.code for verdict in waiting.verdicts])
        if state != self._last_state:
            self._last_state = state
            reasons = short_list(v.message.rstrip(".") for v in waiting.verdicts if not v.fits)
            _notify(f"waiting, number {waiting.position} in the queue. {reasons}.")


class _NoticeHandler(logging.Handler):
    """Prints what the client logs about the lease: disconnections, GPU faults and its loss.

    None of these events stops the user's command.
    """

    def emit(self, record: logging.LogRecord) -> None:
        _notify(record.getMessage())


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
