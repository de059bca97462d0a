"""Applies --user and --idle-for to a snapshot."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpustat_svc.model import tenants
from gpustat_svc.model.usage import idle_seconds, may_have_more_processes, with_gpus
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process, Snapshot, Tenant


class UsageFilter(NamedTuple):
    """The values of --user and --idle-for."""

    user: str | None = None
    idle_seconds: float | None = None

    @property
    def is_active(self) -> bool:
        return self.user is not None or self.idle_seconds is not None

    def matches(self, item: Process | Tenant, snapshot: Snapshot) -> bool:
        if self.user is not None and item.user != self.user:
            return False
        idle = idle_seconds(item, snapshot)
        return self.idle_seconds is None or (idle is not None and idle >= self.idle_seconds)

    def apply(self, snapshot: Snapshot) -> Snapshot:
        """Return a snapshot with only the matching processes and leases, and their GPUs."""
        if not self.is_active:
            return snapshot
        parts = (self._matching_part(gpu, snapshot) for gpu in snapshot.gpus)
        return with_gpus(snapshot, list(filter(_has_match, parts)))

    def notes(self, snapshots: Iterable[Snapshot]) -> list[str]:
        """Return sentences that count what might match, but is left out for an unknown value."""
        counts: Counter[tuple[str, str]] = Counter()
        for snapshot in snapshots if self.is_active else ():
            counts["GPUs", "use"] += sum(
                may_have_more_processes(gpu) and not _has_match(self._matching_part(gpu, snapshot))
                for gpu in snapshot.gpus
            )
            if self.user is not None:
                processes = (process for gpu in snapshot.gpus for process in gpu.processes)
                counts["Processes", "user"] += sum(not process.user for process in processes)
            counts["Processes", "utilization"] += sum(self._unknown_processes(snapshot))
            for (_key, cause), count in dict(self._unknown_leases(snapshot)).items():
                counts["Leases", cause] += count
        return [
            f"{things} that are left out because their {cause} is unknown: {count}."
            for (things, cause), count in counts.items()
            if count
        ]

    def _matching_part(self, gpu: Gpu, snapshot: Snapshot) -> Gpu:
        part = copy.copy(gpu)
        del part.processes[:]
        part.processes.extend(p for p in gpu.processes if self.matches(p, snapshot))
        for device, kept in zip(tenants.devices_of(gpu), tenants.devices_of(part), strict=True):
            del kept.sharing.tenants[:]
            kept.sharing.tenants.extend(
                tenant
                for tenant in tenants.own_tenants(device, gpu)
                if not tenant.lease_holder or self.matches(tenant, snapshot)
            )
        return part

    def _unknown_processes(self, snapshot: Snapshot) -> Iterator[bool]:
        """Yield, for each of the user's processes, whether --idle-for cannot judge it."""
        for gpu in snapshot.gpus if self.idle_seconds is not None else ():
            for process in gpu.processes:
                if self.user in (None, process.user):
                    yield not (process.sm_percent or process.HasField("idle_since_time"))

    def _unknown_leases(self, snapshot: Snapshot) -> Iterator[tuple[tuple[object, str], int]]:
        """Yield a key and the unknown value of each lease that cannot be judged, with a count."""
        for gpu in snapshot.gpus:
            for device, lease in tenants.leases_of(gpu):
                if cause := self._unknown_value(lease, tenants.processes_on(device, gpu), snapshot):
                    # The sums of omitted leases have nothing by which to tell them apart.
                    key = object() if lease.omitted_lease_count else tenants.lease_key(lease)
                    yield (key, cause), lease.omitted_lease_count or 1

    def _unknown_value(
        self, lease: Tenant, processes: Iterable[Process], snapshot: Snapshot
    ) -> str:
        """Return the value that alone keeps a lease from being judged, or "" if none does."""
        if lease.user and self.user not in (None, lease.user):
            return ""
        if not UsageFilter(None, self.idle_seconds).matches(lease, snapshot):
            # Any work on a device that is leased whole keeps that lease from being idle.
            own = (p for p in processes if lease.whole_device or tenants.may_run_under(p, lease))
            computes = any(process.sm_percent for process in own)
            return "" if computes or lease.HasField("idle_since_time") else "utilization"
        return "user" if self.user is not None and not lease.user else ""


def _has_match(part: Gpu) -> bool:
    return bool(part.processes) or any(tenants.leases_of(part))
