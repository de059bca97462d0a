"""A Demand, checked and made hashable so that equal ones share an answer."""

from typing import NamedTuple

from gpustat_svc.errors import bad_request
from gpustat_svc.telemetry.query import MAX_SELECTORS, Query, make_query
from gpustat_svc.text import in_mib
from gpustat_svc.v1.capacity_pb2 import PLACEMENT_SPREAD, Demand, Placement


class Need(NamedTuple):
    size: int | None  # On each device. None takes them whole.
    device_count: int = 1
    query: Query = Query()
    spread: bool = False
    allow_mig: bool = False

    def __str__(self) -> str:
        count = self.device_count
        if self.size is None:
            return "a whole GPU" if count == 1 else f"{count} whole GPUs"
        return f"{in_mib(self.size)} on {'a GPU' if count == 1 else f'each of {count} GPUs'}"


def make_need(demand: Demand) -> Need:
    size = demand.memory_bytes if demand.HasField("memory_bytes") else None
    if size is None and not demand.whole_device:
        raise bad_request("demand needs either memory_bytes, or whole_device set to true.")
    if size is not None and size <= 0:
        raise bad_request(f"demand.memory_bytes is {size}; it must be above zero.")
    count = demand.gpu_count if demand.HasField("gpu_count") else 1
    if not 1 <= count <= MAX_SELECTORS:
        raise bad_request(f"demand.gpu_count is {count}; it must be from 1 to {MAX_SELECTORS}.")
    if demand.placement not in Placement.values():
        raise bad_request(f"demand.placement is {demand.placement}, which is no Placement.")
    spread = demand.placement == PLACEMENT_SPREAD
    return Need(size, count, make_query(demand.filter, ()), spread, demand.allow_mig)
