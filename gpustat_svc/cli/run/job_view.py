"""Tells the job's use of a leased device from that of others, in one snapshot."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from gpustat_client import HeldLease
from gpustat_svc._base import proc
from gpustat_svc.agent.tenants.attribution.cgroups import launcher_of
from gpustat_svc.agent.tenants.attribution.owners import MAX_ANCESTORS
from gpustat_svc.model.tenants import devices_of, may_run_under, processes_on
from gpustat_svc.model.usage import owner_name, used_bytes
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Snapshot

# The paths within `Gpu` that a `DeviceView` needs. It also uses `missing`, which takes longer.
FIELDS = (
    *("memory", "unified_memory", "utilization.gpu_percent", "processes", "sharing"),
    *("mig_devices", "health.recent_xids", "health.conditions"),
)
# More used memory than the first of these without a listed process may be a hidden process's. Only
# more than the second is certain to be, because it may be a desktop's or the driver's own reserve.
MAYBE_HIDDEN_BYTES, SURELY_HIDDEN_BYTES = 256 << 20, 1280 << 20


@dataclass
class LeasedJob:
    """The user's command, by which it is found in snapshots."""

    holder: str
    lease: HeldLease
    leased_bytes: int  # On each device. This is 0 for whole devices.
    start_time: float  # In Unix time.
    # The driver can still list a process after it has left /proc.
    seen_pids: set[int] = field(default_factory=set)


class DeviceView:
    """One leased GPU or MIG device. It has no `tenant` of the job while the lease is lost."""

    def __init__(self, job: LeasedJob, gpu: Gpu, device: Gpu | MigDevice) -> None:
        self.gpu, self.device = gpu, device
        self.tenant = next(
            (t for t in device.sharing.tenants if t.lease_holder == job.holder), None
        )
        processes = processes_on(device, gpu)
        self.other_leases = [
            other for other in device.sharing.tenants if other.lease_holder not in ("", job.holder)
        ]
        self._are_listed = all(missing.field != "processes" for missing in gpu.missing)
        cached = gpu.unified_memory.file_cache_bytes
        self.unlisted_bytes = device.memory.used_bytes - cached - (used_bytes(processes) or 0)
        verdicts = [(process, _is_jobs(process, job)) for process in processes]
        self.own_processes = [process for process, is_own in verdicts if is_own]
        job.seen_pids.update(process.pid for process in self.own_processes)
        # If these explain all that the server counts toward the lease, no other that it could look
        # up is the job's.
        is_explained = self.tenant and self.used_bytes == (used_bytes(self.own_processes) or 0)
        self._foreign: list[Process] = []
        self._unidentified: list[Process] = []
        for process, is_own in verdicts:
            if is_own is False or (not is_own and is_explained and process.name):
                self._foreign.append(process)
            elif not is_own:
                self._unidentified.append(process)

    @property
    def used_bytes(self) -> int | None:
        """The job's memory, or None if that cannot be traced."""
        if self.tenant:
            return self.tenant.used_bytes if self.tenant.HasField("used_bytes") else None
        if self.own_processes:
            return used_bytes(self.own_processes)
        return None if self.has_unknown_users else 0

    @property
    def free_and_total_bytes(self) -> tuple[int, int]:
        """The device's memory, with file cache counted as free. Both are 0 if it is unknown."""
        memory, host = self.device.memory, self.gpu.unified_memory
        if memory.HasField("total_bytes"):
            return memory.free_bytes + host.file_cache_bytes, memory.total_bytes
        return host.available_bytes, host.total_bytes

    @property
    def device_percent(self) -> float | None:
        """The utilization of the whole device, whoever causes it."""
        if self.device is not self.gpu:
            activity = self.device.activity
            return activity.graphics_percent if activity.HasField("graphics_percent") else None
        utilization = self.gpu.utilization
        return utilization.gpu_percent if utilization.HasField("gpu_percent") else None

    @property
    def job_percent(self) -> float | None:
        """The job's own utilization, or None if that cannot be told from that of others.

        It is the device's while the job is alone there, and otherwise that of the job's processes.
        A MIG device has only the former, and only on Hopper or later.
        """
        if self._unidentified or not self._are_listed:
            return None
        if not self.own_processes:
            return 0 if self.used_bytes == 0 else None
        is_alone = not self._foreign and self.unlisted_bytes <= MAYBE_HIDDEN_BYTES
        if is_alone and (percent := self.device_percent) is not None:
            return percent
        if all(process.HasField("sm_percent") for process in self.own_processes):
            return min(100, sum(process.sm_percent for process in self.own_processes))
        return None

    @property
    def others(self) -> list[str]:
        """The names of the leases and processes that are known not to be the job's."""
        names = [lease.lease_holder for lease in self.other_leases]
        working = [process for process in self._foreign if not process.graphics_only]
        leased_use = sum(lease.used_bytes for lease in self.other_leases)
        # The processes that run under those leases would only name their holders again.
        if not leased_use or (used_bytes(working) or 0) > leased_use:
            names += map(describe_process, working)
        return names

    @property
    def has_unknown_users(self) -> bool:
        """Whether there may be others that cannot be named."""
        is_hidden = self.unlisted_bytes > SURELY_HIDDEN_BYTES
        return bool(self._unidentified) or is_hidden or not self._are_listed

    @property
    def intruders(self) -> list[Process]:
        return [process for process in self._foreign if process.intruder]

    @property
    def unleased(self) -> list[Process]:
        """The processes that are neither the job's, nor can be those of another lease."""
        return [
            process
            for process in self._foreign
            if not any(
                may_run_under(process, lease) and not 0 < lease.used_bytes < process.used_bytes
                for lease in self.other_leases
            )
        ]


def leased_devices(snapshot: Snapshot, job: LeasedJob) -> Iterator[tuple[Gpu, Gpu | MigDevice]]:
    for gpu in snapshot.gpus:
        yield from ((gpu, device) for device in devices_of(gpu) if device.uuid in job.lease.uuids)


def device_views(snapshot: Snapshot, job: LeasedJob) -> list[DeviceView]:
    """Return a view of each of the job's devices that the snapshot has read since the grant."""
    if snapshot.HasField("error"):
        return []
    is_later = snapshot.sample_time.ToNanoseconds() > job.start_time * 1e9
    views = (DeviceView(job, gpu, device) for gpu, device in leased_devices(snapshot, job))
    return [view for view in views if view.tenant or is_later]


def device_name(gpu: Gpu, device: Gpu | MigDevice) -> str:
    if isinstance(device, MigDevice):
        return f"GPU {gpu.index} (MIG {device.profile or device.uuid})"
    return f"GPU {gpu.index}"


def describe_process(process: Process) -> str:
    """Return words such as "python3 of alice (PID 4121)"."""
    who = f"{process.name} of {owner_name(process)}" if process.name else "a process"
    return f"{who} (PID {process.pid})"


def _is_jobs(process: Process, job: LeasedJob) -> bool | None:
    """Return whether a process is the job's, or None if that cannot be told from here."""
    if process.pid in job.seen_pids:
        return True
    # A start time is in whole seconds from a boot time that is in whole seconds too.
    if process.intruder or 0 < process.start_time.seconds < job.start_time - 2:
        return False
    # The server names a process only if the driver's PID is certain to be one of its namespace.
    if not (job.lease.attributed and process.name):
        return None
    own_pid, pid = os.getpid(), process.pid
    with suppress(OSError):
        if launcher_of(proc.read(f"/proc/{pid}/cgroup")) == own_pid:
            return True
    pids = lineage(pid)
    return own_pid in pids if {own_pid, 0} & set(pids) else None


def lineage(pid: int) -> list[int]:
    """Return a PID and those of its ancestors. The last is 0 if all could be found."""
    pids = [pid]
    while pids[-1] and len(pids) < MAX_ANCESTORS and (stat := proc.process_stat(pids[-1])):
        pids.append(stat.parent_pid)
    return pids
