"""The commands that write to the state database: `cordon`, `uncordon` and `clear-faults`.

They need no server. Every server that uses the directory notices the change by itself.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import click

from gpustat_svc._base import identity
from gpustat_svc._base.errors import ConditionCode, EventCode
from gpustat_svc._base.text import printable, valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store.location import used_directories
from gpustat_svc.agent.store.locks import has_server
from gpustat_svc.agent.store.records import Change, Cordon, Operation, Record, Records
from gpustat_svc.cli import values
from gpustat_svc.cli.cleared_log import ClearedLog
from gpustat_svc.cli.known_gpus import KnownDevices, NamedDevice
from gpustat_svc.cli.options import setting, state_dir_option
from gpustat_svc.cli.output import print_line, print_notice
from gpustat_svc.v1.events_pb2 import EVENT_KIND_CORDON, EVENT_KIND_HEALTH, Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO
from gpustat_svc.v1.snapshot_pb2 import Gpu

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
_host_root = setting(
    "--host-root",
    type=values.directory,
    metavar="DIR",
    help="Where the host's / is mounted, as for `serve`.",
)


class _Outcome(NamedTuple):
    """A command's changes to one GPU or PCI address. Its event is stored only if there are any."""

    gpu: Gpu | None
    changes: list[Change]
    event: Event
    hostname: str = ""  # This is set if the event is the node's and not the GPU's.


@click.command()
@_devices
@click.option("--reason", default="", metavar="TEXT", help="Why. Everyone who asks will see it.")
@state_dir_option
@_host_root
def cordon(devices: list[str], reason: str, state_dir: Path | None, host_root: Path | None) -> None:
    """Keep new work off these GPUs, until `uncordon`. Running work goes on.

    Name each GPU by its index in `show`, its UUID or its PCI bus ID.
    """
    if len(reason) > MAX_REASON_LENGTH:
        limit = f"the limit is {MAX_REASON_LENGTH}"
        raise click.UsageError(f"--reason has {len(reason)} characters; {limit}.")

    def decide(known: KnownDevices, _records: Records) -> Iterator[_Outcome]:
        for gpu in known.find_gpus(devices):
            record = Cordon(gpu.uuid, time.time_ns(), _user(), valid_unicode(reason).strip())
            event = Event(kind=EVENT_KIND_CORDON, code=EventCode.CORDONED, message=record.message)
            yield _Outcome(gpu, [Change(Operation.PUT, record)], event)

    _apply(state_dir, host_root, decide)


@click.command()
@_devices
@state_dir_option
@_host_root
def uncordon(devices: list[str], state_dir: Path | None, host_root: Path | None) -> None:
    """Let cordoned GPUs take work again."""

    def decide(known: KnownDevices, records: Records) -> Iterator[_Outcome]:
        for gpu in known.find_gpus(devices):
            if record := records.cordons.get(gpu.uuid):
                message = f"Uncordoned by {_user()}."
                event = Event(kind=EVENT_KIND_CORDON, code=EventCode.UNCORDONED, message=message)
                yield _Outcome(gpu, [Change(Operation.DELETE, record)], event)
            else:
                yield _Outcome(gpu, [], Event(message="It is not cordoned."))

    _apply(state_dir, host_root, decide)


@click.command("clear-faults")
@_devices
@state_dir_option
@_host_root
@setting(
    "--kernel-log",
    type=values.path,
    metavar="PATH",
    help="The server's kernel log. Faults in lines that it has not read are cleared too.  "
    "[default: /dev/kmsg, if it can be read]",
)
def clear_faults(
    devices: list[str], state_dir: Path | None, host_root: Path | None, kernel_log: Path | None
) -> None:
    """Forget these GPUs' stored faults, such as fatal XIDs. Use it once they are repaired.

    A PCI bus ID also names the node's faults at that address, such as those of an NVSwitch. A
    missing GPU is forgotten, and can be named by its old index if no GPU has that now.

    A cordon stays, and so does any fault that the driver still reports.
    """

    def decide(known: KnownDevices, records: Records) -> Iterator[_Outcome]:
        log = ClearedLog(kernel_log, host_root, records, known)
        for device in known.find_devices(devices, log.addresses()):
            yield from _clear(device, records, log, known.hostname)

    _apply(state_dir, host_root, decide)


def _clear(
    device: NamedDevice, records: Records, log: ClearedLog, hostname: str
) -> Iterator[_Outcome]:
    """Clear what is stored of a device, and what would be if a server had read the whole log."""

    def cleared(
        codes: Iterable[str], stored: Iterable[Record], message: str, hostname: str = ""
    ) -> _Outcome:
        changes = [Change(Operation.DELETE, record) for record in stored]
        changes += [Change(Operation.PUT, cursor) for cursor in log.cursors(device, codes)]
        event = Event(kind=EVENT_KIND_HEALTH, code=EventCode.FAULTS_CLEARED, message=message)
        return _Outcome(device.gpu, changes, event, hostname)

    faults = records.faults(device.gpu.uuid) if device.gpu else {}
    gpu_codes, node_codes = list(faults), [fault.code for fault in device.node_faults]
    node_codes += [ConditionCode.GPU_MISSING.value] if device.missing_gpus else []
    unread = [code for code in log.unread_codes(device) if code not in (*gpu_codes, *node_codes)]
    (gpu_codes if device.gpu else node_codes).extend(unread)
    if gpu_codes:
        yield cleared(gpu_codes, faults.values(), f"{_user()} cleared {', '.join(gpu_codes)}.")
    if node_codes:
        codes = list(dict.fromkeys(node_codes))
        stored: list[Record] = [*device.node_faults, *device.missing_gpus]
        yield cleared(codes, stored, _describe_clearing(device, codes), hostname)
    if not (gpu_codes or node_codes):
        where = "" if device.gpu else f" at {device.address}"
        yield _Outcome(device.gpu, [], Event(message=f"It has no stored faults{where}."), hostname)


def _describe_clearing(device: NamedDevice, codes: Iterable[str]) -> str:
    """Return the message of the node's event. It has no UUID, since the GPU may be a hidden one."""
    if device.missing_gpus and not device.node_faults:
        # Servers that hide GPUs know by this code to leave the event out.
        outcome = f"so it will not be {ConditionCode.GPU_MISSING}"
        return f"{_user()} cleared the record of the GPU at {device.address}, {outcome}."
    effect = " The GPU that was there is forgotten." if device.missing_gpus else ""
    return f"{_user()} cleared {', '.join(codes)} at {device.address}.{effect}"


def _apply(
    state_dir: Path | None,
    host_root: Path | None,
    decide: Callable[[KnownDevices, Records], Iterable[_Outcome]],
) -> None:
    """Change all the named devices in one transaction, and then print what was done to each."""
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
        known = KnownDevices(records, directory, host_root)
        changes, rows, lines = [], [], []
        for gpu, own_changes, event, hostname in decide(known, records):
            if gpu and not hostname:
                event.uuid, event.index = gpu.uuid, gpu.index
            event.severity = SEVERITY_INFO
            event.event_time.FromNanoseconds(now := time.time_ns())
            changes += own_changes
            rows += [row_of(event, now, hostname)] if own_changes else []
            subject = f"GPU {gpu.index} ({gpu.uuid})" if gpu else f"Node {hostname}"
            lines.append(printable(f"{subject}: {event.message}"))
        if changes:
            database.write(changes, rows)
    except StateError as error:
        raise click.ClickException(str(error)) from error
    print_line("\n".join(lines))
    if not (records.gpus or records.has_faults):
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
