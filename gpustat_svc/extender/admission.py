"""Worst-case admission: a pod must fit on every GPU that the kubelet could give it.

charged(gpu) + unplaced + request ≤ usable(gpu)
"""

from gpustat_svc.extender.budgets import DeviceBudget
from gpustat_svc.extender.node_capacity import NodeCapacity
from gpustat_svc.extender.rejection import Rejection, Until
from gpustat_svc.kube.objects import ANNOTATION, KubePod

_HOW = "a size for each replica in MiB or like 8Gi"
_FULL = f"had too much {ANNOTATION} declared by other pods"
_UNDECLARED = Rejection(
    f"had shared GPUs so the pod needs a {ANNOTATION} annotation with {_HOW}",
    until=Until.THE_POD_CHANGES,
)


def judge(pod: KubePod, standing: NodeCapacity) -> Rejection | None:
    refusal = _longest_refusal(pod, standing)
    if refusal and standing.doubtful:
        return standing.trouble or refusal._replace(until=Until.ANY_MOMENT)
    return refusal


def _longest_refusal(pod: KubePod, standing: NodeCapacity) -> Rejection | None:
    """Until that one ends, the others are moot."""
    if standing.trouble:
        return _undeclared(pod) or standing.trouble
    worst = None
    for room in standing.rooms:
        share = 0
        for resource in room.resources:
            share += room.share_of(pod.replicas.get(resource, 0))
        if not share:
            continue
        if undeclared := _undeclared(pod):
            return undeclared
        refusal = room.trouble or _shortage(room, share * (pod.memory or 0), standing.unsettled)
        if refusal and (not worst or refusal.until > worst.until):
            worst = refusal
    return worst


def _undeclared(pod: KubePod) -> Rejection | None:
    if pod.malformed:
        summary = f"had shared GPUs and the pod's {ANNOTATION} annotation {pod.malformed} is not"
        return Rejection(f"{summary} {_HOW}", until=Until.THE_POD_CHANGES)
    return _UNDECLARED if pod.memory is None else None


def _shortage(room: DeviceBudget, need: int, unsettled: bool) -> Rejection | None:
    if room.charged + need <= room.usable:
        return None
    if need > room.usable:
        detail = f"{room.name} holds {_mi(room.usable)} and the pod could need {_mi(need)} on it"
        return Rejection("had a shared GPU that is too small", detail, Until.THE_POD_CHANGES)
    left = _mi(max(0, room.usable - room.charged))
    detail = f"{room.name} has {left} of {_mi(room.usable)} left and the pod needs {_mi(need)}"
    if room.declared + need <= room.usable:
        return Rejection("had too much GPU memory in use or leased", detail)
    # On one of several GPUs, an unplaced pod may soon prove to be on another.
    lasting = not unsettled and room.surely_declared + need > room.usable
    return Rejection(_FULL, detail, Until.A_POD_LEAVES if lasting else Until.ANY_MOMENT)


def _mi(size: int) -> str:
    return f"{size >> 20}Mi"  # No commas, which the scheduler puts between reasons.
