"""The memory account of one GPU, or one MIG GPU instance, at one reading. Replicas add nothing.

    unattributed = max(0, used - Σ tenants' use)
    available    = max(0, total - reserved - Σ max(leased, used) - unattributed)

Each used byte belongs to one tenant: the leases of its nearest owner, else its workload. Whatever
cannot be attributed earns no credit, so that a mistake makes a device look fuller than it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.errors import VerdictCode
from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.sharing.attribution.owners import Attribution, Owner, owners_of
from gpustat_svc.sharing.replicas.kubelet import PodName
from gpustat_svc.sharing.replicas.monitor import Placements
from gpustat_svc.v1.snapshot_pb2 import (
    COMPUTE_MODE_EXCLUSIVE_PROCESS,
    COMPUTE_MODE_PROHIBITED,
    HEALTH_STATE_UNHEALTHY,
    HEALTH_STATE_UNKNOWN,
    Gpu,
    MigDevice,
    Process,
    Sharing,
    Tenant,
    Workload,
)

# In a container, the driver may not list other containers' processes. More memory than this
# without a process is taken for such a one: a CUDA context alone needs about as much.
STRAY_BYTES = 256 << 20
# The most that a driver which does not tell its reserve apart is assumed to count as used.
HIDDEN_RESERVE_BYTES = 1 << 30


@dataclass(eq=False)
class Reservation:
    """A lease, as far as an account cares."""

    size: int | None  # None takes the device whole.
    holder: str = ""
    owner: Owner | None = None
    workload: Workload | None = None  # The owner, or the one that the owner runs in.


class _Share(NamedTuple):
    """The processes of one workload on one device that are within no lease."""

    workload: Workload
    processes: list[Process]


class _Tally(NamedTuple):
    lease_use: Mapping[Reservation, int | None]  # Of those whose owner has processes here.
    shares: Mapping[tuple[str, tuple[Owner, ...]], _Share]  # By device and workload.
    attributed: int


class Account:
    def __init__(
        self,
        gpu: Gpu,
        devices: Sequence[Gpu | MigDevice],
        attributions: Mapping[int, Attribution],
        placements: Placements,
    ) -> None:
        """`devices` is the GPU itself, or those of its MIG devices that share their memory."""
        self.gpu = gpu
        self.devices = devices
        self.is_mig = devices[0] is not gpu
        self.exclusive = gpu.compute_mode == COMPUTE_MODE_EXCLUSIVE_PROCESS
        self.closed_by = _closed_by(gpu, self.is_mig)
        memory = devices[0].memory
        known = memory.HasField("total_bytes")
        self.usable = memory.total_bytes - memory.reserved_bytes if known else None
        self.promised = 0
        self._placements = placements
        places = {device.uuid for device in devices} if self.is_mig else {""}
        self._processes = [(p, attributions[p.pid]) for p in gpu.processes if p.mig_uuid in places]
        # The figure and the list are read one after the other, and a process may grow in between.
        self._used = max(
            memory.used_bytes, sum(p.used_bytes for p, _attribution in self._processes)
        )
        self._owners = {
            owner for _process, attribution in self._processes for owner in attribution.owners
        }
        self._listed = all(missing.field != "processes" for missing in gpu.missing)
        self._leases: dict[Reservation, str] = {}  # Oldest first, each with its device.
        self._whole_lease = False
        self._tally: _Tally | None = None

    def add(self, reservation: Reservation, uuid: str) -> None:
        self._leases[reservation] = uuid
        self.promised += reservation.size or 0
        self._whole_lease |= reservation.size is None
        if self.is_used_by(reservation.owner):
            self._tally = None

    def is_used_by(self, owner: Owner | None) -> bool:
        return owner in self._owners

    @property
    def room_when_empty(self) -> int | None:
        """Where the driver counts its reserve as used, only an empty device shows this."""
        if self.usable is None or self.devices[0].memory.HasField("reserved_bytes"):
            return self.usable
        is_empty = self._listed and not self._processes and not self._has_strays()
        return self.usable - self._used if is_empty else None

    @property
    def leased(self) -> bool:
        return bool(self._leases)

    @property
    def taken_whole(self) -> bool:
        return self._whole_lease or (self.exclusive and self.leased)

    @property
    def occupants_known(self) -> bool:
        maybe_held = self._placements.maybe_held
        return self._listed and not any(device.uuid in maybe_held for device in self.devices)

    def occupant(self, newcomer: Reservation | None = None) -> str:
        """What keeps the device from being idle, in words, apart from the newcomer's own."""
        if self._leases:
            return "a lease"
        owner, workload = (newcomer.owner, newcomer.workload) if newcomer else (None, None)
        own_pod = PodName(workload.pod_namespace, workload.pod_name) if workload else None
        for pod in (pod for device in self.devices for pod in self._holders(device)):
            if pod != own_pod:
                return f"the pod {pod.namespace}/{pod.name}"
        if any(
            not p.graphics_only and owner not in attribution.owners
            for p, attribution in self._processes
        ):
            return "a process"
        return "a process that the driver does not list" if self._has_strays() else ""

    @property
    def available(self) -> int | None:
        if self.closed_by:
            return None if self.closed_by == VerdictCode.NO_READING else 0
        if self.taken_whole or (self.exclusive and self.occupant()):
            return 0
        if self.usable is None or (self.exclusive and not self.occupants_known):
            return None
        return max(0, self.usable - self._charge(self._current_tally(), self.promised))

    def has_room_for(self, reservation: Reservation) -> bool:
        """What its owner already uses here would move into it, and not be charged twice."""
        assert reservation.size is not None
        assert self.usable is not None
        moves = self.is_used_by(reservation.owner)
        tally = self._count([*self._leases, reservation]) if moves else self._current_tally()
        return self._charge(tally, self.promised + reservation.size) <= self.usable

    def describe(self) -> None:
        """Write each device's `sharing`."""
        tally, available, adverts = self._current_tally(), self.available, self._placements.adverts
        occupied = bool(self.closed_by or self.occupant())
        for device in self.devices:
            device.ClearField("sharing")
            sharing = device.sharing
            sharing.SetInParent()
            if adverts is not None:
                sharing.resource_name, sharing.replica_count = adverts.get(device.uuid, ("", 0))
            if available is not None:
                sharing.available_bytes = available
            if self.closed_by != VerdictCode.NO_READING and (occupied or self.occupants_known):
                sharing.idle = not occupied
            if self.usable is not None and not is_mig_parent(device):
                sharing.unattributed_bytes = self._used - tally.attributed
            if tally.shares or self._leases or self._holders(device):
                self._list_tenants(device, sharing, tally)

    def _list_tenants(self, device: Gpu | MigDevice, sharing: Sharing, tally: _Tally) -> None:
        # Only if every process is accounted for is a tenant without one known to use nothing.
        certain = self._listed and all(
            attribution.certain for _process, attribution in self._processes
        )
        nothing = 0 if certain and not self._has_strays() else None
        by_pod: defaultdict[PodName, list[Tenant]] = defaultdict(list)
        for (uuid, _owners), (workload, processes) in tally.shares.items():
            if uuid == device.uuid:
                tenant = sharing.tenants.add(workload=workload, used_bytes=_use_of(processes))
                by_pod[PodName(workload.pod_namespace, workload.pod_name)].append(tenant)
        for pod, count in sorted(self._holders(device).items()):
            if len(namesakes := by_pod[pod]) == 1:
                namesakes[0].replica_count = count
            else:  # With two, a pod has been made anew, and either could be the holder.
                workload = Workload(pod_namespace=pod.namespace, pod_name=pod.name)
                used = None if namesakes else nothing
                sharing.tenants.add(workload=workload, replica_count=count, used_bytes=used)
        for reservation, uuid in self._leases.items():
            if uuid == device.uuid:
                sharing.tenants.add(
                    lease_holder=reservation.holder,
                    leased_bytes=reservation.size,
                    whole_device=reservation.size is None or self.exclusive,
                    workload=reservation.workload,
                    used_bytes=tally.lease_use.get(reservation, nothing)
                    if reservation.owner
                    else None,
                )

    def _current_tally(self) -> _Tally:
        self._tally = self._tally or self._count(list(self._leases))
        return self._tally

    def _count(self, leases: Sequence[Reservation]) -> _Tally:
        by_owner: defaultdict[Owner | None, list[Reservation]] = defaultdict(list)
        for reservation in leases:
            by_owner[reservation.owner].append(reservation)
        owned: defaultdict[Owner, list[Process]] = defaultdict(list)
        shares: dict[tuple[str, tuple[Owner, ...]], _Share] = {}
        for process, (owners, workload, _certain) in self._processes:
            if leases and (nearest := next((o for o in owners if o in by_owner), None)):
                owned[nearest].append(process)
            elif workload:
                key = (process.mig_uuid or self.gpu.uuid, owners_of(workload))
                shares.setdefault(key, _Share(workload, [])).processes.append(process)
        lease_use: dict[Reservation, int | None] = {}
        for owner, processes in owned.items():
            lease_use.update(_split_usage(_use_of(processes), by_owner[owner]))
        uses = [*lease_use.values(), *(_use_of(share.processes) for share in shares.values())]
        return _Tally(lease_use, shares, sum(filter(None, uses)))

    def _charge(self, tally: _Tally, promised: int) -> int:
        """The sum at the top, rearranged: all that is used, and the unused part of each lease."""
        within = sum(min(p.size or 0, used or 0) for p, used in tally.lease_use.items())
        return self._used + promised - within

    def _holders(self, device: Gpu | MigDevice) -> Mapping[PodName, int]:
        return self._placements.holders.get(device.uuid, {})

    def _has_strays(self) -> bool:
        if (listed := _use_of([process for process, _attribution in self._processes])) is None:
            return False
        told_apart = self.devices[0].memory.HasField("reserved_bytes")
        return self._used - listed > STRAY_BYTES + (0 if told_apart else HIDDEN_RESERVE_BYTES)


def _use_of(processes: Sequence[Process]) -> int | None:
    known = all(process.HasField("used_bytes") for process in processes)
    return sum(process.used_bytes for process in processes) if known else None


def _split_usage(
    use: int | None, leases: Sequence[Reservation]
) -> Iterator[tuple[Reservation, int | None]]:
    """An owner's use fills its leases, oldest first. The last also takes what overflows."""
    for reservation in leases:
        if use is None:
            yield reservation, None
            continue
        part = (
            use
            if reservation is leases[-1] or reservation.size is None
            else min(use, reservation.size)
        )
        use -= part
        yield reservation, part


def _closed_by(gpu: Gpu, is_mig: bool) -> str:
    """The code of what keeps a device from taking any work at all."""
    if gpu.health.state == HEALTH_STATE_UNHEALTHY:
        return VerdictCode.UNHEALTHY
    if gpu.health.state == HEALTH_STATE_UNKNOWN:
        return VerdictCode.NO_READING
    if gpu.compute_mode == COMPUTE_MODE_PROHIBITED:
        return VerdictCode.PROHIBITED
    return VerdictCode.MIG_ENABLED if not is_mig and is_mig_parent(gpu) else ""
