"""Adds up the memory that each user, pod or job holds in processes and leases."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpustat_svc.model.devices import memory_groups
from gpustat_svc.model.tenants import leases_of, may_run_under, own_tenants
from gpustat_svc.model.usage import (
    IDLE_AFTER_SECONDS,
    UNKNOWN_OWNER,
    idle_seconds,
    memory_of,
    owner_name,
    used_bytes,
    workload_name,
)
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Snapshot, Tenant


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
    result = [_holding(process, snapshot, used_bytes([process])) for process in gpu.processes]
    if not any(leases_of(gpu)):
        return result
    outside = {position: held.size for position, held in enumerate(result) if held.size}
    for lease, size, devices in _sized_leases(gpu):
        is_traced = lease.HasField("used_bytes") and not lease.whole_device
        parts = _take(outside, lease.used_bytes if is_traced else size or 0, lease, devices, gpu)
        for position, part in parts.items():
            if (held := result[position]).owner == UNKNOWN_OWNER:
                # The lease's owner says more than "unknown" does.
                result[position] = held._replace(size=outside.get(position, 0))
                result.append(_holding(lease, snapshot, part)._replace(is_idle=held.is_idle))
        used = max(sum(parts.values()), lease.used_bytes)
        result.append(_holding(lease, snapshot, None if size is None else max(0, size - used)))
    return [held for held in result if held.size != 0 or held.owner != UNKNOWN_OWNER]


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
