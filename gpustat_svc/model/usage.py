"""Answers a lab's questions about snapshots: which GPUs are free, and who holds the others."""

import copy
from collections.abc import Iterable, Iterator, Sequence

from gpustat_svc.model.devices import (
    CUDA_CONTEXT_BYTES,
    MAX_DRIVER_RESERVE_BYTES,
    lists_processes,
    memory_groups,
)
from gpustat_svc.v1.snapshot_pb2 import Gpu, Memory, MigDevice, Process, Snapshot, Tenant, Workload

# Most jobs pause for a while, so overviews call a process or a lease idle only after this long.
IDLE_AFTER_SECONDS = 300
UNKNOWN_OWNER = "unknown"


def total_bytes(sizes: Iterable[int | None]) -> int | None:
    """Return the sum of those sizes that are known, or None if none is."""
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def used_bytes(processes: Iterable[Process]) -> int | None:
    """Return the memory of those processes whose memory is known, or None if none's is."""
    return total_bytes(p.used_bytes for p in processes if p.HasField("used_bytes"))


def unlisted_processes(gpu: Gpu) -> Iterator[Process]:
    """Yield a process without a PID or an owner for memory that no listed process accounts for.

    There is one for the GPU, or for each of its MIG instances. Its size is unset if it is unknown.
    """
    whole, *instances = memory_groups(gpu)
    for devices in instances or [whole]:
        device, uuids = devices[0], [each.uuid for each in devices] if instances else [""]
        memory = device.memory
        if device.sharing.idle:
            continue
        if not memory.HasField("used_bytes"):
            if not lists_processes(gpu):
                yield Process(mig_uuid=uuids[0])
            continue
        listed = sum(p.used_bytes for p in gpu.processes if not instances or p.mig_uuid in uuids)
        size = memory.used_bytes - listed - gpu.unified_memory.file_cache_bytes
        reserve = 0 if memory.HasField("reserved_bytes") else MAX_DRIVER_RESERVE_BYTES
        if size > CUDA_CONTEXT_BYTES + reserve:
            yield Process(used_bytes=size, mig_uuid=uuids[0])


def may_have_more_processes(gpu: Gpu) -> bool:
    """Return whether the listed processes of a GPU are not known to be all of them."""
    return not lists_processes(gpu) or bool(list(unlisted_processes(gpu)))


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


def is_free(device: Gpu | MigDevice, snapshot: Snapshot) -> bool:
    """Return whether a whole device is known to be usable and unused."""
    return device.sharing.idle and not snapshot.recovering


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


def is_long_idle(item: Process | Tenant, snapshot: Snapshot) -> bool:
    return (idle_seconds(item, snapshot) or 0) >= IDLE_AFTER_SECONDS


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
        return UNKNOWN_OWNER
    return "omitted leases" if item.omitted_lease_count else item.lease_holder
