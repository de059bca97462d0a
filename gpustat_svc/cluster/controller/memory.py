"""Works out how much GPU memory a node advertises as an extended resource. Sizes are in MiB.

The kubelet picks a pod's replica after the pod is bound, so all pods could end up on one GPU. A
node therefore advertises the memory of its smallest GPU, and not the sum.

A pod that declares memory without requesting the resource, as one from before the admission
policies may, is counted only once it is bound.
"""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from gpustat_svc.cluster.kube import gpu_objects, sharing
from gpustat_svc.cluster.kube.agents import AgentStatus
from gpustat_svc.cluster.kube.gpu_objects import GpuNode
from gpustat_svc.cluster.kube.objects import Json, parse_quantity
from gpustat_svc.model.devices import is_mig_parent, mig_query_failed
from gpustat_svc.model.resources import GPU, SHARED
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Snapshot

# This names the resource, and also the label that marks a shared node and has its GPU's size. The
# label is how the controller still knows that size while the agent is away.
RESOURCE = "gpustat-svc/gpu-memory"
_DEVICE_FIELDS = ("memory.total_bytes", "memory.reserved_bytes", "sharing.replica_count")
FIELDS = ("mig_enabled", "missing", *_DEVICE_FIELDS, *(f"mig_devices.{f}" for f in _DEVICE_FIELDS))
# These are annotations of KAI Scheduler.
_FRACTION, _DEVICE_COUNT = "gpu-fraction", "gpu-fraction-num-devices"
_OF_CONTAINER = re.compile(r"nvidia\.com/container\.(.+)\.gpu-memory\.(?:request|limit)")
_MIB = 1 << 20


class Advertisement(NamedTuple):
    """A Node's label and resource. Each is None if the Node lacks it."""

    size: int | None = None
    capacity: int | None = None
    allocatable: int | None = None

    @classmethod
    def of(cls, node: Json) -> "Advertisement":
        status = node.get("status") or {}
        places = node["metadata"].get("labels"), status.get("capacity"), status.get("allocatable")
        texts = ((place or {}).get(RESOURCE) for place in places)
        return cls(*(None if text is None else parse_quantity(text) or 0 for text in texts))

    def patch(self, uid: str) -> Json:
        """Return the patch for a Node's status, which can also change its labels."""
        size, capacity, allocatable = ({RESOURCE: None if n is None else str(n)} for n in self)
        status = {"capacity": capacity, "allocatable": allocatable}
        return {"metadata": {"uid": uid, "labels": size}, "status": status}


class PodMemory(NamedTuple):
    """What a bound pod requests of the resource, and what its annotations declare."""

    requested: int = 0
    declared: int = 0
    declared_gpus: float = 0  # The declaration of a pod that gives it as a fraction of a GPU.
    running: int = 0  # What it requests, once its kubelet has started it.

    @classmethod
    def of(cls, pod: Json) -> "PodMemory":
        annotations = pod["metadata"].get("annotations") or {}
        requests = gpu_objects.pod_requests(pod["spec"], RESOURCE)
        requested = requests.pop(RESOURCE, 0)
        count = parse_quantity(annotations.get(_DEVICE_COUNT, "")) or sum(requests.values()) or 1
        size = gpu_objects.parse_gpu_memory(annotations.get(gpu_objects.ANNOTATION, "")) or 0
        size = size or (0 if requested else _size_by_containers(annotations))
        fraction = 0 if requested or size else _parse_fraction(annotations.get(_FRACTION, ""))
        running = requested if (pod.get("status") or {}).get("phase") == "Running" else 0
        return cls(requested, count * math.ceil(size / _MIB), count * fraction, running)

    def beyond_request(self, gpu_size: int) -> int:
        """Return the part of the declaration that no scheduler counts."""
        return max(0, self.declared + math.ceil(self.declared_gpus * gpu_size) - self.requested)


def is_overcommitted(advertisement: Advertisement, pods: Collection[PodMemory]) -> bool:
    """Return whether a node advertises more than it has, because its pods request that much."""
    size, amount = advertisement.size or 0, advertisement.capacity or 0
    return size > 0 and amount > max(0, size - sum(pod.beyond_request(size) for pod in pods))


def wanted_advertisement(
    node: GpuNode | None, status: AgentStatus, pods: Collection[PodMemory], current: Advertisement
) -> Advertisement:
    """Return what a node should advertise. `node` is None for one without GPUs."""
    snapshot = status.snapshot if status.snapshot and not status.problem else Snapshot()
    is_shared = _is_shared(node, snapshot) if node else False
    if is_shared is None:
        is_shared = current.size is not None
    if not (node and is_shared):
        rest = _least_amount(pods, current.capacity) if current.capacity else 0
        return Advertisement(None, rest or None, rest or None)
    sizes = [_size_of(d) for d in _shared_devices(snapshot) if d.memory.HasField("total_bytes")]
    size = min(sizes if _is_complete(node, snapshot) else [*sizes, current.size or 0])
    least = _least_amount(pods, size if current.capacity is None else current.capacity)
    amount = max(least, size - sum(pod.beyond_request(size) for pod in pods))
    return Advertisement(size, amount, amount)


def _least_amount(pods: Collection[PodMemory], offered: int) -> int:
    """Return what the bound pods request, because a restarted kubelet ends those that lack it.

    A pod that names its node is bound even if it does not fit. It must not raise the amount above
    what was offered, since the kubelet may reject it, and the scheduler would then fill its place.
    """
    return max(min(sum(pod.requested for pod in pods), offered), sum(pod.running for pod in pods))


def _is_shared(node: GpuNode, snapshot: Snapshot) -> bool | None:
    """Return None if that cannot be told, as while the device plugin or the kubelet restarts."""
    if not node.allocatable:
        return None
    if sharing.has_all_labels(node) and not sharing.is_shared_by_labels(node):
        return False
    if any(count > 1 for count in sharing.replica_counts(snapshot)):
        return True
    # What is advertised beyond the devices that are counted may also be GPUs that have been lost.
    if snapshot.conditions:
        return None
    if _is_complete(node, snapshot):
        return sum(node.capacity.values()) > sharing.device_count(snapshot)
    for resource, count in node.allocatable.items():
        labelled = node.label_counts.get(resource.removesuffix(SHARED), count)
        if count >= 2 * max(labelled, sharing.device_count(snapshot)):
            return True
    return None


def _is_complete(node: GpuNode, snapshot: Snapshot) -> bool:
    """Return whether a snapshot has the size of every device that a pod could get."""
    devices = _devices(snapshot)
    return (
        bool(devices)
        and not snapshot.filtering_active
        and sharing.device_count(snapshot) >= node.label_counts.get(GPU, 1)
        and not any(map(mig_query_failed, snapshot.gpus))
        and all(device.memory.HasField("total_bytes") for device in devices)
    )


def _devices(snapshot: Snapshot) -> list[Gpu | MigDevice]:
    whole = (gpu for gpu in snapshot.gpus if not is_mig_parent(gpu))
    return [*whole, *(device for gpu in snapshot.gpus for device in gpu.mig_devices)]


def _shared_devices(snapshot: Snapshot) -> list[Gpu | MigDevice]:
    """Return the devices, without the MIG devices that pods get whole beside shared ones."""
    devices = _devices(snapshot)
    if not any(device.sharing.replica_count > 1 for device in devices):
        return devices
    return [d for d in devices if isinstance(d, Gpu) or d.sharing.replica_count != 1]


def _size_by_containers(annotations: Json) -> int:
    """Return the bytes that a pod declares for its containers, each by its request or its limit."""
    sizes: dict[str, int] = {}
    for key, text in sorted(annotations.items()):  # A request comes after its limit.
        if match := _OF_CONTAINER.fullmatch(key):
            sizes[match[1]] = gpu_objects.parse_gpu_memory(text) or 0
    return sum(sizes.values())


def _size_of(device: Gpu | MigDevice) -> int:
    return (device.memory.total_bytes - device.memory.reserved_bytes) // _MIB


def _parse_fraction(text: str) -> float:
    try:
        return fraction if 0 < (fraction := float(text)) <= 1 else 0
    except ValueError:
        return 0
