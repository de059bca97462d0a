"""Process and user names from /proc, given only where a PID cannot be mistaken for another."""

import pwd
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpustat_svc.common import proc
from gpustat_svc.text import valid_unicode
from gpustat_svc.threads import Job, JobThread
from gpustat_svc.v1.snapshot_pb2 import (
    MISSING_REASON_DENIED,
    MISSING_REASON_FAILED,
    MISSING_REASON_TIMED_OUT,
    MISSING_REASON_UNSUPPORTED,
    Gpu,
    MissingReason,
)

# Short, because PIDs are reused and processes rename themselves.
LIFETIME = 5.0
# A user lookup can go to a directory server, which must not hold up GPU readings.
LOOKUP_TIMEOUT_SECONDS = 0.1


class _Name(NamedTuple):
    process: str = ""
    user: str = ""
    why_not: MissingReason.ValueType | None = None


_LATE = _Name(why_not=MISSING_REASON_TIMED_OUT)


class ProcessNames:
    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._known: dict[int, _Name] = {}
        self._expiry = 0.0
        self._thread = JobThread("names")
        self._job: Job[dict[int, _Name]] | None = None

    def fill(self, gpus: Iterable[Gpu]) -> None:
        gpus = [gpu for gpu in gpus if gpu.processes]
        self._learn({process.pid for gpu in gpus for process in gpu.processes})
        for gpu in gpus:
            why_not = None
            for process in gpu.processes:
                name = self._known.get(process.pid, _LATE)
                if name.why_not:
                    why_not = name.why_not
                else:
                    process.name, process.user = name.process, name.user
            if why_not:
                gpu.missing.add(field="processes.name", reason=why_not)
                gpu.missing.add(field="processes.user", reason=why_not)

    def _learn(self, pids: set[int]) -> None:
        if time.monotonic() > self._expiry:
            self._known = {}
            self._expiry = time.monotonic() + LIFETIME
        if self._job is None and (new := pids - self._known.keys()):
            self._job = self._thread.submit(lambda: self._look_up(new))
            self._job.wait(LOOKUP_TIMEOUT_SECONDS)
        if self._job and self._job.done():
            self._known.update(self._job.result())
            self._job = None

    def _look_up(self, pids: set[int]) -> dict[int, _Name]:
        users: dict[int, str] = {}
        return {pid: self._name(pid, users) for pid in pids}

    def _name(self, pid: int, users: dict[int, str]) -> _Name:
        if not proc.is_host_pid(pid):
            return _Name(why_not=MISSING_REASON_UNSUPPORTED)
        try:
            directory = f"{self._host_root}/proc/{pid}"
            name = proc.read(f"{directory}/comm").removesuffix("\n")
            uid = int(proc.read(f"{directory}/status").partition("\nUid:")[2].split()[0])
        except PermissionError:
            return _Name(why_not=MISSING_REASON_DENIED)
        except (OSError, IndexError, ValueError):
            return _Name(why_not=MISSING_REASON_FAILED)
        if uid not in users:
            users[uid] = self._user(uid)
        return _Name(name, users[uid])

    def _user(self, uid: int) -> str:
        """The host's name for this user, or the number where it has none."""
        try:
            if self._host_root == Path("/"):
                return valid_unicode(pwd.getpwuid(uid).pw_name)
            lines = proc.read(f"{self._host_root}/etc/passwd").splitlines()
        except (KeyError, OSError):
            return str(uid)
        accounts = (line.split(":") for line in lines if not line.startswith("#"))
        return next((a[0] for a in accounts if a[2:3] == [str(uid)]), str(uid))
