"""Reads the tenants of a snapshot's devices: which are leases, and what state those are in."""

from collections.abc import Iterator, Sequence

from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Snapshot, Tenant


def devices_of(gpu: Gpu) -> list[Gpu | MigDevice]:
    return [gpu, *gpu.mig_devices]


def own_tenants(device: Gpu | MigDevice, gpu: Gpu) -> Sequence[Tenant]:
    """Return a device's tenants, without the leases that a MIG device only repeats from its GPU."""
    if isinstance(device, Gpu):
        return device.sharing.tenants
    repeated = {lease_key(tenant) for tenant in gpu.sharing.tenants if tenant.lease_holder}
    return [t for t in device.sharing.tenants if lease_key(t) not in repeated]


def tenants_of(gpu: Gpu) -> list[Tenant]:
    """Return the tenants of a GPU and of its MIG devices, each once."""
    return [tenant for device in devices_of(gpu) for tenant in own_tenants(device, gpu)]


def leases_of(gpu: Gpu) -> Iterator[tuple[Gpu | MigDevice, Tenant]]:
    """Yield each lease of a GPU and of its MIG devices once, with its device."""
    for device in devices_of(gpu):
        yield from ((device, tenant) for tenant in own_tenants(device, gpu) if tenant.lease_holder)


def lease_key(lease: Tenant) -> tuple[int, str]:
    """Return what the tenants of one lease on several devices share. It sorts the oldest first."""
    return lease.start_time.ToNanoseconds() or 1 << 63, lease.lease_holder


def processes_on(device: Gpu | MigDevice, gpu: Gpu) -> Sequence[Process]:
    """Return a device's processes. Those of a GPU include those of its MIG devices."""
    if isinstance(device, Gpu):
        return gpu.processes
    return [process for process in gpu.processes if process.mig_uuid == device.uuid]


def overrun_bytes(tenant: Tenant) -> int:
    """Return how much more a lease's processes use than was leased, or 0."""
    if tenant.whole_device or not tenant.leased_bytes:
        return 0
    return max(0, tenant.used_bytes - tenant.leased_bytes)


def linger_seconds(lease: Tenant, snapshot: Snapshot) -> int | None:
    """Return the time that a lingering lease has left, or None if it does not linger."""
    if not lease.HasField("linger_end_time"):
        return None
    return max(0, lease.linger_end_time.seconds - snapshot.sample_time.seconds)


def may_run_under(process: Process, lease: Tenant) -> bool:
    """Return whether a process on a lease's device could be that lease's. No field says so."""
    if process.intruder or process.graphics_only:
        return False
    if lease.user and process.user and lease.user != process.user:
        return False
    if lease.whole_device:
        return True
    if lease.HasField("used_bytes"):
        both_have_one = lease.HasField("workload") and process.HasField("workload")
        return lease.used_bytes > 0 and (not both_have_one or _same_workload(process, lease))
    # Like the queue, this takes use that cannot be traced for a lease's if it began after that.
    # A restart of the server renews the grant, after which the lease and its older processes both
    # count.
    is_dated = process.HasField("start_time")
    return not is_dated or process.start_time.seconds >= lease.start_time.seconds


def _same_workload(process: Process, lease: Tenant) -> bool:
    """Return whether no field that both workloads have tells them apart."""
    fields = lease.workload.ListFields()
    return all(getattr(process.workload, field.name) in ("", value) for field, value in fields)
