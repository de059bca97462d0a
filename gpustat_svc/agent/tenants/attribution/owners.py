"""Finds who each GPU process belongs to: its ancestors, and its pod or Slurm job."""

import asyncio
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpustat_svc._base import proc
from gpustat_svc._base.text import valid_unicode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.hostfiles.host import HostFiles
from gpustat_svc.agent.tenants.attribution.cgroups import launcher_of, workload_of
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.snapshot_pb2 import Workload

MAX_ANCESTORS = 64
# The kubelet makes a directory named NAMESPACE_NAME_UID here for each pod. Without the API server,
# nothing else links a pod's UID to its name. See BuildPodLogsDirectory in
# https://github.com/kubernetes/kubernetes/blob/master/pkg/kubelet/kuberuntime/helpers.go
POD_LOGS = "/var/log/pods"

# A key for something that can own a lease, such as ("process", PID, start time) or ("job", ID).
Owner = tuple[str | int, ...]
ReadStat = Callable[[int], proc.ProcessStat | None]
T = TypeVar("T")


class Attribution(NamedTuple):
    """Who a process belongs to."""

    # The process itself, its ancestors, and then its workload. The nearest comes first.
    owners: tuple[Owner, ...] = ()
    workload: Workload | None = None
    # Every lookup succeeded, so the process is known not to belong to any other workload.
    certain: bool = False
    is_pending: bool = False  # Its lookup has not ended yet.
    uid: int | None = None  # It is set only for the owner of a lease.

    @property
    def lacks_pod_name(self) -> bool:
        return bool(self.workload and self.workload.pod_uid and not self.workload.pod_name)


def owners_of(workload: Workload | None) -> tuple[Owner, ...]:
    """Return each key under which a workload can own a lease, the most exact first."""
    if not workload:
        return ()
    pod = ("pod", workload.pod_namespace, workload.pod_name)
    return tuple(filter(all, (("uid", workload.pod_uid), pod, ("job", workload.slurm_job_id))))


class Attributor:
    """Looks up attributions in the host's /proc, off the event loop."""

    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._proc = host_root / "proc"
        self.thread = JobThread("attribution")
        self.boot_id = proc.host_boot_id(host_root)

    async def verify(self, process: ProcessRef) -> Attribution | None:
        """Return a caller's process as an owner, or None unless it is certainly on this host."""
        local = (self.boot_id, proc.pid_namespace())
        if not all(local) or (process.boot_id, process.pid_namespace) != local:
            return None
        return await self._on_thread(lambda: self._look_up_caller(process.pid))

    async def with_pod_name(self, pod: Workload) -> Workload:
        """Return a copy of a pod's workload that has its name too, if the pod has started."""
        named = copy.copy(pod)
        await self._on_thread(lambda: self._add_pod_names([named]))
        return named

    def look_up(self, pids: Collection[int], stat: ReadStat) -> dict[int, Attribution]:
        """Return the attribution of each process. This blocks, so it must run on `thread`."""
        cgroups = {pid: text for pid in pids if (text := self._cgroup_file(pid))}
        workloads = {pid: workload_of(text) for pid, text in cgroups.items()}
        self._add_pod_names(workloads.values())
        attributions = {}
        for pid in pids:
            workload = workloads.get(pid)
            ancestors = list(ancestry(pid, stat))
            # A container's parent is its engine, but its cgroup can name who has launched it. A
            # process that has that PID now, but is younger than the container, is somebody else.
            launchers = list(ancestry(launcher_of(cgroups.get(pid, "")) or 0, stat))
            if launchers and ancestors and int(launchers[0][2]) <= int(ancestors[0][2]):
                ancestors = [*(each for each in ancestors if each not in launchers), *launchers]
            found = Attribution((*ancestors, *owners_of(workload)), workload)
            attributions[pid] = found._replace(
                certain=pid in workloads and not found.lacks_pod_name
            )
        return attributions

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.thread.submit(work))

    def _look_up_caller(self, pid: int) -> Attribution | None:
        on_host, local = proc.process_stat(pid, self._proc), proc.process_stat(pid)
        # The two differ if the host's /proc is mounted into a container with its own PID namespace.
        if not on_host or (local and local.start_ticks != on_host.start_ticks):
            return None
        workload = workload_of(self._cgroup_file(pid))
        self._add_pod_names([workload])
        return Attribution((_process_owner(pid, on_host),), workload, uid=self._uid(pid))

    def _uid(self, pid: int) -> int | None:
        try:
            return proc.real_uid(pid, self._proc)
        except (OSError, IndexError, ValueError):
            return None

    def _cgroup_file(self, pid: int) -> str:
        """Return the text of a process's cgroup file, or "" if it cannot be read or trusted."""
        try:
            return proc.read(self._proc / f"{pid}/cgroup") if proc.is_host_pid(pid) else ""
        except OSError:
            return ""

    def _add_pod_names(self, workloads: Iterable[Workload | None]) -> None:
        if not (pods := [workload for workload in workloads if workload and workload.pod_uid]):
            return
        listing = HostFiles(self._host_root).names_in(POD_LOGS)
        directories = listing if isinstance(listing, list) else []
        split = (valid_unicode(directory).split("_") for directory in directories)
        names_by_uid = {parts[2]: parts[:2] for parts in split if len(parts) == 3}
        for pod in pods:
            pod.pod_namespace, pod.pod_name = names_by_uid.get(pod.pod_uid, ("", ""))


def ancestry(pid: int, stat: ReadStat) -> Iterator[Owner]:
    """Yield a process, its parent, and so on."""
    for _ in range(MAX_ANCESTORS):
        if not pid or not (found := stat(pid)):
            return
        yield _process_owner(pid, found)
        pid = found.parent_pid


def _process_owner(pid: int, stat: proc.ProcessStat) -> Owner:
    # The start time tells apart processes that had the same PID.
    return "process", pid, stat.start_ticks
