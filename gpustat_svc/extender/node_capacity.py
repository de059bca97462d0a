"""How one node stands: whether it is shared, whether its agent is believed, and its rooms."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.extender.budgets import DeviceBudget, Devices, charge, empty_budget, tightest
from gpustat_svc.extender.rejection import Rejection
from gpustat_svc.kube.objects import GpuNode, GpuPod
from gpustat_svc.model.devices import memory_groups
from gpustat_svc.model.resources import GPU, SHARED, resource_names
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Snapshot

# What it reads of a snapshot.
FIELDS = ("health.state", "memory", "compute_mode", "mig_enabled", "mig_devices", "sharing")


class AgentReport(NamedTuple):
    """An agent's last word, and why that is not to be relied on, if it is not."""

    snapshot: Snapshot | None = None
    rejection: Rejection | None = Rejection("had a GPU agent that is yet to answer")


@dataclass(slots=True)
class NodeCapacity:
    shared: bool
    rejection: Rejection | None = None
    budgets: Sequence[DeviceBudget] = ()
    # It may prove not to be shared, with no event in the cluster.
    doubtful: bool = False
    # Some of its charges are for bindings that the watch is yet to show.
    unsettled: bool = False


def compute_capacity(node: GpuNode, pods: Collection[GpuPod], report: AgentReport) -> NodeCapacity:
    snapshot = report.snapshot or Snapshot()
    rejection = report.rejection or _hidden_gpus(node, snapshot)
    by_label = _exceeds_its_labels(node)
    if not by_label and not _is_shared_by_agent(node, snapshot, trusted=not rejection):
        return NodeCapacity(shared=False)
    if rejection:
        return NodeCapacity(shared=True, rejection=rejection, doubtful=not by_label)
    budgets = {
        empty_budget(gpu, group): group for gpu in snapshot.gpus for group in memory_groups(gpu)
    }
    resources = {*node.allocatable, *(name for pod in pods for name in pod.replicas)}
    behind = {resource: _behind(resource, budgets, snapshot) for resource in resources}
    asked = snapshot.gpus[0].sharing.placement_time.ToNanoseconds() / 1e9 if snapshot.gpus else 0
    charge(budgets, behind, pods, asked)
    for resource, count in node.allocatable.items():
        if not behind[resource]:
            unknown = Rejection(f"had a GPU agent that knows no device behind {resource}")
            budgets[DeviceBudget(resource, rejection=unknown, resources=(resource,))] = ()
        elif not _is_whole(count, [budgets[budget] for budget in behind[resource]]):
            for budget in behind[resource]:
                budget.resources += (resource,)
    # As time-slicing is turned off, the node's count falls a moment before the agent's.
    doubtful = not by_label and _replica_count(snapshot) > sum(node.allocatable.values())
    return NodeCapacity(
        True, budgets=tightest(r for r in budgets if r.resources), doubtful=doubtful
    )


def _exceeds_its_labels(node: GpuNode) -> bool:
    totals: Counter[str] = Counter()
    for resource, count in node.allocatable.items():
        totals[resource.removesuffix(SHARED)] += max(count, node.capacity.get(resource, 0))
    return any(count > node.labelled.get(name, count) for name, count in totals.items())


def _is_shared_by_agent(node: GpuNode, snapshot: Snapshot, *, trusted: bool) -> bool:
    """Even an agent that is now out of reach is believed where it said that the node is."""
    if not node.allocatable:
        return False
    if any(device.sharing.replica_count > 1 for device in _devices(snapshot)):
        return True
    if all(resource.removesuffix(SHARED) in node.labelled for resource in node.allocatable):
        return False
    return not trusted or sum(node.allocatable.values()) > _device_count(snapshot)


def _device_count(snapshot: Snapshot) -> int:
    return sum(len(gpu.mig_devices) or 1 for gpu in snapshot.gpus)


def _replica_count(snapshot: Snapshot) -> int:
    return sum(device.sharing.replica_count for device in _devices(snapshot))


def _devices(snapshot: Snapshot) -> Iterator[Gpu | MigDevice]:
    for gpu in snapshot.gpus:
        yield gpu
        yield from gpu.mig_devices


def _hidden_gpus(node: GpuNode, snapshot: Snapshot) -> Rejection | None:
    """A replica could lie on a GPU that the agent does not show."""
    summary = "had a GPU agent that does not show every GPU"
    if snapshot.filtering_active:
        return Rejection(summary, "unset its CUDA_VISIBLE_DEVICES")
    seen = _device_count(snapshot)
    if seen < (labelled := node.labelled.get(GPU, 1)):
        return Rejection(summary, f"it shows {seen} of {labelled}")
    counted = _replica_count(snapshot)
    # Only the kubelet's own count is sure to be current.
    from_kubelet = snapshot.gpus[0].sharing.HasField("placement_time")
    if from_kubelet and 0 < counted < (advertised := sum(node.allocatable.values())):
        return Rejection(summary, f"it accounts for {counted} of {advertised} replicas")
    return None


def _behind(
    resource: str, budgets: Mapping[DeviceBudget, Devices], snapshot: Snapshot
) -> list[DeviceBudget]:
    """Where the agent does not name the resource, every device that could go by that name."""
    devices = [(budget, device) for budget, group in budgets.items() for device in group]
    if named := {budget: None for budget, d in devices if d.sharing.resource_name == resource}:
        return list(named)
    plain = resource.removesuffix(SHARED)
    names = resource_names(snapshot.gpus, "single" if plain == GPU else "mixed")
    uuids = {uuid for uuid, name in names if name == plain} | {""}  # The last has never been read.
    return list({budget: None for budget, device in devices if device.uuid in uuids})


def _is_whole(advertised: int, groups: Sequence[Devices]) -> bool:
    """A shared node may also have a resource that is not, such as MIG devices."""
    return advertised <= len(groups) and all(
        [device.sharing.replica_count for device in group] == [1] for group in groups
    )
