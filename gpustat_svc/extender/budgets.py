"""What is charged to each GPU of a shared node."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpustat_svc.extender.rejection import Rejection
from gpustat_svc.kube.objects import GpuPod
from gpustat_svc.model.devices import is_usable
from gpustat_svc.v1.snapshot_pb2 import (
    COMPUTE_MODE_PROHIBITED,
    Gpu,
    MigDevice,
    Tenant,
)

# Kubernetes rounds a pod's start time down to this.
START_TIME_STEP = 1.0

Devices = Sequence[Gpu | MigDevice]


@dataclass(eq=False, slots=True)
class DeviceBudget:
    """The memory of one GPU, or one MIG GPU instance."""

    name: str
    usable: int = 0
    rejection: Rejection | None = None
    most_replicas: int | None = None  # That one pod could be given here.
    resources: tuple[str, ...] = ()  # The shared ones whose replicas could lie here.
    surely_declared: int = 0  # By pods that can be nowhere else.
    declared: int = 0  # By those, and by pods that may be here.
    charged: int = 0  # That, and whatever is used or leased beyond it.

    def share_of(self, replica_count: int) -> int:
        return min(replica_count, self.most_replicas or replica_count)


def empty_budget(gpu: Gpu, devices: Devices) -> DeviceBudget:
    """Of devices that share their memory."""
    first = devices[0]
    memory = first.memory
    budget = DeviceBudget(
        f"GPU {gpu.index}" if first is gpu else f"{first.uuid[:12]} on GPU {gpu.index}"
    )
    budget.usable = memory.total_bytes - memory.reserved_bytes
    if not is_usable(gpu):
        budget.rejection = Rejection(
            "had a shared GPU that is unhealthy or cannot be read", budget.name
        )
    elif gpu.compute_mode == COMPUTE_MODE_PROHIBITED:
        budget.rejection = Rejection(
            "had a shared GPU whose compute mode is Prohibited", budget.name
        )
    elif not memory.HasField("total_bytes"):
        budget.rejection = Rejection("had a shared GPU whose memory is unknown", budget.name)
    if first.sharing.HasField("placement_time"):
        budget.most_replicas = sum(device.sharing.replica_count for device in devices)
    return budget


def charge(
    budgets: Mapping[DeviceBudget, Devices],
    behind: Mapping[str, Sequence[DeviceBudget]],
    pods: Collection[GpuPod],
    asked: float,
) -> None:
    """Each pod costs the greater of what it declares, and what it uses or has leased."""
    tenants = _charge_use(budgets)
    for pod in pods:
        held: defaultdict[DeviceBudget, int] = defaultdict(int)
        paid: defaultdict[DeviceBudget, int] = defaultdict(int)
        for budget, tenant in tenants.get((pod.namespace, pod.name), ()):
            if tenant.workload.pod_uid in ("", pod.uid):
                held[budget] += tenant.replica_count
                paid[budget] += _cost(tenant)
        # The kubelet knows pods only by name, and names are reused. A list from before this pod
        # started, or with another count, may be of its predecessor.
        started = pod.start_time is not None and asked >= pod.start_time + START_TIME_STEP
        if not (placed := started and sum(held.values()) == sum(pod.replicas.values())):
            held.clear()
            for resource, count in pod.replicas.items():
                for budget in behind[resource]:
                    held[budget] += budget.share_of(count)
        for budget, count in held.items():
            declared = count * (pod.memory or 0)
            budget.surely_declared += declared * (placed or len(held) == 1)
            budget.declared += declared
            budget.charged += max(0, declared - paid[budget])


def tightest(budgets: Iterable[DeviceBudget]) -> list[DeviceBudget]:
    """Only those that can decide a refusal: a filter call visits every room in the cluster.

    A pod needs the same in rooms that are alike, so one that fits the worst of them fits all.
    """
    kept: list[DeviceBudget] = []
    alike = defaultdict(list)
    for budget in budgets:
        if budget.rejection:
            kept.append(budget)
        else:
            alike[budget.resources, budget.most_replicas].append(budget)
    for group in alike.values():
        fullest = min(group, key=lambda budget: budget.usable - budget.charged)
        group.insert(0, fullest)  # So that it wins ties.
        most_promised = min(group, key=lambda budget: budget.usable - budget.surely_declared)
        smallest = min(group, key=lambda budget: budget.usable)
        kept += dict.fromkeys([fullest, most_promised, smallest])
    return kept


def _charge_use(
    budgets: Mapping[DeviceBudget, Devices],
) -> dict[tuple[str, str], list[tuple[DeviceBudget, Tenant]]]:
    """Returns the tenants, by the namespace and name of their pods."""
    tenants = defaultdict(list)
    for budget, devices in budgets.items():
        budget.charged += devices[0].sharing.unattributed_bytes
        for device in devices:
            for tenant in device.sharing.tenants:
                budget.charged += _cost(tenant)
                if tenant.whole_device and not budget.rejection:
                    budget.rejection = Rejection(
                        "had a shared GPU that is leased whole", budget.name
                    )
                workload = tenant.workload
                tenants[workload.pod_namespace, workload.pod_name].append((budget, tenant))
    return tenants


def _cost(tenant: Tenant) -> int:
    return max(tenant.leased_bytes, tenant.used_bytes)
