"""The evidence that a node's GPUs are advertised as replicas, from its Node and from its agent."""

from collections import Counter

from gpustat_svc.cluster.kube.gpu_objects import GpuNode
from gpustat_svc.model.resources import SHARED
from gpustat_svc.v1.snapshot_pb2 import Snapshot


def is_shared_by_labels(node: GpuNode) -> bool:
    """Return whether the node advertises more of a resource than its labels count devices."""
    totals: Counter[str] = Counter()
    for resource, count in node.allocatable.items():
        totals[resource.removesuffix(SHARED)] += max(count, node.capacity.get(resource, 0))
    return any(count > node.label_counts.get(name, count) for name, count in totals.items())


def has_all_labels(node: GpuNode) -> bool:
    """Return whether a label counts the devices behind each resource that the node advertises."""
    return all(resource.removesuffix(SHARED) in node.label_counts for resource in node.allocatable)


def device_count(snapshot: Snapshot) -> int:
    return sum(len(gpu.mig_devices) or 1 for gpu in snapshot.gpus)


def replica_counts(snapshot: Snapshot) -> list[int]:
    """Return the replica count of every GPU and MIG device."""
    counts = [gpu.sharing.replica_count for gpu in snapshot.gpus]
    return counts + [mig.sharing.replica_count for gpu in snapshot.gpus for mig in gpu.mig_devices]
