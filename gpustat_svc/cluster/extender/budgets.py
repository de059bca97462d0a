"""The memory budget of each GPU on a shared node, and what is charged to it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpustat_svc.cluster.extender.rejection import Rejection
from gpustat_svc.cluster.kube.gpu_objects import GpuPod
from gpustat_svc.model.devices import is_usable
from gpustat_svc.v1.snapshot_pb2 import COMPUTE_MODE_PROHIBITED, Gpu, MigDevice, Tenant

# Kubernetes rounds a pod's startTime down to a whole second.
START_TIME_PRECISION_SECONDS = 1.0

# Devices that share one memory: a whole GPU, or the MIG devices of one GPU instance.
MemoryGroup = Sequence[Gpu | MigDevice]


@dataclass(eq=False, slots=True)
class DeviceBudget:
    """The memory of one GPU or MIG GPU instance, and the charges against it, in bytes."""

    name: str
    usable: int = 0
    rejection: Rejection | None = None  # Set if no pod may be placed here, whatever its size.
    max_replicas: int | None = None  # The replicas that are on this device, if that is known.
    resources: tuple[str, ...] = ()  # The shared resources that may have replicas on this device.
    declared_placed: int = 0  # Declared by pods that are certainly on this device.
    declared: int = 0  # `declared_placed`, plus what unplaced pods that may be here declare.
    charged: int = 0  # `declared`, plus whatever is used or leased beyond the declarations.

    def cap_replicas(self, requested: int) -> int:
        """Return how many of a pod's replicas could be on this device."""
        return min(requested, self.max_replicas or requested)


def empty_budget(gpu: Gpu, devices: MemoryGroup) -> DeviceBudget:
    """Return the budget of one of a GPU's memory groups, with nothing charged yet."""
    first = devices[0]
    name = f"GPU {gpu.index}" if first is gpu else f"{first.uuid[:12]} on GPU {gpu.index}"
    budget = DeviceBudget(name, first.memory.total_bytes - first.memory.reserved_bytes)
    if not is_usable(gpu):
        budget.rejection = Rejection("had a shared GPU that is unhealthy or cannot be read", name)
    elif gpu.compute_mode == COMPUTE_MODE_PROHIBITED:
        budget.rejection = Rejection("had a shared GPU whose compute mode is Prohibited", name)
    elif not first.memory.HasField("total_bytes"):
        budget.rejection = Rejection("had a shared GPU whose memory is unknown", name)
    if first.sharing.HasField("placement_time"):  # Only the kubelet's count is sure to be current.
        budget.max_replicas = sum(device.sharing.replica_count for device in devices)
    return budget


def charge_tenants(
    budgets: Mapping[DeviceBudget, MemoryGroup],
) -> dict[tuple[str, str], list[tuple[DeviceBudget, Tenant]]]:
    """Charge all memory that is used or leased. Return the tenants by pod namespace and name."""
    tenants = defaultdict(list)
    for budget, devices in budgets.items():
        budget.charged += devices[0].sharing.unattributed_bytes
        for tenant in (tenant for device in devices for tenant in device.sharing.tenants):
            budget.charged += _cost(tenant)
            if tenant.whole_device and not budget.rejection:
                budget.rejection = Rejection("had a shared GPU that is leased whole", budget.name)
            workload = tenant.workload
            tenants[workload.pod_namespace, workload.pod_name].append((budget, tenant))
    return tenants


def charge_pod(
    pod: GpuPod,
    tenants: Iterable[tuple[DeviceBudget, Tenant]],
    budgets_by_resource: Mapping[str, Collection[DeviceBudget]],
    placement_time: float,
) -> None:
    """Charge whatever a pod declares beyond what its tenants have already been charged.

    The pod thus costs the greater of its declaration and its use. `tenants` are those with the
    pod's name. An unplaced pod, whose GPU is not known, is charged to every GPU that it may be on.
    """
    replicas: defaultdict[DeviceBudget, int] = defaultdict(int)
    already_charged: defaultdict[DeviceBudget, int] = defaultdict(int)
    for budget, tenant in tenants:
        if tenant.workload.pod_uid in ("", pod.uid):
            replicas[budget] += tenant.replica_count
            already_charged[budget] += _cost(tenant)
    # The kubelet lists pods by name, without UIDs, which allows this race:
    #   1. The agent lists the kubelet's pods at `placement_time`, and finds pod "a" on GPU 0.
    #   2. That pod is deleted, and a new pod "a" is bound and starts on GPU 1.
    #   3. The old list would charge the new pod to GPU 0, and GPU 1 would be over-committed.
    # So a list counts only if it was taken after the pod started, and has the pod's replica count.
    is_placed = (
        pod.start_time is not None
        and placement_time >= pod.start_time + START_TIME_PRECISION_SECONDS
        and sum(replicas.values()) == sum(pod.replicas.values())
    )
    if not is_placed:
        replicas.clear()
        for resource, count in pod.replicas.items():
            for budget in budgets_by_resource[resource]:
                replicas[budget] += budget.cap_replicas(count)
    for budget, count in replicas.items():
        declared = count * (pod.memory or 0)
        budget.declared_placed += declared if is_placed or len(replicas) == 1 else 0
        budget.declared += declared
        budget.charged += max(0, declared - already_charged[budget])


def tightest(budgets: Collection[DeviceBudget]) -> list[DeviceBudget]:
    """Return only the budgets that can decide a rejection, to keep filter calls fast.

    A pod requests the same bytes from all budgets with the same resources and replica count. So in
    each such group, only the worst budget for each of admission's comparisons matters.
    """
    kept = [budget for budget in budgets if budget.rejection]
    groups = defaultdict(list)
    for budget in budgets:
        if not budget.rejection:
            groups[budget.resources, budget.max_replicas].append(budget)
    for group in groups.values():
        fullest = min(group, key=lambda budget: budget.usable - budget.charged)
        group.insert(0, fullest)  # The fullest then wins ties below, and fewer budgets are kept.
        most_declared = min(group, key=lambda budget: budget.usable - budget.declared_placed)
        smallest = min(group, key=lambda budget: budget.usable)
        kept += dict.fromkeys([fullest, most_declared, smallest])
    return kept


def _cost(tenant: Tenant) -> int:
    return max(tenant.leased_bytes, tenant.used_bytes)
