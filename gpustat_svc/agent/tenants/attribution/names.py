"""Looks up the name, user and start time of each GPU process in the host's /proc."""

import os
import pwd
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.model.findings import warning
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.finding_pb2 import Finding


def check_identified(gpus: Sequence[pb.Gpu]) -> Iterator[Finding]:
    """Yield a finding if this process's PID namespace keeps every GPU process from being named."""
    reasons = {m.reason for gpu in gpus for m in gpu.missing if m.field == "processes.name"}
    any_named = any(process.name for gpu in gpus for process in gpu.processes)
    is_nested = proc.pid_namespace() != proc.HOST_PID_NAMESPACE
    if is_nested and not any_named and reasons - {pb.MISSING_REASON_TIMED_OUT}:
        message = (
            "No GPU process has a name, user or pod, because the server is not in the kernel's "
            "first PID namespace, and so cannot tell which process a PID from the driver means."
        )
        fix = (
            "Run it with the host's PIDs (--pid=host, or hostPID). If the node is itself a "
            "container, as under kind, mount the real host's / and name it with --host-root."
        )
        yield warning(Code.PROCESSES_UNIDENTIFIED, "PID namespace", message, fix)


class ProcessNames(NamedTuple):
    """A process's name, user and start time, or the reason why they are missing."""

    name: str = ""
    uid: int = -1
    start_time: int | None = None  # In Unix time.
    missing_reason: pb.MissingReason.ValueType | None = None


def read(
    directory: Path, pid: int, stat: proc.ProcessStat | None, boot_time: int | None
) -> ProcessNames:
    """Return a process's names, but only if its PID cannot be mistaken for another process's."""
    if not proc.is_host_pid(pid):
        return ProcessNames(missing_reason=pb.MISSING_REASON_UNSUPPORTED)
    try:
        name = proc.read(directory / f"{pid}/comm").removesuffix("\n")
        uid = proc.real_uid(pid, directory)
    except PermissionError:
        return ProcessNames(missing_reason=pb.MISSING_REASON_DENIED)
    except (OSError, IndexError, ValueError):
        return ProcessNames(missing_reason=pb.MISSING_REASON_FAILED)
    if boot_time is None or not stat:
        return ProcessNames(name, uid)
    return ProcessNames(name, uid, boot_time + stat.start_ticks // os.sysconf("SC_CLK_TCK"))


def user_names(host_root: Path, uids: Collection[int]) -> dict[int, str]:
    """Return the host's name for each user, or the number of one who has none."""
    return {uid: _user_name(host_root, uid) for uid in uids}


def _user_name(host_root: Path, uid: int) -> str:
    try:
        if host_root == Path("/"):
            return valid_unicode(pwd.getpwuid(uid).pw_name)
        lines = proc.read(host_root / "etc/passwd").splitlines()
    except (KeyError, OSError):
        return str(uid)
    accounts = (line.split(":") for line in lines if not line.startswith("#"))
    return next((fields[0] for fields in accounts if fields[2:3] == [str(uid)]), str(uid))
