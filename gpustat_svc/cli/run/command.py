"""Waits for a lease, and runs a command within it."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from gpustat_client import Client, GpuStatsError
from gpustat_svc.cli.fit import find_fit_after_grace
from gpustat_svc.cli.options import client_options, demand_options, filter_options
from gpustat_svc.cli.output import CommandError, format_error, print_notice
from gpustat_svc.cli.run import allowed_devices
from gpustat_svc.cli.run.child import ChildProcess
from gpustat_svc.common import identity, proc
from gpustat_svc.errors import Code
from gpustat_svc.text import short_list
from gpustat_svc.v1.capacity_pb2 import Waiting

EXIT_RUN_FAILED = 125


class _RunCommand(click.Command):
    """Every other status is the command's, so all failures of our own take one that it won't."""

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
@click.option("--no-wait", is_flag=True, help="Fail if there is no room now.")
@click.argument("command", nargs=-1, required=True)
def run(
    client: Client,
    selection: dict[str, Any],
    demand: dict[str, Any],
    no_wait: bool,
    command: tuple[str, ...],
) -> None:
    """Wait for room, lease it, and run COMMAND with CUDA_VISIBLE_DEVICES set to the GPUs granted.

    The exit status is the command's, or 125 if `run` fails, 126 if the command cannot be run and
    127 if it is not found.
    """
    if sys.platform != "linux":
        raise click.UsageError("`run` works on the server's own host, which is Linux.")
    child = ChildProcess(command)
    local = allowed_devices.read_locally(os.environ)
    child.forward_signals()
    config = client.config()
    if not config.server.boot_id or config.server.boot_id != proc.boot_id():
        raise click.UsageError(
            "The server is on another host, or this is a sandbox with a kernel of its own. "
            "Its GPUs may not be those that the command would get: ask a server that runs here."
        )
    if config.server.simulated:
        print_notice("The server is simulated, so the GPUs that it grants do not exist.")
    selection["devices"] = allowed_devices.narrowed(selection["devices"], local, client, config)
    if no_wait:
        find_fit_after_grace(client, **selection, **demand)
    logging.getLogger("gpustat_client").addHandler(_NoticeHandler())
    holder = identity.holder_name(command[0])
    with client.lease(
        **selection, **demand, holder=holder, wait=not no_wait, on_wait=_QueueProgress().show
    ) as lease:
        status = child.run({"CUDA_VISIBLE_DEVICES": ",".join(lease.uuids)})
    child.reraise_interrupt(status)
    raise click.exceptions.Exit(status)


class _QueueProgress:
    """Says why it waits, and again only when the place or the kind of reason changes."""

    def __init__(self) -> None:
        self._last_state: object = None

    def show(self, waiting: Waiting) -> None:
        state = (waiting.position, [verdict.code for verdict in waiting.verdicts])
        if state != self._last_state:
            self._last_state = state
            refusals = [verdict for verdict in waiting.verdicts if not verdict.fits]
            reasons = short_list(verdict.message.rstrip(".") for verdict in refusals)
            print_notice(f"waiting, number {waiting.position} in the queue. {reasons}.")


class _NoticeHandler(logging.Handler):
    """The client logs a lease's gaps, faults and loss. The command runs on regardless."""

    def emit(self, record: logging.LogRecord) -> None:
        print_notice(record.getMessage())


@contextmanager
def _errors_as_run_failure() -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        raise CommandError(error.format_message(), EXIT_RUN_FAILED) from error
    except GpuStatsError as error:
        limited = error.code == Code.NEVER_FITS and "CUDA_VISIBLE_DEVICES" in os.environ
        hint = " Only those in CUDA_VISIBLE_DEVICES were considered." * limited
        raise CommandError(format_error(error) + hint, EXIT_RUN_FAILED) from error
