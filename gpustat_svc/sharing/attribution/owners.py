"""Whose each GPU process is: its pod or job, and the processes that it descends from."""

import asyncio
import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio

from gpustat_svc.common import proc
from gpustat_svc.hostfs.host import HostFiles
from gpustat_svc.sharing.attribution.cgroups import workload_of
from gpustat_svc.text import valid_unicode
from gpustat_svc.threads import JobThread
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.snapshot_pb2 import Workload

# Short, because PIDs are reused and orphans get new parents.
LIFETIME = 5.0
# How long a reading waits for a lookup, and how long a lease's owner does.
LOOKUP_TIMEOUT_SECONDS = 0.1
OWNER_TIMEOUT_SECONDS = 2.0
MAX_ANCESTORS = 64
# The kubelet names a directory here for each pod: NAMESPACE_NAME_UID. Nothing else links a UID
# to a name without the API server.
POD_LOGS = "/var/log/pods"

# Whatever can own a lease, such as ("process", PID, start time) or ("job", ID).
Owner = tuple[str | int, ...]
T = TypeVar("T")


class Attribution(NamedTuple):
    # The process itself, its ancestors, and its workload under each name that it has.
    owners: tuple[Owner, ...] = ()
    workload: Workload | None = None
    # All was found out, so that it surely belongs to no other pod or owner.
    certain: bool = False


_UNKNOWN = Attribution()


def owners_of(workload: Workload) -> Iterator[Owner]:
    """The most exact first."""
    if workload.pod_uid:
        yield "uid", workload.pod_uid
    if workload.pod_namespace and workload.pod_name:
        yield "pod", workload.pod_namespace, workload.pod_name
    if workload.slurm_job_id:
        yield "job", workload.slurm_job_id


class Attributor:
    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._proc = str(host_root / "proc")
        self.boot_id = proc.boot_id(host_root) or proc.boot_id()
        self._thread = JobThread("origins")
        self._known: dict[int, tuple[float, Attribution]] = {}  # Each with when it was looked up.
        self._job: asyncio.Future[dict[int, tuple[float, Attribution]]] | None = None

    def of(self, pid: int) -> Attribution:
        return known[1] if (known := self._known.get(pid)) else _UNKNOWN

    async def learn(self, pids: Collection[int]) -> None:
        """Look up these, and forget all others. A late answer serves a later reading."""
        now = time.monotonic()
        if not self._job and any(
            now - self._known.get(pid, (-LIFETIME,))[0] >= LIFETIME for pid in pids
        ):
            self._job = asyncio.wrap_future(self._thread.submit(lambda: self._look_up(pids)))
            await asyncio.wait([self._job], timeout=LOOKUP_TIMEOUT_SECONDS)
        if self._job and self._job.done():
            self._known, self._job = self._job.result(), None
        self._known = {
            pid: known
            for pid, known in self._known.items()
            if pid in pids and now - known[0] < 2 * LIFETIME
        }

    async def verify(self, process: ProcessRef) -> Attribution | None:
        """Its first owner is the process itself. None unless it surely is one of this host's."""
        here = (self.boot_id, proc.pid_namespace())
        if not all(here) or (process.boot_id, process.pid_namespace) != here:
            return None
        return await self._in_time(lambda: self._pin(process.pid))

    async def named(self, pod: Workload) -> Workload:
        """With its name, if it has started."""
        copied = copy.copy(pod)
        await self._in_time(lambda: self._name_pods([copied]))
        return copy.copy(copied)  # A late thread may still write to the first copy.

    async def _in_time(self, work: Callable[[], T]) -> T | None:
        with anyio.move_on_after(OWNER_TIMEOUT_SECONDS):
            return await asyncio.wrap_future(self._thread.submit(work))
        return None

    def _pin(self, pid: int) -> Attribution | None:
        found, own = _stat(self._proc, pid), _stat("/proc", pid)
        # They differ where the host's /proc is mounted into a PID namespace of our own.
        if not found or (own and own[0] != found[0]):
            return None
        workload = workload_of(self._cgroup(pid))
        self._name_pods([workload])
        return Attribution((found[0],), workload)

    def _look_up(self, pids: Collection[int]) -> dict[int, tuple[float, Attribution]]:
        now = time.monotonic()
        cgroups = {pid: self._cgroup(pid) for pid in pids}
        workloads = {pid: workload_of(text) for pid, text in cgroups.items() if text}
        self._name_pods(workloads.values())
        stats: dict[int, tuple[Owner, int] | None] = {}
        origins = {}
        for pid in pids:
            owners, workload = self._lineage(pid, stats), workloads.get(pid)
            nameless = workload is not None and bool(workload.pod_uid) and not workload.pod_name
            certain = pid in workloads and not nameless
            owners += owners_of(workload) if workload else ()
            origins[pid] = now, Attribution(tuple(owners), workload, certain)
        return origins

    def _cgroup(self, pid: int) -> str:
        try:
            return proc.read(f"{self._proc}/{pid}/cgroup") if proc.is_host_pid(pid) else ""
        except OSError:
            return ""

    def _name_pods(self, workloads: Iterable[Workload | None]) -> None:
        pods = [workload for workload in workloads if workload and workload.pod_uid]
        names = HostFiles(self._host_root).names_in(POD_LOGS) if pods else []
        parts = (
            (valid_unicode(name).split("_") for name in names) if isinstance(names, list) else ()
        )
        by_uid = {part[2]: part[:2] for part in parts if len(part) == 3}
        for pod in pods:
            pod.pod_namespace, pod.pod_name = by_uid.get(pod.pod_uid, ("", ""))

    def _lineage(self, pid: int, stats: dict[int, tuple[Owner, int] | None]) -> list[Owner]:
        lineage: list[Owner] = []
        while pid and len(lineage) < MAX_ANCESTORS:
            if pid not in stats:
                stats[pid] = _stat(self._proc, pid)
            if not (found := stats[pid]):
                break
            owner, pid = found
            lineage.append(owner)
        return lineage


def _stat(directory: str, pid: int) -> tuple[Owner, int] | None:
    """The process and its parent's PID. The start time tells it from others that had its PID."""
    try:
        # These follow its name, which is in brackets and may hold anything.
        fields = proc.read(f"{directory}/{pid}/stat").rpartition(")")[2].split()
        return ("process", pid, int(fields[19])), int(fields[1])
    except (OSError, IndexError, ValueError):
        return None
