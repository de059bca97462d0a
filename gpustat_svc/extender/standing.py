"""How one node stands: whether it is shared, and what is charged to each of its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpustat_svc.extender.objects import Node, Pod
from gpustat_svc.extender.refusal import Refusal
from gpustat_svc.sharing.statement import GPU, SHARED, resource_names
from gpustat_svc.sources.source import memories_of
from gpustat_svc.v1.snapshot_pb2 import (
    COMPUTE_MODE_PROHIBITED,
    HEALTH_STATE_DEGRADED,
    HEALTH_STATE_HEALTHY,
    Gpu,
    MigDevice,
    Snapshot,
    Tenant,
)

# What it reads of a snapshot.
FIELDS = ("health.state", "memory", "compute_mode", "mig_enabled", "mig_devices", "sharing")
# Kubernetes rounds a pod's start time down to this.
START_TIME_STEP = 1.0


class Report(NamedTuple):
    """An agent's last word, and why that is not to be relied on, if it is not."""

    snapshot: Snapshot | None = None
    trouble: Refusal | None = Refusal("had a GPU agent that is yet to answer")


@dataclass(eq=False)
class Room:
    """The memory of one GPU, or one MIG GPU instance."""

    name: str
    devices: Sequence[Gpu | MigDevice]
    usable: int
    trouble: Refusal | None
    tenants: Sequence[Tenant]
    most_replicas: int | None  # That one pod could be given here.
    placed: int = 0  # Declared by pods that are known to be here.
    unplaced: int = 0  # Declared by pods that may be.
    # Both, and whatever is used or leased beyond them.
    charged: int = 0

    def share_of(self, replica_count: int) -> int:
        return min(replica_count, self.most_replicas or replica_count)


@dataclass
class Standing:
    shared: bool
    trouble: Refusal | None = None
    # For each of its resources that is shared, all that a replica of it could lie on.
    rooms: Mapping[str, Sequence[Room]] = field(default_factory=dict)
    # Some of its charges are for bindings that the watch is yet to show.
    unsettled: bool = False


def take_standing(node: Node, pods: Collection[Pod], report: Report) -> Standing:
    snapshot = report.snapshot or Snapshot()
    trouble = report.trouble or _hidden_gpus(node, snapshot)
    if not is_shared(node, snapshot, trusted=not trouble):
        return Standing(shared=False)
    if trouble:
        return Standing(shared=True, trouble=trouble)
    rooms = [_room(gpu, devices) for gpu in snapshot.gpus for devices in memories_of(gpu)]
    resources = {*node.allocatable, *(name for pod in pods for name in pod.replicas)}
    behind = {resource: _behind(resource, rooms, snapshot) for resource in resources}
    asked = snapshot.gpus[0].sharing.placement_time.ToNanoseconds() / 1e9 if snapshot.gpus else 0
    _charge(rooms, behind, pods, asked)
    shared = {
        name: behind[name] for name in node.allocatable if not _is_whole(name, node, behind[name])
    }
    return Standing(shared=True, rooms=shared)


def is_shared(node: Node, snapshot: Snapshot, *, trusted: bool) -> bool:
    """Even an agent that is now out of reach is believed where it said that the node is."""
    totals: Counter[str] = Counter()
    for resource, count in node.allocatable.items():
        totals[resource.removesuffix(SHARED)] += count
    if not totals:
        return False
    if any(count > node.labelled.get(name, count) for name, count in totals.items()):
        return True
    if any(device.sharing.replica_count > 1 for device in _devices(snapshot)):
        return True
    if all(name in node.labelled for name in totals):
        return False
    return not trusted or totals.total() > sum(len(g.mig_devices) or 1 for g in snapshot.gpus)


def _devices(snapshot: Snapshot) -> Iterator[Gpu | MigDevice]:
    for gpu in snapshot.gpus:
        yield gpu
        yield from gpu.mig_devices


def _hidden_gpus(node: Node, snapshot: Snapshot) -> Refusal | None:
    """A replica could lie on a GPU that the agent does not show."""
    summary = "had a GPU agent that does not show every GPU"
    if snapshot.filtering_active:
        return Refusal(summary, "unset its CUDA_VISIBLE_DEVICES")
    seen = sum(len(gpu.mig_devices) or 1 for gpu in snapshot.gpus)
    if seen < (labelled := node.labelled.get(GPU, 1)):
        return Refusal(summary, f"it shows {seen} of {labelled}")
    counted = sum(device.sharing.replica_count for device in _devices(snapshot))
    # Only the kubelet's own count is sure to be current.
    from_kubelet = snapshot.gpus[0].sharing.HasField("placement_time")
    if from_kubelet and 0 < counted < (advertised := sum(node.allocatable.values())):
        return Refusal(summary, f"it accounts for {counted} of {advertised} replicas")
    return None


def _room(gpu: Gpu, devices: Sequence[Gpu | MigDevice]) -> Room:
    first = devices[0]
    name = f"GPU {gpu.index}" if first is gpu else f"{first.uuid[:12]} on GPU {gpu.index}"
    tenants = [tenant for device in devices for tenant in device.sharing.tenants]
    trouble = None
    if gpu.health.state not in (HEALTH_STATE_HEALTHY, HEALTH_STATE_DEGRADED):
        trouble = Refusal("had a shared GPU that is unhealthy or cannot be read", name)
    elif gpu.compute_mode == COMPUTE_MODE_PROHIBITED:
        trouble = Refusal("had a shared GPU whose compute mode is Prohibited", name)
    elif not first.memory.HasField("total_bytes"):
        trouble = Refusal("had a shared GPU whose memory is unknown", name)
    elif any(tenant.whole_device for tenant in tenants):
        trouble = Refusal("had a shared GPU that is leased whole", name)
    replica_count = sum(device.sharing.replica_count for device in devices)
    return Room(
        name,
        devices,
        usable=first.memory.total_bytes - first.memory.reserved_bytes,
        trouble=trouble,
        tenants=tenants,
        most_replicas=replica_count if first.sharing.HasField("placement_time") else None,
        charged=first.sharing.unattributed_bytes + sum(map(_cost, tenants)),
    )


def _behind(resource: str, rooms: Sequence[Room], snapshot: Snapshot) -> list[Room]:
    """Where the agent does not name the resource, every device that could go by that name."""
    named = [r for r in rooms if any(d.sharing.resource_name == resource for d in r.devices)]
    if named:
        return named
    plain = resource.removesuffix(SHARED)
    names = resource_names(snapshot.gpus, "single" if plain == GPU else "mixed")
    uuids = {uuid for uuid, name in names if name == plain} | {""}  # The last has never been read.
    return [room for room in rooms if any(device.uuid in uuids for device in room.devices)]


def _is_whole(resource: str, node: Node, rooms: Sequence[Room]) -> bool:
    """A shared node may also have a resource that is not, such as MIG devices."""
    alone = all([device.sharing.replica_count for device in room.devices] == [1] for room in rooms)
    return alone and node.allocatable[resource] <= len(rooms)


def _charge(
    rooms: Sequence[Room], behind: Mapping[str, Sequence[Room]], pods: Collection[Pod], asked: float
) -> None:
    """Each pod costs the greater of what it declares, and what it uses or has leased."""
    by_name: defaultdict[tuple[str, str], list[tuple[Room, Tenant]]] = defaultdict(list)
    for room in rooms:
        for tenant in room.tenants:
            by_name[tenant.workload.pod_namespace, tenant.workload.pod_name].append((room, tenant))
    for pod in pods:
        own = [
            (room, tenant)
            for room, tenant in by_name.get((pod.namespace, pod.name), ())
            if tenant.workload.pod_uid in ("", pod.uid)
        ]
        held: Counter[Room] = Counter()
        paid: Counter[Room] = Counter()
        for room, tenant in own:
            held[room] += tenant.replica_count
            paid[room] += _cost(tenant)
        # The kubelet knows pods only by name, and names are reused. A list from before this pod
        # started, or with another count, may be of its predecessor.
        started = pod.start_time is not None and asked >= pod.start_time + START_TIME_STEP
        if not (placed := started and held.total() == sum(pod.replicas.values())):
            held.clear()
            for resource, count in pod.replicas.items():
                held.update({room: room.share_of(count) for room in behind[resource]})
        for room, count in held.items():
            declared = count * (pod.memory or 0)
            room.placed += declared * placed
            room.unplaced += declared * (not placed)
            room.charged += max(0, declared - paid[room])


def _cost(tenant: Tenant) -> int:
    return max(tenant.leased_bytes, tenant.used_bytes)
