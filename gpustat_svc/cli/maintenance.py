"""The commands that write to the state database: `cordon`, `uncordon` and `clear-faults`.

They need no server. Every server that uses the directory notices the change by itself.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from gpustat_svc._base import identity
from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import printable, valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store.location import has_server, used_directories
from gpustat_svc.agent.store.records import Change, Cordon, Operation, Records
from gpustat_svc.cli import values
from gpustat_svc.cli.known_gpus import find_gpus
from gpustat_svc.cli.options import state_dir_option
from gpustat_svc.cli.output import print_line, print_notice
from gpustat_svc.v1.events_pb2 import EVENT_KIND_CORDON, EVENT_KIND_HEALTH, Event

MAX_REASON_LENGTH = 500
_SERVERS_OPTION = "the --state-dir that `gpustat-svc config` shows"

_devices = click.argument(
    "devices",
    nargs=-1,
    required=True,
    type=values.devices,
    callback=values.flatten,
    metavar="DEVICE...",
)


class _Outcome(NamedTuple):
    """A command's changes to one GPU, and its event, which is stored only if there are changes."""

    changes: list[Change]
    event: Event


@click.command()
@_devices
@click.option("--reason", default="", metavar="TEXT", help="Why. Everyone who asks will see it.")
@state_dir_option
def cordon(devices: list[str], reason: str, state_dir: Path | None) -> None:
    """Keep new work off these GPUs, until `uncordon`. Running work goes on.

    Name each GPU by its index in `show`, its UUID or its PCI bus ID.
    """
    if len(reason) > MAX_REASON_LENGTH:
        limit = f"the limit is {MAX_REASON_LENGTH}"
        raise click.UsageError(f"--reason has {len(reason)} characters; {limit}.")

    def decide(uuid: str, _records: Records) -> _Outcome:
        record = Cordon(uuid, time.time_ns(), _user(), valid_unicode(reason).strip())
        event = Event(kind=EVENT_KIND_CORDON, code=EventCode.CORDONED, message=record.message)
        return _Outcome([Change(Operation.PUT, record)], event)

    _apply(devices, state_dir, decide)


@click.command()
@_devices
@state_dir_option
def uncordon(devices: list[str], state_dir: Path | None) -> None:
    """Let cordoned GPUs take work again."""

    def decide(uuid: str, records: Records) -> _Outcome:
        if not (record := records.cordons.get(uuid)):
            return _Outcome([], Event(message="It is not cordoned."))
        message = f"Uncordoned by {_user()}."
        event = Event(kind=EVENT_KIND_CORDON, code=EventCode.UNCORDONED, message=message)
        return _Outcome([Change(Operation.DELETE, record)], event)

    _apply(devices, state_dir, decide)


@click.command("clear-faults")
@_devices
@state_dir_option
def clear_faults(devices: list[str], state_dir: Path | None) -> None:
    """Forget these GPUs' stored faults, such as fatal XIDs. Use it once they are repaired.

    A cordon stays, and so does any fault that the driver still reports.
    """

    def decide(uuid: str, records: Records) -> _Outcome:
        if not (faults := records.faults(uuid)):
            return _Outcome([], Event(message="It has no stored faults."))
        message = f"{_user()} cleared {', '.join(faults)}."
        event = Event(kind=EVENT_KIND_HEALTH, code=EventCode.FAULTS_CLEARED, message=message)
        return _Outcome([Change(Operation.DELETE, fault) for fault in faults.values()], event)

    _apply(devices, state_dir, decide)


def _apply(
    selectors: list[str], state_dir: Path | None, decide: Callable[[str, Records], _Outcome]
) -> None:
    """Change all the named GPUs in one transaction, and then print what was done to each."""
    # The import is here so that the commands which only query a server never load SQLite.
    from gpustat_svc.agent.store.database import StateDatabase, StateError
    from gpustat_svc.agent.store.event_table import row_of

    is_given = bool(state_dir or os.environ.get("STATE_DIRECTORY"))
    database = StateDatabase(state_dir or _only_used_directory(), Clock())
    directory = database.path.parent
    try:
        database_id, records = database.load()
        # No server would see a cordon in a state directory that only this command has used.
        if not (database_id or is_given):
            raise click.UsageError(f"No server has used {directory}. Give {_SERVERS_OPTION}.")
        gpus = find_gpus(selectors, records)
        changes, rows, lines = [], [], []
        for gpu in gpus:
            own_changes, event = decide(gpu.uuid, records)
            event.uuid, event.index = gpu.uuid, gpu.index
            event.event_time.FromNanoseconds(now := time.time_ns())
            changes += own_changes
            rows += [row_of(event, writer=now)] if own_changes else []
            lines.append(printable(f"GPU {gpu.index} ({gpu.uuid}): {event.message}"))
        if changes:
            database.write(changes, rows)
    except StateError as error:
        raise click.ClickException(str(error)) from error
    print_line("\n".join(lines))
    if not records.gpus:
        print_notice(f"No server has used {directory} yet. Check the --state-dir.")
    elif not (is_given or has_server(directory)):
        print_notice(
            f"No running server was found for {directory}. If one is running, check that this is "
            f"{_SERVERS_OPTION}."
        )


def _only_used_directory() -> Path:
    """Return the state directory for a command that is given none. Raises UsageError."""
    directory, *others = used_directories(os.environ)
    if not others:
        return directory
    both = f"{directory} and {others[0]}"
    if has_server(directory):
        cause = f"Servers are running with both {both}"
    elif os.access(others[0], os.R_OK | os.X_OK):
        cause = f"Both {both} have been used, and no running server was found for either"
    else:
        cause = f"No running server was found for {directory}, and you may not read {others[0]}"
    raise click.UsageError(f"{cause}. Give {_SERVERS_OPTION}.")


def _user() -> str:
    """Return the person who runs this command, even if that is through sudo."""
    return valid_unicode(os.environ.get("SUDO_USER") or identity.user_name())
