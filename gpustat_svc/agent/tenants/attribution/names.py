"""Looks up the name, user and start time of each GPU process in the host's /proc."""

import functools
import os
import pwd
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import valid_unicode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.tenants.attribution.lookup_cache import LookupCache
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


class _Names(NamedTuple):
    process: str = ""
    user: str = ""
    start_time: int | None = None
    missing_reason: pb.MissingReason.ValueType | None = None


class ProcessNames:
    """Adds names to processes, but only where a PID cannot be mistaken for another process's."""

    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        pending = _Names(missing_reason=pb.MISSING_REASON_TIMED_OUT)
        # A user lookup can hang on a directory server, so this shares its thread with nothing.
        self._cache = LookupCache(JobThread("names"), self._look_up, pending)

    async def fill(self, gpus: Sequence[pb.Gpu]) -> None:
        """Set each process's name, user and start time, or list those fields as missing."""
        by_pid = await self._cache.get({process.pid for gpu in gpus for process in gpu.processes})
        for gpu in gpus:
            reason = None
            for process in gpu.processes:
                if (names := by_pid[process.pid]).missing_reason:
                    reason = names.missing_reason
                else:
                    process.name, process.user = names.process, names.user
                if names.start_time is not None:
                    process.start_time.seconds = names.start_time
            if reason:
                gpu.missing.add(field="processes.name", reason=reason)
                gpu.missing.add(field="processes.user", reason=reason)
            if not all(process.HasField("start_time") for process in gpu.processes):
                reason = reason or pb.MISSING_REASON_FAILED
                gpu.missing.add(field="processes.start_time", reason=reason)

    def _look_up(self, pids: Collection[int]) -> dict[int, _Names]:
        user_name = functools.cache(self._user_name)
        boot_time = proc.boot_time(self._host_root / "proc")
        return {pid: self._names(pid, user_name, boot_time) for pid in pids}

    def _names(self, pid: int, user_name: Callable[[int], str], boot_time: int | None) -> _Names:
        if not proc.is_host_pid(pid):
            return _Names(missing_reason=pb.MISSING_REASON_UNSUPPORTED)
        directory = self._host_root / f"proc/{pid}"
        try:
            name = proc.read(directory / "comm").removesuffix("\n")
            uid = int(proc.read(directory / "status").partition("\nUid:")[2].split()[0])
        except PermissionError:
            return _Names(missing_reason=pb.MISSING_REASON_DENIED)
        except (OSError, IndexError, ValueError):
            return _Names(missing_reason=pb.MISSING_REASON_FAILED)
        if boot_time is None or not (stat := proc.process_stat(pid, directory.parent)):
            return _Names(name, user_name(uid))
        uptime = stat.start_ticks // os.sysconf("SC_CLK_TCK")
        return _Names(name, user_name(uid), boot_time + uptime)

    def _user_name(self, uid: int) -> str:
        """Return the host's name for a user, or the number if it has none."""
        try:
            if self._host_root == Path("/"):
                return valid_unicode(pwd.getpwuid(uid).pw_name)
            lines = proc.read(self._host_root / "etc/passwd").splitlines()
        except (KeyError, OSError):
            return str(uid)
        accounts = (line.split(":") for line in lines if not line.startswith("#"))
        return next((fields[0] for fields in accounts if fields[2:3] == [str(uid)]), str(uid))
