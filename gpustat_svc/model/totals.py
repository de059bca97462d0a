"""Adds up the memory that each user, pod or job holds in processes and leases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from gpustat_svc.model.devices import memory_groups
from gpustat_svc.model.tenants import leases_of, may_run_under, own_tenants
from gpustat_svc.model.usage import (
    UNKNOWN_OWNER,
    is_long_idle,
    memory_of,
    owner_name,
    total_bytes,
    unlisted_processes,
    used_bytes,
    workload_name,
)
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Snapshot, Tenant

Grouping = Literal["owner", "workload"]


class Total(NamedTuple):
    """All that one owner holds. Sizes are in bytes."""

    name: str
    gpus: list[tuple[str, int]]  # The address of each GPU's node, and its index.
    size: int | None
    is_partial: bool  # Some sizes are unknown, so the true sum may be larger.
    idle_size: int


class Holding(NamedTuple):
    """Memory that somebody holds on one GPU. Every total is a plain sum of these."""

    owner: str
    workload: str
    size: int | None  # In bytes, if that is known.
    is_idle: bool


def add_up(by_address: Mapping[str, Snapshot]) -> dict[Grouping, list[Total]]:
    """Return the totals by owner and by workload, largest first.

    The snapshots must be whole. A view that hides some GPUs leaves out totals, and never a part of
    one.
    """
    by_owner, by_workload = defaultdict(list), defaultdict(list)
    for address, snapshot in by_address.items():
        for gpu in snapshot.gpus:
            for held in _holdings(gpu, snapshot):
                by_owner[held.owner].append(entry := ((address, gpu.index), held))
                by_workload[held.workload].append(entry)
    return {"owner": _totals(by_owner), "workload": _totals(by_workload)}


def _totals(groups: Mapping[str, list[tuple[tuple[str, int], Holding]]]) -> list[Total]:
    result = []
    for name, entries in groups.items():
        gpus = list(dict.fromkeys(place for place, _held in entries))
        sizes = [held.size for _place, held in entries]
        idle_size = sum(held.size or 0 for _place, held in entries if held.is_idle)
        result.append(Total(name, gpus, total_bytes(sizes), None in sizes, idle_size))
    return sorted(result, key=lambda total: (-(total.size or 0), total.name))


def _holdings(gpu: Gpu, snapshot: Snapshot) -> list[Holding]:
    """Return the memory of each process, and the part of each lease that its processes leave.

    So a lease and the processes under it add up to the greater of the two. A lease of a whole
    device has that device's size. A process stays under its own user, even if the lease is
    another's.
    """
    processes = [*gpu.processes, *unlisted_processes(gpu)]
    result = [_holding(process, snapshot, used_bytes([process])) for process in processes]
    if not any(leases_of(gpu)):
        return result
    outside = {position: held.size for position, held in enumerate(result) if held.size}
    for lease, size, devices in _sized_leases(gpu):
        is_traced = lease.HasField("used_bytes") and not lease.whole_device
        limit = lease.used_bytes if is_traced else size or 0
        parts = _take(outside, limit, lease, devices, processes)
        for position, part in parts.items():
            if (held := result[position]).owner == UNKNOWN_OWNER:
                # The lease's owner says more than "unknown" does.
                result[position] = held._replace(size=outside.get(position, 0))
                result.append(_holding(lease, snapshot, part)._replace(is_idle=held.is_idle))
        used = max(sum(parts.values()), lease.used_bytes)
        result.append(_holding(lease, snapshot, None if size is None else max(0, size - used)))
    return [held for held in result if held.size != 0 or held.owner != UNKNOWN_OWNER]


def _take(
    outside: dict[int, int],
    limit: int,
    lease: Tenant,
    devices: Sequence[Gpu | MigDevice],
    processes: Sequence[Process],
) -> dict[int, int]:
    """Return up to `limit` bytes of the processes that may run under a lease, by their positions.

    `outside` has the bytes of each process that are under no lease yet, and loses those returned.
    """
    parts = {}
    for position, left in list(outside.items()) if limit else ():
        process = processes[position]
        is_there = any(isinstance(d, Gpu) or d.uuid == process.mig_uuid for d in devices)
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
                device_bytes = None if device_bytes is None else 0


def _holding(item: Process | Tenant, snapshot: Snapshot, size: int | None) -> Holding:
    owner = owner_name(item)
    # Memory whose owner is unknown may well belong to a pod or a job.
    workload = owner if owner == UNKNOWN_OWNER else workload_name(item.workload)
    return Holding(owner, workload, size, is_long_idle(item, snapshot))
