"""Divides each device among those who hold it at one reading."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.agent.leases import other_servers
from gpustat_svc.agent.leases.idle_rule import IdleRule
from gpustat_svc.agent.leases.memory_figures import memory_figures
from gpustat_svc.agent.leases.platform import Platform
from gpustat_svc.model.devices import memory_groups, mig_query_failed
from gpustat_svc.model.tenants import may_run_under, processes_on
from gpustat_svc.model.usage import memory_of
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Tenant

# A profile such as 1c.3g.40gb has the slices of the compute instance and of its GPU instance.
_PROFILE = re.compile(r"(?:([1-8])c\.)?([1-8])g\.")
# No GPU has more memory slices than this, and a GPU instance has at least one for each of its own:
# https://docs.nvidia.com/datacenter/tesla/mig-user-guide/concepts.html
_MEMORY_SLICES = 8


class Device(NamedTuple):
    """A GPU, or one of its MIG devices."""

    uuid: str
    mig_uuid: str = ""


class Holder(NamedTuple):
    """Whose time it is. A part that is unknown is empty."""

    user: str = ""
    namespace: str = ""


class Share(NamedTuple):
    """A holder's part of a whole GPU, or that multiplied by a time."""

    held: float = 0
    busy: float = 0
    unmeasured: float = 0  # It is held, and may or may not be busy.

    def plus(self, other: "Share", factor: float) -> "Share":
        """Return the sum of this and a multiple of another."""
        return Share(*(own + factor * added for own, added in zip(self, other, strict=True)))


Shares = Mapping[Holder, Share]


def shares_of(gpu: Gpu, platform: Platform) -> Iterator[tuple[Device, Shares]]:
    """Yield the GPU or each of its MIG devices with its holders, unless its use is unknown."""
    if not gpu.uuid or mig_query_failed(gpu):
        return
    # MIG may have been turned on since the grant of a lease.
    is_whole = not gpu.mig_devices or _own_leases(gpu) or any(not p.mig_uuid for p in gpu.processes)
    parts: Sequence[tuple[Gpu | MigDevice, float]] = [(gpu, 1)] if is_whole else _mig_parts(gpu)
    for device, size in parts:
        shares = {} if device.sharing.idle else _divide(gpu, device, size, platform)
        if shares is not None:
            yield Device(gpu.uuid, "" if is_whole else device.uuid), shares


def _mig_parts(gpu: Gpu) -> list[tuple[Gpu | MigDevice, float]]:
    """Return each MIG device with its part of the GPU, which other devices do not affect."""
    parts = []
    for devices in memory_groups(gpu)[1:]:
        for device in devices:
            profile = _PROFILE.match(device.profile) if isinstance(device, MigDevice) else None
            slices = int(profile[2]) if profile else 1
            size = slices / _MEMORY_SLICES
            if gpu.memory.total_bytes and device.memory.total_bytes:
                size = device.memory.total_bytes / gpu.memory.total_bytes
            size *= int(profile[1]) / slices if profile and profile[1] else 1 / len(devices)
            parts.append((device, size))
    excess = max(1, sum(size for _device, size in parts))
    return [(device, size / excess) for device, size in parts]


def _own_leases(device: Gpu | MigDevice) -> list[Tenant]:
    return [t for t in device.sharing.tenants if t.lease_holder and not _is_of_another_server(t)]


def _is_of_another_server(tenant: Tenant) -> bool:
    return tenant.lease_holder == other_servers.HOLDER and not tenant.HasField("start_time")


def _divide(gpu: Gpu, device: Gpu | MigDevice, size: float, platform: Platform) -> Shares | None:
    """Return the shares of a device that is this part of a GPU, or None if they are unknown."""
    leases = _own_leases(device)
    if not leases and any(map(_is_of_another_server, device.sharing.tenants)):
        return None  # The other server counts this time, because it knows whose lease that is.
    if (jobs := _jobs(gpu, device, platform)) is None:
        return None
    sizes, work = _memory_by_holder(jobs, leases, memory_of(device).total_bytes)
    total, load = sum(sizes.values()), _load(gpu, device)
    is_alone = len({Holder(job.user, job.workload.pod_namespace) for job in jobs}) == 1
    # Video engines work without the SMs, and the reading does not say for which process.
    is_coding = gpu.utilization.encoder_percent or gpu.utilization.decoder_percent
    shares = {}
    for holder, own_bytes in sizes.items():
        own, held = work.get(holder, []), size * own_bytes / total
        is_measured = not is_coding and all(job.HasField("sm_percent") for job in own)
        if any(job.sm_percent for job in own):
            shares[holder] = Share(held, busy=held)
        elif not own or is_measured or (load == 0 and not is_coding):
            shares[holder] = Share(held)
        elif is_alone and (load or (is_coding and device is gpu)):
            shares[holder] = Share(held, busy=held)
        else:
            shares[holder] = Share(held, unmeasured=held)
    return shares


def _load(gpu: Gpu, device: Gpu | MigDevice) -> float | None:
    """Return how busy a device is as a whole, in percent, or None if that is unknown."""
    if device is gpu:
        return gpu.utilization.gpu_percent if gpu.utilization.HasField("gpu_percent") else None
    if not device.activity.HasField("graphics_percent"):
        return None
    # The activity is that of the whole GPU instance, which other devices may share.
    load = round(device.activity.graphics_percent)
    return None if load and len(_sharers(gpu, device)) > 1 else load


def _sharers(gpu: Gpu, device: Gpu | MigDevice) -> Sequence[Gpu | MigDevice]:
    """Return the devices that have the same memory as this one, which is among them."""
    groups = memory_groups(gpu) if device is not gpu else [[gpu]]
    return next(group for group in groups if any(other.uuid == device.uuid for other in group))


def _jobs(gpu: Gpu, device: Gpu | MigDevice, platform: Platform) -> list[Process] | None:
    """Return the processes that are no desktop's, each with a size, or None if that is unknown.

    Use that no listed process accounts for is returned as a process without a user.
    """
    processes, sharers = processes_on(device, gpu), _sharers(gpu, device)
    listed_bytes = sum(p.used_bytes for sharer in sharers for p in processes_on(sharer, gpu))
    memory = memory_figures(device, listed_bytes, platform)
    is_listed = all(missing.field != "processes" for missing in gpu.missing)
    if not is_listed and not (memory.shows_hidden_jobs and device.memory.HasField("used_bytes")):
        return None
    rule = IdleRule(gpu, processes, memory, platform, is_exclusive=False)
    jobs = list(filter(rule.is_job, processes))
    if unsized := sum(not job.used_bytes for job in jobs):
        guess = Process(used_bytes=max(1, memory.unlisted // unsized))
        return [job if job.used_bytes else _merged(job, guess) for job in jobs]
    # The driver's own memory for a listed job is unlisted too, so only more than that is a job.
    has_unlisted_job = (
        memory.unlisted > listed_bytes / 10 and rule.has_unlisted_use
        if jobs
        else rule.other_use(processes, memory.unlisted, by_utilization=device is gpu)
    )
    return [*jobs, Process(used_bytes=max(1, memory.unlisted))] if has_unlisted_job else jobs


def _merged(process: Process, changes: Process) -> Process:
    result = Process()
    result.MergeFrom(process)
    result.MergeFrom(changes)
    return result


def _memory_by_holder(
    jobs: Sequence[Process], leases: Sequence[Tenant], device_bytes: int
) -> tuple[Mapping[Holder, int], Mapping[Holder, list[Process]]]:
    """Return the memory of each holder, and the jobs that run in it.

    A lease and the jobs under it count as the greater of the two.
    """
    sizes: Counter[Holder] = Counter()
    work: dict[Holder, list[Process]] = {}

    def add(holder: Holder, size: int, running: Sequence[Process]) -> None:
        if size > 0:
            sizes[holder] += size
            work.setdefault(holder, []).extend(running)

    outside = {position: job.used_bytes for position, job in enumerate(jobs)}
    # The leases whose use is known come first, so that the others cannot take their jobs.
    for lease in sorted(leases, key=lambda lease: not lease.HasField("used_bytes")):
        size = (device_bytes or 1) if lease.whole_device else lease.leased_bytes
        is_traced = lease.HasField("used_bytes") and not lease.whole_device
        room, own = lease.used_bytes if is_traced else size, []
        user, namespace = lease.user, lease.workload.pod_namespace
        for position in list(outside) if room else ():
            if room and may_run_under(job := jobs[position], lease):
                part = min(room, outside[position])
                add(Holder(job.user or user, job.workload.pod_namespace or namespace), part, [job])
                own.append(job)
                room, size, outside[position] = room - part, size - part, outside[position] - part
                if not outside[position]:
                    del outside[position]
        add(Holder(user, namespace), size, own)
    for position, size in outside.items():
        job = jobs[position]
        add(Holder(job.user, job.workload.pod_namespace), size, [job])
    return sizes, work
