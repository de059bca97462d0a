"""Names the states of a GPU, for the marks, the counts and the filter of every view."""

from collections import Counter
from collections.abc import Iterable

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.model import tenants, usage
from gpustat_svc.v1 import snapshot_pb2 as pb

_HEALTH = {
    pb.HEALTH_STATE_HEALTHY: "healthy",
    pb.HEALTH_STATE_DEGRADED: "degraded",
    pb.HEALTH_STATE_UNHEALTHY: "unhealthy",
}


def health_of(gpu: pb.Gpu) -> str:
    """Return a GPU's health as a word, which is "cordoned" if nothing else is wrong with it."""
    if [condition.code for condition in gpu.health.conditions] == [ConditionCode.CORDONED]:
        return "cordoned"
    return _HEALTH.get(gpu.health.state, "unknown")


def states_of(gpu: pb.Gpu, snapshot: pb.Snapshot) -> set[str]:
    """Return a GPU's health and whether it is free, cordoned, or not known to be free or taken."""
    states = {health_of(gpu)}
    if any(condition.code == ConditionCode.CORDONED for condition in gpu.health.conditions):
        states.add("cordoned")
    if usage.is_free(gpu, snapshot):
        states.add("free")
    elif gpu.sharing.idle or not gpu.sharing.HasField("idle"):
        # If it looks idle and yet is not free, a lease's holder may be about to return.
        states.add("unknown")
    return states


def count_states(snapshots: Iterable[pb.Snapshot]) -> Counter[str]:
    """Return how many GPUs are in each of the states of `states_of`."""
    return Counter(state for s in snapshots for gpu in s.gpus for state in states_of(gpu, s))


def is_held_back(gpu: pb.Gpu) -> bool:
    """Return whether a GPU or one of its MIG devices is kept for a waiter."""
    return any(device.sharing.held_back for device in tenants.devices_of(gpu))
