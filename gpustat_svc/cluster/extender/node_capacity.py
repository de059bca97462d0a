"""Computes a node's capacity for shared-GPU pods from its Node, its pods and its agent's report."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.cluster.extender import budgets
from gpustat_svc.cluster.extender.budgets import DeviceBudget, MemoryGroup
from gpustat_svc.cluster.extender.rejection import Rejection
from gpustat_svc.cluster.kube.agents import AgentStatus
from gpustat_svc.cluster.kube.gpu_objects import GpuNode, GpuPod
from gpustat_svc.cluster.kube.sharing import (
    device_count,
    has_all_labels,
    is_shared_by_labels,
    replica_counts,
)
from gpustat_svc.model.devices import memory_groups
from gpustat_svc.model.resources import GPU, SHARED, resource_names
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# The fields of a snapshot that admission reads.
FIELDS = ("health.state", "memory", "compute_mode", "mig_enabled", "mig_devices", "sharing")


class AgentReport(NamedTuple):
    """An agent's latest snapshot, with a rejection if the snapshot is missing or unreliable."""

    snapshot: Snapshot | None = None
    rejection: Rejection | None = Rejection("had a GPU agent that has not answered yet")


def agent_report(status: AgentStatus) -> AgentReport:
    if status.problem:
        rejection = Rejection(f"had a GPU agent {status.problem}", status.detail)
        return AgentReport(status.snapshot, rejection)
    is_recovering = status.snapshot and status.snapshot.recovering
    waiting = "had a GPU agent that is waiting for leases to be reclaimed"
    return AgentReport(status.snapshot, Rejection(waiting) if is_recovering else None)


@dataclass(slots=True)
class NodeCapacity:
    """All that admission needs to know about a node. A node that is not shared admits every pod."""

    shared: bool
    rejection: Rejection | None = None  # Set if the agent's report is unreliable.
    budgets: Sequence[DeviceBudget] = ()
    # The labels do not confirm that the node is shared, and the agent's next report may deny it.
    may_be_unshared: bool = False
    # Some charges are for pods whose Bindings the pod watch has not confirmed.
    has_assumed_pods: bool = False


def compute_capacity(node: GpuNode, pods: Collection[GpuPod], report: AgentReport) -> NodeCapacity:
    """Return a node's capacity with the given pods charged to it."""
    snapshot = report.snapshot or Snapshot()
    rejection = report.rejection or _check_all_gpus_visible(node, snapshot)
    by_labels = is_shared_by_labels(node)
    if not by_labels and not _is_shared_by_agent(node, snapshot, reliable=not rejection):
        return NodeCapacity(shared=False)
    if rejection:
        return NodeCapacity(shared=True, rejection=rejection, may_be_unshared=not by_labels)
    tightest = budgets.tightest(_shared_budgets(node, pods, snapshot))
    # When time-slicing is turned off, the node's allocatable count falls before the agent's count.
    agent_lags = not by_labels and sum(replica_counts(snapshot)) > sum(node.allocatable.values())
    return NodeCapacity(shared=True, budgets=tightest, may_be_unshared=agent_lags)


def _shared_budgets(
    node: GpuNode, pods: Collection[GpuPod], snapshot: Snapshot
) -> list[DeviceBudget]:
    """Return the charged budget of every device that backs a shared resource."""
    gpus = snapshot.gpus
    groups = {budgets.empty_budget(gpu, g): g for gpu in gpus for g in memory_groups(gpu)}
    resources = {*node.allocatable, *(name for pod in pods for name in pod.replicas)}
    by_resource = {name: _backing_budgets(name, groups, snapshot) for name in resources}
    placement_time = gpus[0].sharing.placement_time.ToNanoseconds() / 1e9 if gpus else 0
    tenants = budgets.charge_tenants(groups)
    for pod in pods:
        same_name = tenants.get((pod.namespace, pod.name), ())
        budgets.charge_pod(pod, same_name, by_resource, placement_time)
    for resource, count in node.allocatable.items():
        if not (backing := by_resource[resource]):
            unknown = Rejection(f"had a GPU agent that knows no device behind {resource}")
            groups[DeviceBudget(resource, rejection=unknown, resources=(resource,))] = ()
        elif not _is_exclusive(count, [groups[budget] for budget in backing]):
            for budget in backing:
                budget.resources += (resource,)
    return [budget for budget in groups if budget.resources]


def _is_shared_by_agent(node: GpuNode, snapshot: Snapshot, *, reliable: bool) -> bool:
    """Return whether the agent shows that the node is shared, or nothing can rule that out.

    Replicas count even in an unreliable snapshot, so a node stays shared when its agent goes down.
    """
    if not node.allocatable:
        return False
    if any(count > 1 for count in replica_counts(snapshot)):
        return True
    if has_all_labels(node):
        return False
    return not reliable or sum(node.allocatable.values()) > device_count(snapshot)


def _check_all_gpus_visible(node: GpuNode, snapshot: Snapshot) -> Rejection | None:
    """Return a rejection if a replica could be on a GPU that the agent does not show."""
    summary = "had a GPU agent that does not show every GPU"
    if snapshot.filtering_active:
        return Rejection(summary, "unset its CUDA_VISIBLE_DEVICES")
    if (visible := device_count(snapshot)) < (labelled := node.label_counts.get(GPU, 1)):
        return Rejection(summary, f"it shows {visible} of {labelled}")
    counted, advertised = sum(replica_counts(snapshot)), sum(node.allocatable.values())
    # Only replica counts from the kubelet are sure to be current. A config file may be outdated.
    if snapshot.gpus[0].sharing.HasField("placement_time") and 0 < counted < advertised:
        return Rejection(summary, f"it accounts for {counted} of {advertised} replicas")
    return None


def _backing_budgets(
    resource: str, groups: Mapping[DeviceBudget, MemoryGroup], snapshot: Snapshot
) -> list[DeviceBudget]:
    """Return the budgets of the devices that back a resource.

    If the agent gives no device that resource name, return all that the plugin could have given it.
    """
    devices = [(budget, device) for budget, group in groups.items() for device in group]
    if named := {budget: None for budget, d in devices if d.sharing.resource_name == resource}:
        return list(named)
    base_name = resource.removesuffix(SHARED)
    names = resource_names(snapshot.gpus, "single" if base_name == GPU else "mixed")
    # A GPU that has never been readable has an empty UUID, and could back any resource.
    uuids = {uuid for uuid, name in names if name == base_name} | {""}
    return list({budget: None for budget, device in devices if device.uuid in uuids})


def _is_exclusive(allocatable: int, groups: Sequence[MemoryGroup]) -> bool:
    """Return whether each unit of a resource has its memory to itself, and so needs no admission.

    A shared node can have such a resource too, such as MIG devices beside time-sliced GPUs.
    """
    counts = ([device.sharing.replica_count for device in group] for group in groups)
    return allocatable <= len(groups) and all(count == [1] for count in counts)
