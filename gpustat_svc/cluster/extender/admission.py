"""Worst-case admission: a pod must fit on every GPU that the kubelet could give it.

For each such GPU, the rule is: charged + request ≤ usable. `budgets` computes the charges.
"""

from gpustat_svc.cluster.extender.budgets import DeviceBudget
from gpustat_svc.cluster.extender.node_capacity import NodeCapacity
from gpustat_svc.cluster.extender.rejection import Rejection, RetryOn
from gpustat_svc.cluster.kube.gpu_objects import ANNOTATION, GpuPod

_SIZE_HINT = "a size for each replica in MiB or like 8Gi"
_NO_ANNOTATION = f"had shared GPUs so the pod needs a {ANNOTATION} annotation with {_SIZE_HINT}"
_FULL = f"had too much {ANNOTATION} declared by other pods"


def check_admission(pod: GpuPod, capacity: NodeCapacity) -> Rejection | None:
    """Return why a node does not admit a pod, or None if it does."""
    rejection = _longest_lasting_rejection(pod, capacity)
    if rejection and capacity.may_be_unshared:
        # No cluster event occurs if the node turns out not to be shared, so the retry is timed.
        return capacity.rejection or rejection._replace(retry_on=RetryOn.BACKOFF)
    return rejection


def _longest_lasting_rejection(pod: GpuPod, capacity: NodeCapacity) -> Rejection | None:
    """Return the rejection with the latest `retry_on` among those of the node's GPUs.

    The pod must fit on every GPU, so a retry is useless until that rejection has ended.
    """
    if capacity.rejection:
        return _check_annotation(pod) or capacity.rejection
    worst = None
    for budget in capacity.budgets:
        replica_count = 0
        for resource in budget.resources:
            replica_count += budget.cap_replicas(pod.replicas.get(resource, 0))
        if not replica_count:
            continue
        if invalid := _check_annotation(pod):
            return invalid
        request = replica_count * (pod.memory or 0)
        rejection = budget.rejection or _check_memory(budget, request, capacity.has_assumed_pods)
        if rejection and (not worst or rejection.retry_on > worst.retry_on):
            worst = rejection
    return worst


def _check_annotation(pod: GpuPod) -> Rejection | None:
    """Return a rejection unless the pod declares its memory, or a default applies."""
    if pod.invalid_annotation:
        summary = f"had shared GPUs and the pod's {ANNOTATION} annotation {pod.invalid_annotation}"
        return Rejection(f"{summary} is not {_SIZE_HINT}", retry_on=RetryOn.POD_UPDATED)
    return Rejection(_NO_ANNOTATION, retry_on=RetryOn.POD_UPDATED) if pod.memory is None else None


def _check_memory(budget: DeviceBudget, request: int, has_assumed_pods: bool) -> Rejection | None:
    """Return a rejection unless `request` more bytes fit in the budget."""
    name, usable = budget.name, budget.usable
    if budget.charged + request <= usable:
        return None
    if request > usable:
        detail = f"{name} holds {_mib(usable)} and the pod could need {_mib(request)} on it"
        return Rejection("had a shared GPU that is too small", detail, RetryOn.POD_UPDATED)
    left = max(0, usable - budget.charged)
    detail = f"{name} has {_mib(left)} of {_mib(usable)} left and the pod needs {_mib(request)}"
    if budget.declared + request <= usable:
        return Rejection("had too much GPU memory in use or leased", detail)
    # Two kinds of charge can end without a cluster event: an assumed pod's Binding may have failed,
    # and an unplaced pod may turn out to be on another of the node's GPUs.
    is_certain = not has_assumed_pods and budget.declared_placed + request > usable
    return Rejection(_FULL, detail, RetryOn.POD_REMOVED if is_certain else RetryOn.BACKOFF)


def _mib(size: int) -> str:
    return f"{size >> 20}Mi"
