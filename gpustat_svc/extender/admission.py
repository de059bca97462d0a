"""Worst-case admission: a pod must fit on every GPU that the kubelet could give it.

charged(gpu) + unplaced + request ≤ usable(gpu)
"""

from collections.abc import Iterator

from gpustat_svc.extender.objects import ANNOTATION, Pod
from gpustat_svc.extender.refusal import Refusal, Until
from gpustat_svc.extender.standing import Room, Standing

_HOW = "a size for each replica in MiB or like 8Gi"
_UNDECLARED = Refusal(
    f"had shared GPUs so the pod needs a {ANNOTATION} annotation with {_HOW}",
    until=Until.THE_POD_CHANGES,
)


def judge(pod: Pod, standing: Standing) -> Refusal | None:
    """Of several refusals, the one that lasts longest: until that ends, the others are moot."""
    if not standing.shared:
        return None
    if not standing.trouble and standing.rooms.keys().isdisjoint(pod.replicas):
        return None
    if pod.malformed:
        summary = f"had shared GPUs and the pod's {ANNOTATION} annotation {pod.malformed} is not"
        return Refusal(f"{summary} {_HOW}", until=Until.THE_POD_CHANGES)
    if pod.memory is None:
        return _UNDECLARED
    refusals = _refusals(pod, pod.memory, standing)
    return standing.trouble or max(refusals, key=lambda r: r.until, default=None)


def _refusals(pod: Pod, memory: int, standing: Standing) -> Iterator[Refusal]:
    needs: dict[Room, int] = {}
    for resource, count in pod.replicas.items():
        rooms = standing.rooms.get(resource)
        if rooms is not None and not rooms:
            yield Refusal(f"had a GPU agent that knows no device behind {resource}")
        for room in rooms or ():
            needs[room] = needs.get(room, 0) + memory * room.share_of(count)
    for room, need in needs.items():
        if room.trouble:
            yield room.trouble
        elif room.charged + need > room.usable:
            # On one of several GPUs, an unplaced pod may soon prove to be on another.
            sure = room.placed + room.unplaced * (len(needs) == 1)
            yield _shortage(room, need, 0 if standing.unsettled else sure)


def _shortage(room: Room, need: int, surely_declared: int) -> Refusal:
    if need > room.usable:
        detail = f"{room.name} holds {_mi(room.usable)} and the pod could need {_mi(need)} on it"
        return Refusal("had a shared GPU that is too small", detail, Until.THE_POD_CHANGES)
    left = _mi(max(0, room.usable - room.charged))
    detail = f"{room.name} has {left} of {_mi(room.usable)} left and the pod needs {_mi(need)}"
    if room.placed + room.unplaced + need <= room.usable:
        return Refusal("had too much GPU memory in use or leased", detail)
    until = Until.A_POD_LEAVES if surely_declared + need > room.usable else Until.ANY_MOMENT
    return Refusal(f"had too much {ANNOTATION} declared by other pods", detail, until)


def _mi(size: int) -> str:
    return f"{size >> 20}Mi"  # No commas, which the scheduler puts between reasons.
