"""Answers a lab's questions about snapshots: which GPUs are free, and who holds the others."""

import copy
from collections.abc import Iterable, Sequence

from gpustat_svc.v1.snapshot_pb2 import Gpu, Process, Snapshot, Tenant, Workload

# Most jobs pause for a while, so overviews call a process idle only after this long.
IDLE_AFTER_SECONDS = 300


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


def tenants_of(gpu: Gpu) -> list[Tenant]:
    """Return the tenants of a GPU and of its MIG devices."""
    return [*gpu.sharing.tenants, *(t for mig in gpu.mig_devices for t in mig.sharing.tenants)]


def tenant_names(gpu: Gpu) -> list[str]:
    return [tenant.lease_holder or workload_name(tenant.workload) for tenant in tenants_of(gpu)]


def age_seconds(process: Process, snapshot: Snapshot) -> int | None:
    """Return a process's age by its server's clock, or None if that is unknown."""
    known = process.HasField("start_time")
    return max(0, snapshot.sample_time.seconds - process.start_time.seconds) if known else None


def idle_seconds(process: Process, snapshot: Snapshot) -> int | None:
    """Return how long a process has been idle, or None if it computes or that is unknown."""
    known = process.HasField("idle_since_time")
    return max(0, snapshot.sample_time.seconds - process.idle_since_time.seconds) if known else None


def used_bytes(processes: Iterable[Process]) -> int | None:
    """Return the memory of those processes whose memory is known, or None if none's is."""
    sizes = [process.used_bytes for process in processes if process.HasField("used_bytes")]
    return sum(sizes) if sizes else None


def workload_name(workload: Workload) -> str:
    """Return a name such as "pod default/train" or "job 42", or "" for an empty workload."""
    if workload.pod_name:
        return f"pod {workload.pod_namespace}/{workload.pod_name}"
    if workload.pod_uid:
        return f"pod {workload.pod_uid}"
    return f"job {workload.slurm_job_id}" if workload.slurm_job_id else ""


def owner_name(process: Process) -> str:
    """Return a process's user, or else its workload, or else "unknown"."""
    return process.user or workload_name(process.workload) or "unknown"
