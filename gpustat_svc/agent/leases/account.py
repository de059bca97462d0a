"""The memory account of one GPU, or of one MIG GPU instance, at one reading.

    unattributed = max(0, used - the sum of all tenants' use)
    available    = max(0, total - reserved - the sum of max(leased, used) - unattributed)

Replicas do not appear in this, because they add no memory. A process's use counts within the leases
of its nearest owner. Use that cannot be attributed counts on top of all leases, so a failed
attribution makes a device look fuller than it is, and never emptier.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import VerdictCode
from gpustat_svc.agent.leases import listing
from gpustat_svc.agent.leases.idle_rule import IdleRule
from gpustat_svc.agent.leases.memory_figures import memory_figures
from gpustat_svc.agent.leases.platform import DEFAULT_PLATFORM, Platform
from gpustat_svc.agent.tenants.attribution.owners import Attribution, Owner, owners_of
from gpustat_svc.agent.tenants.replicas.kubelet import PodName
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.model.devices import has_failed, is_mig_parent, lists_processes
from gpustat_svc.v1 import snapshot_pb2 as pb

# This is nvidia-cuda-mps-server, cut to the length of a process name in Linux.
MPS_SERVER_NAME = "nvidia-cuda-mps"
# Names are cut to this length in messages, several of which must fit in one gRPC trailer.
MAX_NAME_IN_MESSAGE = 48


@dataclass(eq=False)
class Reservation:
    """The part of a lease that an account needs: its size, and whose use counts within it."""

    size: int | None  # In bytes. None reserves the whole device.
    holder: str = ""
    owner: Owner | None = None
    workload: pb.Workload | None = None  # The owner itself, or the workload that it runs in.
    start_time: Timestamp | None = None  # When it was granted.
    uid: int | None = None  # That of an owner that is a process.
    user: str | None = None  # The owner's user.
    linger_end_time: Timestamp | None = None
    idle_since: dict[str, int] = field(default_factory=dict)  # In Unix time, by device UUID.


class _Usage(NamedTuple):
    """The used memory of an account, divided among its tenants. None is an unknown amount."""

    by_lease: Mapping[Reservation, int | None]  # Only leases whose owner has processes here.
    # The use outside all leases, as the device's UUID, the workload, and its bytes.
    by_workload: Sequence[tuple[str, pb.Workload, int | None]]


class Account:
    """The processes, pods and leases that share one pool of memory.

    `devices` is either the GPU itself, or the MIG devices of one of its GPU instances.
    """

    def __init__(
        self,
        gpu: pb.Gpu,
        devices: Sequence[pb.Gpu | pb.MigDevice],
        attributions: Mapping[int, Attribution],
        placements: Placements,
        platform: Platform = DEFAULT_PLATFORM,
    ) -> None:
        self.gpu = gpu
        self.devices = devices
        self.is_mig = devices[0] is not gpu
        # MPS runs in exclusive mode too, but its server is the one process, and has many clients.
        is_exclusive_mode = gpu.compute_mode == pb.COMPUTE_MODE_EXCLUSIVE_PROCESS
        self.exclusive = is_exclusive_mode and not _is_shared_by_mps(gpu, placements)
        self.held_back = False  # It is kept for a waiter.
        self.closed_by = _closed_by(gpu, self.is_mig)
        self.leased_bytes = 0
        self.leases: dict[Reservation, str] = {}  # Oldest first, each with its device's UUID.
        self.leased_whole = False  # A lease leaves nothing of the device for others.
        self._largest_lease: Reservation | None = None
        self._attributions = attributions
        self._placements = placements
        mig_uuids = {device.uuid for device in devices} if self.is_mig else {""}
        self.processes = [process for process in gpu.processes if process.mig_uuid in mig_uuids]
        self._processes_known = lists_processes(gpu)
        self._owners = {owner for p in self.processes for owner in attributions[p.pid].owners}
        self._listed_bytes = sum(process.used_bytes for process in self.processes)
        self.memory = memory_figures(devices[0], self._listed_bytes, platform)
        self.usable_bytes = self.memory.usable
        self._rule = IdleRule(
            gpu, self.processes, self.memory, platform, is_exclusive=self.exclusive
        )
        self._cached_usage: _Usage | None = None

    def add_lease(self, reservation: Reservation, uuid: str) -> None:
        self.leases[reservation] = uuid
        if not self._largest_lease or (reservation.size or 0) > (self._largest_lease.size or 0):
            self._largest_lease = reservation
        self.leased_bytes += reservation.size or 0
        self.leased_whole |= reservation.size is None or self.exclusive
        if self.is_used_by(reservation.owner):
            self._cached_usage = None

    def is_used_by(self, owner: Owner | None) -> bool:
        return owner in self._owners

    def owners_of(self, process: pb.Process) -> tuple[Owner, ...]:
        return self._attributions[process.pid].owners

    def attribution_of(self, process: pb.Process) -> Attribution:
        return self._attributions[process.pid]

    def use_of(self, lease: Reservation) -> int | None:
        """Return the memory that counts within a lease, or None if none is known to."""
        return self._usage().by_lease.get(lease)

    def is_job(self, process: pb.Process) -> bool:
        """Return whether a process is work, and not a part of a desktop."""
        return self._rule.is_job(process)

    def is_desktop_program(self, process: pb.Process) -> bool:
        return self._rule.is_desktop_program(process)

    @property
    def is_unused(self) -> bool:
        """Whether it is known that no job, listed or not, is on the device.

        Leases and pods are ignored.
        """
        if self.closed_by == VerdictCode.NO_READING or not self._use_known:
            return False
        return not self._job_among(self.processes, self.unlisted_bytes, None, by_utilization=True)

    @property
    def unlisted_bytes(self) -> int:
        """The used memory that may be a job's, and that the listed processes do not account for."""
        return self.memory.unlisted

    @property
    def host_bytes(self) -> int:
        """The used memory that is the host's: its programs, or file cache that cannot be freed."""
        return self.memory.used - self._listed_bytes - self.memory.unlisted

    @property
    def capacity_bytes(self) -> int | None:
        """The largest lease that the device could take if it were empty, or None if unknown now.

        Where the driver counts its reserve as used, this is only known while the device is empty.
        """
        if self.usable_bytes is None or not self.memory.includes_reserve:
            return self.usable_bytes
        is_empty = self._processes_known and not self.processes and not self._rule.has_unlisted_use
        return self.usable_bytes - self.memory.used if is_empty else None

    @property
    def occupants_known(self) -> bool:
        """Whether both the device's processes and the pods that hold it could be listed."""
        maybe_held = self._placements.maybe_held
        return self._use_known and not any(device.uuid in maybe_held for device in self.devices)

    @cached_property
    def _use_known(self) -> bool:
        # Only the used memory can show a process that the driver does not list.
        is_unmeasured = has_failed(self.gpu, "mig_devices.memory" if self.is_mig else "memory")
        return self._processes_known and not (is_unmeasured or self._rule.lacks_readings)

    def occupant(self, requester: Reservation | None = None) -> str:
        """Return what keeps the device from being idle, in words, or "" if nothing does.

        The requester's own pod and processes do not count.
        """
        if self.leases:
            return _describe_lease(next(iter(self.leases)))
        return self.occupant_among(self.processes, self.unlisted_bytes, requester, is_now=True)

    def occupant_among(
        self,
        processes: Sequence[pb.Process],
        unlisted_bytes: int,
        requester: Reservation | None,
        *,
        is_now: bool,
    ) -> str:
        """Return the pod or process that keeps the device from being idle, in words, or "".

        Leases are ignored. The caller says which processes to consider, and how much memory has no
        listed process, so that it can ask about the device as it will be once its leases have
        ended. Utilization counts only if the question `is_now`. The requester's own pod and
        processes do not count.
        """
        owner, workload = (requester.owner, requester.workload) if requester else (None, None)
        own_pod = PodName(workload.pod_namespace, workload.pod_name) if workload else None
        for pod in (pod for device in self.devices for pod in self._pods_on(device)):
            if pod != own_pod:
                return f"the pod {pod.namespace}/{pod.name}"
        by_utilization = is_now and not self.is_used_by(owner)
        return self._job_among(processes, unlisted_bytes, owner, by_utilization=by_utilization)

    def _job_among(
        self,
        processes: Sequence[pb.Process],
        unlisted_bytes: int,
        owner: Owner | None,
        *,
        by_utilization: bool,
    ) -> str:
        """Return the job of anybody but `owner` that is on the device, in words, or ""."""
        others = [process for process in processes if owner not in self.owners_of(process)]
        if jobs := list(filter(self.is_job, others)):
            certain = list(filter(self._rule.is_job_at_any_size, jobs))
            words = _describe_process(max(certain or jobs, key=lambda process: process.used_bytes))
            return words if certain else f"{words}, which uses more than --idle-memory allows"
        return self._rule.other_use(others, unlisted_bytes, by_utilization=by_utilization)

    @cached_property
    def _largest_process(self) -> pb.Process | None:
        return max(self.processes, key=lambda process: process.used_bytes, default=None)

    def largest_user(self) -> str:
        """Return what takes the most memory, in words, or "" if nothing takes any."""
        users = []
        if lease := self._largest_lease:
            users.append((lease.size or 0, _describe_lease(lease)))
        if process := self._largest_process:
            users.append((process.used_bytes, _describe_process(process)))
        if self._rule.has_unlisted_use:
            users.append((self.unlisted_bytes, self._rule.unlisted_user))
        if self.host_bytes > 0:
            is_cache = self.memory.shows_hidden_jobs
            users.append((self.host_bytes, "the host's file cache" if is_cache else "the host"))
        return max(users, key=lambda user: user[0], default=(0, ""))[1]

    @property
    def available_bytes(self) -> int | None:
        """The size of the largest lease that fits now, or None while that is unknown."""
        if self.closed_by:
            return None if self.closed_by == VerdictCode.NO_READING else 0
        if self.leased_whole or (self.exclusive and self.occupant()):
            return 0
        if self.usable_bytes is None or (self.exclusive and not self.occupants_known):
            return None
        return max(0, self.usable_bytes - self._committed_bytes(self._usage()))

    def has_room_for(self, reservation: Reservation) -> bool:
        """Return whether a new lease fits. What its owner already uses here counts within it."""
        assert reservation.size is not None
        assert self.usable_bytes is not None
        absorbs_use = self.is_used_by(reservation.owner)
        usage = self._divide_usage([*self.leases, reservation]) if absorbs_use else self._usage()
        return self._committed_bytes(usage) + reservation.size <= self.usable_bytes

    def write_sharing(self, placement_time_ns: int | None, max_lease_bytes: int) -> None:
        """Set the `sharing` field of each device, whose leases may take this much of a snapshot."""
        usage, advertised = self._usage(), self._placements.advertised
        if (available := self.available_bytes) and self.held_back:
            available = 0
        uses = [*usage.by_lease.values(), *(used for _uuid, _workload, used in usage.by_workload)]
        occupied = bool(self.closed_by or self.held_back or self.leases or self.occupant())
        for device in self.devices:
            sharing = device.sharing
            sharing.CopyFrom(pb.Sharing(available_bytes=available, held_back=self.held_back))
            if advertised is not None:
                sharing.resource_name, sharing.replica_count = advertised.get(device.uuid, ("", 0))
            if self.closed_by != VerdictCode.NO_READING and (occupied or self.occupants_known):
                sharing.idle = not occupied
            if self.usable_bytes is not None and not is_mig_parent(device):
                sharing.unattributed_bytes = self.memory.used - sum(filter(None, uses))
            if placement_time_ns:
                sharing.placement_time.FromNanoseconds(placement_time_ns)
            if usage.by_workload or self.leases or self._pods_on(device):
                self._write_tenants(device, usage, max_lease_bytes // len(self.devices))

    def _write_tenants(
        self, device: pb.Gpu | pb.MigDevice, usage: _Usage, max_lease_bytes: int
    ) -> None:
        # A tenant without processes is only known to use nothing if every process was attributed.
        certain = all(self._attributions[process.pid].certain for process in self.processes)
        no_use = (
            0 if certain and self._processes_known and not self._rule.has_unlisted_use else None
        )
        tenants = device.sharing.tenants
        by_pod: defaultdict[PodName, list[pb.Tenant]] = defaultdict(list)
        for uuid, workload, used in usage.by_workload:
            if uuid == device.uuid:
                tenant = tenants.add(workload=workload, used_bytes=used)
                by_pod[PodName(workload.pod_namespace, workload.pod_name)].append(tenant)
        for pod, count in sorted(self._pods_on(device).items()):
            if len(by_pod[pod]) == 1:
                by_pod[pod][0].replica_count, by_pod[pod][0].container = count, pod.container
            else:
                # Either the pod has no processes, or it was recreated under the same name. The
                # kubelet gives no UID, so the replicas could then belong to either pod.
                workload = pb.Workload(pod_namespace=pod.namespace, pod_name=pod.name)
                used = None if by_pod[pod] else no_use
                tenants.add(
                    workload=workload, replica_count=count, used_bytes=used, container=pod.container
                )
        leases = (
            pb.Tenant(
                lease_holder=lease.holder,
                leased_bytes=lease.size,
                whole_device=lease.size is None or self.exclusive,
                workload=lease.workload,
                used_bytes=usage.by_lease.get(lease, no_use) if lease.owner else None,
                start_time=lease.start_time,
                user=lease.user,
                idle_since_time=_timestamp(lease.idle_since.get(uuid)),
                linger_end_time=lease.linger_end_time,
            )
            for lease, uuid in self.leases.items()
            if uuid == device.uuid
        )
        tenants.extend(listing.within(leases, max_lease_bytes))

    def _usage(self) -> _Usage:
        self._cached_usage = self._cached_usage or self._divide_usage(self.leases)
        return self._cached_usage

    def _divide_usage(self, leases: Iterable[Reservation]) -> _Usage:
        """Assign each process to the leases of its nearest owner, or else to its workload."""
        leases_by_owner: defaultdict[Owner | None, list[Reservation]] = defaultdict(list)
        for lease in leases:
            leases_by_owner[lease.owner].append(lease)
        leased: defaultdict[Owner, list[pb.Process]] = defaultdict(list)
        unleased: dict[tuple[str, tuple[Owner, ...]], tuple[pb.Workload, list[pb.Process]]] = {}
        for process in self.processes:
            owners, workload, *_rest = self._attributions[process.pid]
            if nearest := next((owner for owner in owners if owner in leases_by_owner), None):
                leased[nearest].append(process)
            elif workload:
                key = (process.mig_uuid or self.gpu.uuid, owners_of(workload))
                unleased.setdefault(key, (workload, []))[1].append(process)
        by_lease: dict[Reservation, int | None] = {}
        for owner, processes in leased.items():
            by_lease.update(_split_usage(_total_use(processes), leases_by_owner[owner]))
        by_workload = [
            (key[0], w, _total_use(processes)) for key, (w, processes) in unleased.items()
        ]
        return _Usage(by_lease, by_workload)

    def _committed_bytes(self, usage: _Usage) -> int:
        """Return all used memory plus the unused part of each lease.

        This is what the formula at the top of the module subtracts from the usable memory.
        """
        overlap = sum(min(lease.size or 0, used or 0) for lease, used in usage.by_lease.items())
        return self.memory.used + self.leased_bytes - overlap

    def _pods_on(self, device: pb.Gpu | pb.MigDevice) -> Mapping[PodName, int]:
        """Return the pods to which the kubelet gave replicas of a device, and how many."""
        return self._placements.holders.get(device.uuid, {})


def _timestamp(seconds: int | None) -> Timestamp | None:
    return None if seconds is None else Timestamp(seconds=seconds)


def _describe_lease(lease: Reservation) -> str:
    return f"a lease of {lease.holder[:MAX_NAME_IN_MESSAGE]}"


def _describe_process(process: pb.Process) -> str:
    """Return words such as "a process of alice, python3 (PID 4121)"."""
    if not process.name:
        return f"a process (PID {process.pid})"
    return f"a process of {process.user[:MAX_NAME_IN_MESSAGE]}, {process.name} (PID {process.pid})"


def _is_shared_by_mps(gpu: pb.Gpu, placements: Placements) -> bool:
    resource = (placements.advertised or {}).get(gpu.uuid)
    by_plugin = placements.uses_mps and resource and resource.replica_count > 1
    return bool(by_plugin) or any(p.name.startswith(MPS_SERVER_NAME) for p in gpu.processes)


def _total_use(processes: Sequence[pb.Process]) -> int | None:
    known = all(process.HasField("used_bytes") for process in processes)
    return sum(process.used_bytes for process in processes) if known else None


def _split_usage(
    used: int | None, leases: Sequence[Reservation]
) -> Iterator[tuple[Reservation, int | None]]:
    """Divide one owner's use among its leases, oldest first. The last takes any excess too."""
    for lease in leases:
        if used is None:
            yield lease, None
        else:
            part = used if lease is leases[-1] or lease.size is None else min(used, lease.size)
            used -= part
            yield lease, part


def _closed_by(gpu: pb.Gpu, is_mig: bool) -> VerdictCode | None:
    """Return why a device can take no work at all, or None if it can."""
    if gpu.health.state == pb.HEALTH_STATE_UNHEALTHY:
        return VerdictCode.UNHEALTHY
    is_mode_unknown = has_failed(gpu, "compute_mode", even_if_disabled=False)
    if gpu.health.state == pb.HEALTH_STATE_UNKNOWN or is_mode_unknown:
        return VerdictCode.NO_READING
    if gpu.compute_mode == pb.COMPUTE_MODE_PROHIBITED:
        return VerdictCode.PROHIBITED
    return VerdictCode.MIG_ENABLED if not is_mig and is_mig_parent(gpu) else None
