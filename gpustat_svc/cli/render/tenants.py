"""Who shares each device, and who waits for one."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.text import format_mib
from gpustat_svc.v1.snapshot_pb2 import Gpu, Sharing, Snapshot, Tenant, Workload


def sharing_views(snapshot: Snapshot) -> Iterator[RenderableType]:
    """Nothing for a node that nobody shares."""
    shared = [
        (label, s)
        for label, s in _sharing_by_device(snapshot.gpus)
        if s.tenants or s.replica_count > 1
    ]
    if shared:
        yield Text()
        yield _tenant_table(shared)
    if snapshot.waiters:
        yield Text()
        yield _waiter_table(snapshot)


def workload_name(workload: Workload) -> str:
    if workload.pod_name:
        return f"pod {workload.pod_namespace}/{workload.pod_name}"
    if workload.pod_uid:
        return f"pod {workload.pod_uid}"
    return f"job {workload.slurm_job_id}" if workload.slurm_job_id else ""


def _sharing_by_device(gpus: Sequence[Gpu]) -> Iterator[tuple[str, Sharing]]:
    for gpu in gpus:
        yield str(gpu.index), gpu.sharing
        for device in gpu.mig_devices:
            yield f"{gpu.index} {device.profile or 'MIG'}", device.sharing


def _tenant_table(shared: Sequence[tuple[str, Sharing]]) -> Table:
    table = cells.table("GPU>", "Replicas>", "Leased>", "Used>", "Available>", "Tenant")
    for label, sharing in shared:
        held = sum(tenant.replica_count for tenant in sharing.tenants)
        replicas = text(f"{held} of {sharing.replica_count}") if sharing.replica_count else Text()
        if sharing.replica_count and not sharing.HasField("placement_time"):
            replicas = text(f"{cells.UNKNOWN} of {sharing.replica_count}")
        unattributed = cells.mebibytes(sharing, "unattributed_bytes")
        available = cells.mebibytes(sharing, "available_bytes")
        table.add_row(
            text(label), replicas, "", unattributed, available, text("unattributed", "dim")
        )
        for tenant in sharing.tenants:
            used = cells.mebibytes(tenant, "used_bytes")
            if tenant.leased_bytes and tenant.used_bytes > tenant.leased_bytes:
                used.stylize("bold red")
            table.add_row(
                "", text(tenant.replica_count or ""), _leased(tenant), used, "", _name(tenant)
            )
    return table


def _leased(tenant: Tenant) -> Text:
    if tenant.whole_device:
        return text("whole")
    return cells.mebibytes(tenant, "leased_bytes") if tenant.leased_bytes else Text()


def _name(tenant: Tenant) -> Text:
    names = (tenant.lease_holder, workload_name(tenant.workload))
    return text(", for ".join(filter(None, names)))


def _waiter_table(snapshot: Snapshot) -> Table:
    table = cells.table("Queue>", "GPUs>", "Memory>", "Waited>", "Waiter")
    for position, waiter in enumerate(snapshot.waiters, start=1):
        seconds = max(0, snapshot.sample_time.seconds - waiter.start_time.seconds)
        table.add_row(
            text(position),
            text(waiter.gpu_count),
            text(format_mib(waiter.memory_bytes) if waiter.memory_bytes else "whole"),
            text(f"{seconds // 60}:{seconds % 60:02}"),
            text(waiter.holder),
        )
    if (more := snapshot.waiter_count - len(snapshot.waiters)) > 0:
        table.add_row("", "", "", "", text(f"and {more:,} more", "dim"))
    return table
