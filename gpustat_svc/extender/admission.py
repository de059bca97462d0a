"""Worst-case admission: a pod must fit on every GPU that the kubelet could give it.

charged(gpu) + unplaced + request ≤ usable(gpu)
"""

from gpustat_svc.extender.budgets import DeviceBudget
from gpustat_svc.extender.node_capacity import NodeCapacity
from gpustat_svc.extender.rejection import Rejection, RetryOn
from gpustat_svc.kube.objects import ANNOTATION, GpuPod

_HOW = "a size for each replica in MiB or like 8Gi"
_FULL = f"had too much {ANNOTATION} declared by other pods"
_UNDECLARED = Rejection(
    f"had shared GPUs so the pod needs a {ANNOTATION} annotation with {_HOW}",
    retry_on=RetryOn.POD_UPDATED,
)


def check_admission(pod: GpuPod, capacity: NodeCapacity) -> Rejection | None:
    refusal = _longest_refusal(pod, capacity)
    if refusal and capacity.doubtful:
        return capacity.rejection or refusal._replace(retry_on=RetryOn.BACKOFF)
    return refusal


def _longest_refusal(pod: GpuPod, capacity: NodeCapacity) -> Rejection | None:
    """Until that one ends, the others are moot."""
    if capacity.rejection:
        return _undeclared(pod) or capacity.rejection
    worst = None
    for budget in capacity.budgets:
        share = 0
        for resource in budget.resources:
            share += budget.share_of(pod.replicas.get(resource, 0))
        if not share:
            continue
        if undeclared := _undeclared(pod):
            return undeclared
        refusal = budget.rejection or _shortage(
            budget, share * (pod.memory or 0), capacity.unsettled
        )
        if refusal and (not worst or refusal.retry_on > worst.retry_on):
            worst = refusal
    return worst


def _undeclared(pod: GpuPod) -> Rejection | None:
    if pod.malformed:
        summary = f"had shared GPUs and the pod's {ANNOTATION} annotation {pod.malformed} is not"
        return Rejection(f"{summary} {_HOW}", retry_on=RetryOn.POD_UPDATED)
    return _UNDECLARED if pod.memory is None else None


def _shortage(budget: DeviceBudget, need: int, unsettled: bool) -> Rejection | None:
    if budget.charged + need <= budget.usable:
        return None
    if need > budget.usable:
        detail = (
            f"{budget.name} holds {_mi(budget.usable)} and the pod could need {_mi(need)} on it"
        )
        return Rejection("had a shared GPU that is too small", detail, RetryOn.POD_UPDATED)
    left = _mi(max(0, budget.usable - budget.charged))
    detail = f"{budget.name} has {left} of {_mi(budget.usable)} left and the pod needs {_mi(need)}"
    if budget.declared + need <= budget.usable:
        return Rejection("had too much GPU memory in use or leased", detail)
    # On one of several GPUs, an unplaced pod may soon prove to be on another.
    lasting = not unsettled and budget.surely_declared + need > budget.usable
    return Rejection(_FULL, detail, RetryOn.POD_REMOVED if lasting else RetryOn.BACKOFF)


def _mi(size: int) -> str:
    return f"{size >> 20}Mi"  # No commas, which the scheduler puts between reasons.
