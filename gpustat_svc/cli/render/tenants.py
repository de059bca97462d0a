"""Renders the tenants of each shared device, and the queue for leases."""

from collections import defaultdict
from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpustat_svc._base.text import format_mib
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.lease_marks import WARNING_STYLE, tenant_marks
from gpustat_svc.model import tenants
from gpustat_svc.model.usage import idle_seconds, workload_name
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Sharing, Snapshot, Tenant, Waiter

WAITER_HEADERS = ("GPUs>", "Memory>", "Waited>", "Waiter")


def tenant_table(snapshot: Snapshot, *, with_details: bool = False) -> Table:
    """Return a table with a row for each device that has tenants or replicas, and each tenant.

    `with_details` adds each lease's user and idle time to its name.
    """
    table = cells.table("GPU>", "Replicas>", "Leased>", "Used>", "Available>", "Tenant")
    devices = [(gpu, device) for gpu in snapshot.gpus for device in tenants.devices_of(gpu)]
    for gpu, device in devices:
        label, sharing = device_label(device, gpu), device.sharing
        if not sharing.tenants and sharing.replica_count <= 1:
            continue
        used = cells.mebibytes(sharing, "unattributed_bytes")
        available = cells.mebibytes(sharing, "available_bytes")
        table.add_row(label, _replicas(sharing), "", used, available, text("unattributed", "dim"))
        for tenant in sharing.tenants:
            used = cells.mebibytes(tenant, "used_bytes")
            if tenants.overrun_bytes(tenant):
                used.stylize(WARNING_STYLE)
            details = _details(tenant, snapshot) if with_details else []
            name = cells.comma_list(
                [tenant_name(tenant), *details, *tenant_marks(tenant, snapshot)]
            )
            replicas = text(tenant.replica_count or "")
            table.add_row("", replicas, leased_size(tenant), used, "", name)
    return table


def waiter_table(snapshot: Snapshot, whole: Snapshot | None = None) -> Table:
    """Return a table of a snapshot's waiters with their places in `whole`, and count the others."""
    table, queue = cells.table("Queue>", *WAITER_HEADERS), (whole or snapshot).waiters
    for position, waiter in enumerate(queue, start=1):
        if waiter in snapshot.waiters:
            table.add_row(text(position), *waiter_cells(waiter, snapshot))
    if hidden := len(queue) - len(snapshot.waiters):
        table.add_row("", "", "", "", text(f"{hidden} hidden by the filter", "dim"))
    if queue and (more := snapshot.waiter_count - len(queue)) > 0:
        table.add_row("", "", "", "", text(f"and {more:,} more", "dim"))
    return table


def waiter_cells(waiter: Waiter, snapshot: Snapshot) -> list[Text]:
    memory = format_mib(waiter.memory_bytes) if waiter.memory_bytes else "whole"
    waited = _age(snapshot, waiter.start_time)
    return [text(value) for value in (waiter.gpu_count, memory, waited, waiter.holder)]


def queue_view(snapshot: Snapshot) -> Group:
    """Return a table of the held leases, oldest first, and one of the waiters."""
    leases: defaultdict[tuple[int, str], list[tuple[Text, Tenant]]] = defaultdict(list)
    for gpu in snapshot.gpus:
        for device, tenant in tenants.leases_of(gpu):
            leases[tenants.lease_key(tenant)].append((device_label(device, gpu), tenant))
    holders = cells.table("GPUs", "Memory>", "Held>", "Holder")
    for key in sorted(leases):
        labels, parts = zip(*leases[key], strict=True)
        tenant = max(parts, key=tenants.overrun_bytes)
        age = _age(snapshot, tenant.start_time) if tenant.HasField("start_time") else cells.UNKNOWN
        holder = cells.comma_list([text(tenant.lease_holder), *tenant_marks(tenant, snapshot)])
        holders.add_row(Text(",").join(labels), leased_size(tenant), age, holder)
    waiters = waiter_table(snapshot)
    if snapshot.recovering:
        notice = "The server is waiting for lease holders, so leases and waiters may be missing."
        tables = [table for table in (holders, waiters) if table.row_count]
        return Group(text(notice, "yellow"), *(Group(Text(), table) for table in tables))
    return Group(
        holders if holders.row_count else text("No lease is held."),
        Text(),
        waiters if waiters.row_count else text("Nobody is waiting."),
    )


def device_label(device: Gpu | MigDevice, gpu: Gpu) -> Text:
    """Return a GPU's index, with the profile for one of its MIG devices."""
    return text(gpu.index if isinstance(device, Gpu) else f"{gpu.index} {device.profile or 'MIG'}")


def tenant_name(tenant: Tenant) -> Text:
    """Return a tenant's holder, its workload, or both."""
    return text(", for ".join(filter(None, [tenant.lease_holder, workload_name(tenant.workload)])))


def leased_size(tenant: Tenant) -> Text:
    if tenant.whole_device:
        return text("whole")
    return cells.mebibytes(tenant, "leased_bytes") if tenant.leased_bytes else Text()


def _details(tenant: Tenant, snapshot: Snapshot) -> Iterator[Text]:
    """Yield a lease's user and its idle time, where those are known."""
    # The default name of a holder begins with its user.
    if tenant.user and not tenant.lease_holder.startswith(f"{tenant.user}:"):
        yield text(f"user {tenant.user}")
    if (idle := idle_seconds(tenant, snapshot)) is not None:
        yield text(f"idle {cells.duration(idle).plain}", "yellow")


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
