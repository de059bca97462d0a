"""Checks the `Demand` of a FindFit or HoldLease request."""

from typing import NamedTuple

from gpustat_svc._base.errors import bad_request
from gpustat_svc._base.text import format_mib
from gpustat_svc.agent.snapshots.query import MAX_SELECTORS, Query, parse_query
from gpustat_svc.v1.capacity_pb2 import PLACEMENT_SPREAD, Demand, Placement


class ParsedDemand(NamedTuple):
    """A checked `Demand`. It is hashable, so that equal demands can share one result."""

    size: int | None  # The bytes on each device. None asks for whole devices.
    device_count: int = 1
    query: Query = Query()
    spread: bool = False
    allow_mig: bool = False

    def __str__(self) -> str:
        count = self.device_count
        if self.size is None:
            return "a whole GPU" if count == 1 else f"{count} whole GPUs"
        return f"{format_mib(self.size)} on {'a GPU' if count == 1 else f'each of {count} GPUs'}"


def parse_demand(message: Demand) -> ParsedDemand:
    size = message.memory_bytes if message.HasField("memory_bytes") else None
    if size is None and not message.whole_device:
        raise bad_request("demand needs either memory_bytes, or whole_device set to true.")
    if size is not None and size <= 0:
        raise bad_request(f"demand.memory_bytes is {size}; it must be above zero.")
    count = message.gpu_count if message.HasField("gpu_count") else 1
    if not 1 <= count <= MAX_SELECTORS:
        raise bad_request(f"demand.gpu_count is {count}; it must be from 1 to {MAX_SELECTORS}.")
    if message.placement not in Placement.values():
        raise bad_request(f"demand.placement is {message.placement}, which is not a Placement.")
    spread = message.placement == PLACEMENT_SPREAD
    return ParsedDemand(size, count, parse_query(message.filter, ()), spread, message.allow_mig)
