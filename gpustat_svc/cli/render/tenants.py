"""Renders the tenants of each shared device, and the queue for leases."""

from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpustat_svc._base.text import format_mib
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.model.usage import workload_name
from gpustat_svc.v1.snapshot_pb2 import Sharing, Snapshot, Tenant


def tenant_table(snapshot: Snapshot) -> Table:
    """Return a table with a row for each device that has tenants or replicas, and each tenant."""
    table = cells.table("GPU>", "Replicas>", "Leased>", "Used>", "Available>", "Tenant")
    for label, sharing in _sharing_by_device(snapshot):
        if not sharing.tenants and sharing.replica_count <= 1:
            continue
        used = cells.mebibytes(sharing, "unattributed_bytes")
        available = cells.mebibytes(sharing, "available_bytes")
        table.add_row(label, _replicas(sharing), "", used, available, text("unattributed", "dim"))
        for tenant in sharing.tenants:
            used = cells.mebibytes(tenant, "used_bytes")
            if tenant.leased_bytes and tenant.used_bytes > tenant.leased_bytes:
                used.stylize("bold red")
            names = filter(None, [tenant.lease_holder, workload_name(tenant.workload)])
            name = text(", for ".join(names))
            table.add_row("", text(tenant.replica_count or ""), _leased(tenant), used, "", name)
    return table


def waiter_table(snapshot: Snapshot) -> Table:
    """Return a table of the first requests in the lease queue, and the number of the others."""
    table = cells.table("Queue>", "GPUs>", "Memory>", "Waited>", "Waiter")
    for position, waiter in enumerate(snapshot.waiters, start=1):
        waited = _age(snapshot, waiter.start_time)
        memory = format_mib(waiter.memory_bytes) if waiter.memory_bytes else "whole"
        table.add_row(*map(text, (position, waiter.gpu_count, memory, waited, waiter.holder)))
    if snapshot.waiters and (more := snapshot.waiter_count - len(snapshot.waiters)) > 0:
        table.add_row("", "", "", "", text(f"and {more:,} more", "dim"))
    return table


def queue_view(snapshot: Snapshot) -> Group:
    """Return a table of the held leases, oldest first, and one of the waiters."""
    # A lease on several devices is a tenant of each, with the same holder and time.
    leases: dict[tuple[int, str], tuple[Tenant, list[str]]] = {}
    for label, sharing in _sharing_by_device(snapshot):
        for tenant in (tenant for tenant in sharing.tenants if tenant.lease_holder):
            key = (tenant.start_time.ToNanoseconds() or 1 << 63, tenant.lease_holder)
            leases.setdefault(key, (tenant, []))[1].append(label.plain)
    holders = cells.table("GPUs", "Memory>", "Held>", "Holder")
    for _key, (tenant, labels) in sorted(leases.items(), key=lambda entry: entry[0]):
        age = _age(snapshot, tenant.start_time) if tenant.HasField("start_time") else cells.UNKNOWN
        holders.add_row(text(",".join(labels)), _leased(tenant), age, text(tenant.lease_holder))
    waiters = waiter_table(snapshot)
    return Group(
        holders if holders.row_count else text("No lease is held."),
        Text(),
        waiters if waiters.row_count else text("Nobody is waiting."),
    )


def _sharing_by_device(snapshot: Snapshot) -> Iterator[tuple[Text, Sharing]]:
    """Yield the label and the sharing state of each GPU and MIG device."""
    for gpu in snapshot.gpus:
        yield text(gpu.index), gpu.sharing
        for device in gpu.mig_devices:
            yield text(f"{gpu.index} {device.profile or 'MIG'}"), device.sharing


def _age(snapshot: Snapshot, start_time: Timestamp) -> str:
    """Return a time such as 4:05, or 3:04:05 if it is an hour or more."""
    minutes, seconds = divmod(max(0, snapshot.sample_time.seconds - start_time.seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _replicas(sharing: Sharing) -> Text:
    """Return how many replicas are held, such as "3 of 10". Only the kubelet knows that."""
    held = sum(tenant.replica_count for tenant in sharing.tenants)
    count = held if sharing.HasField("placement_time") else cells.UNKNOWN
    return text(f"{count} of {sharing.replica_count}" if sharing.replica_count else "")


def _leased(tenant: Tenant) -> Text:
    if tenant.whole_device:
        return text("whole")
    return cells.mebibytes(tenant, "leased_bytes") if tenant.leased_bytes else Text()
