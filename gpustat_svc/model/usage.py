"""Answers a lab's questions about snapshots: which GPUs are free, and who holds the others."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpustat_svc.model.devices import memory_groups
from gpustat_svc.model.tenants import leases_of, may_run_under, own_tenants
from gpustat_svc.v1.snapshot_pb2 import Gpu, Memory, MigDevice, Process, Snapshot, Tenant, Workload

# Most jobs pause for a while, so overviews call a process or a lease idle only after this long.
IDLE_AFTER_SECONDS = 300
_UNKNOWN_OWNER = "unknown"


class Holding(NamedTuple):
    """Memory that somebody holds on one GPU. Every total is a plain sum of these."""

    owner: str
    workload: str
    size: int | None  # In bytes, if that is known.
    is_idle: bool


def holdings(gpu: Gpu, snapshot: Snapshot) -> list[Holding]:
    """Return the memory of each process, and the part of each lease that its processes leave.

    So a lease and the processes under it add up to the greater of the two.
    """
    result = [_holding(process, snapshot, _size(process)) for process in gpu.processes]
    if not any(leases_of(gpu)):
        return result
    outside = {position: held.size for position, held in enumerate(result) if held.size}
    for lease, size, devices in _sized_leases(gpu):
        is_traced = lease.HasField("used_bytes") and not lease.whole_device
        parts = _take(outside, lease.used_bytes if is_traced else size or 0, lease, devices, gpu)
        for position, part in parts.items():
            if (held := result[position]).owner == _UNKNOWN_OWNER:
                # The lease's owner says more than "unknown" does.
                result[position] = held._replace(size=outside.get(position, 0))
                result.append(_holding(lease, snapshot, part)._replace(is_idle=held.is_idle))
        used = max(sum(parts.values()), lease.used_bytes)
        result.append(_holding(lease, snapshot, None if size is None else max(0, size - used)))
    return [held for held in result if held.size != 0 or held.owner != _UNKNOWN_OWNER]


def _take(
    outside: dict[int, int], limit: int, lease: Tenant, devices: Sequence[Gpu | MigDevice], gpu: Gpu
) -> dict[int, int]:
    """Return up to `limit` bytes of the processes that may run under a lease, by their positions.

    `outside` has the bytes of each process that are under no lease yet, and loses those returned.
    """
    parts = {}
    for position, left in list(outside.items()) if limit else ():
        process = gpu.processes[position]
        is_there = any(device is gpu or device.uuid == process.mig_uuid for device in devices)
        if limit and is_there and may_run_under(process, lease):
            parts[position] = part = min(left, limit)
            limit -= part
            outside[position] -= part
            if part == left:
                del outside[position]
    return parts


def _sized_leases(gpu: Gpu) -> Iterator[tuple[Tenant, int | None, Sequence[Gpu | MigDevice]]]:
    """Yield each lease with its size and the devices that share its memory.

    Those whose use is known come first, so that the others cannot take their processes.
    """
    for devices in memory_groups(gpu):
        memory = memory_of(devices[0])
        device_bytes = memory.total_bytes if memory.HasField("total_bytes") else None
        leases = [t for device in devices for t in own_tenants(device, gpu) if t.lease_holder]
        for lease in sorted(leases, key=lambda lease: not lease.HasField("used_bytes")):
            yield lease, device_bytes if lease.whole_device else lease.leased_bytes, devices
            if lease.whole_device:  # Several MIG devices can share this memory.
                device_bytes = device_bytes and 0


def _holding(item: Process | Tenant, snapshot: Snapshot, size: int | None) -> Holding:
    is_idle = (idle_seconds(item, snapshot) or 0) >= IDLE_AFTER_SECONDS
    return Holding(owner_name(item), workload_name(item.workload), size, is_idle)


def _size(process: Process) -> int | None:
    return process.used_bytes if process.HasField("used_bytes") else None


def total_bytes(sizes: Iterable[int | None]) -> int | None:
    """Return the sum of those sizes that are known, or None if none is."""
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def used_bytes(processes: Iterable[Process]) -> int | None:
    """Return the memory of those processes whose memory is known, or None if none's is."""
    return total_bytes(map(_size, processes))


def uses_host_memory(device: Gpu | MigDevice) -> bool:
    """Return whether a GPU has only the host's memory, as a GB10 does."""
    return isinstance(device, Gpu) and device.unified_memory.HasField("total_bytes")


def memory_of(device: Gpu | MigDevice) -> Memory:
    """Return a device's memory, which is the host's if it has none of its own."""
    if not (isinstance(device, Gpu) and uses_host_memory(device)):
        return device.memory
    host = device.unified_memory
    memory = Memory(total_bytes=host.total_bytes)
    if host.HasField("available_bytes"):
        memory.free_bytes = host.available_bytes
        memory.used_bytes = host.total_bytes - host.available_bytes
    return memory


def with_gpus(snapshot: Snapshot, gpus: Sequence[Gpu]) -> Snapshot:
    """Return a copy of a snapshot that has these GPUs, and no summary."""
    result = copy.copy(snapshot)
    result.ClearField("summary")
    del result.gpus[:]
    result.gpus.extend(gpus)
    return result


def is_free(gpu: Gpu, snapshot: Snapshot) -> bool:
    """Return whether a whole GPU is known to be usable and unused."""
    return gpu.sharing.idle and not snapshot.recovering


def free_count(snapshot: Snapshot) -> int:
    return sum(is_free(gpu, snapshot) for gpu in snapshot.gpus)


def age_seconds(item: Process | Tenant, snapshot: Snapshot) -> int | None:
    """Return the age of a process or a lease by its server's clock, or None if that is unknown."""
    known = item.HasField("start_time")
    return max(0, snapshot.sample_time.seconds - item.start_time.seconds) if known else None


def idle_seconds(item: Process | Tenant, snapshot: Snapshot) -> int | None:
    """Return how long a process or a lease has been idle, or None if it is not known to be."""
    known = item.HasField("idle_since_time")
    return max(0, snapshot.sample_time.seconds - item.idle_since_time.seconds) if known else None


def workload_name(workload: Workload) -> str:
    """Return a name such as "pod default/train" or "job 42", or "" for an empty workload."""
    if workload.pod_name:
        return f"pod {workload.pod_namespace}/{workload.pod_name}"
    if workload.pod_uid:
        return f"pod {workload.pod_uid}"
    return f"job {workload.slurm_job_id}" if workload.slurm_job_id else ""


def owner_name(item: Process | Tenant) -> str:
    """Return the user of a process or a lease, or else its workload, its holder or "unknown"."""
    if name := item.user or workload_name(item.workload):
        return name
    if isinstance(item, Process):
        return _UNKNOWN_OWNER
    return "omitted leases" if item.omitted_lease_count else item.lease_holder
