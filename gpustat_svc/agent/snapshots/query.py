"""Checks the filter and field paths of a request."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from gpustat_svc._base.errors import bad_request
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.snapshots.projection import unknown_field
from gpustat_svc.v1.snapshot_pb2 import GpuFilter

MAX_SELECTORS = 256
MAX_MODEL_LENGTH = 256


class Query(NamedTuple):
    """A checked `GpuFilter` with field paths. It is hashable, so equal queries share one view."""

    devices: tuple[str, ...] = ()
    min_free_bytes: int | None = None
    max_utilization_percent: int | None = None
    healthy_only: bool = False
    fields: tuple[str, ...] = ()
    model: str = ""  # In lower case.


@functools.lru_cache(maxsize=256)
def _needed(fields: tuple[str, ...], filtered: tuple[str, ...]) -> table.Samplers:
    return table.samplers_for([*fields, *filtered] if fields else ())


def needed_samplers(query: Query) -> table.Samplers:
    """Return the samplers of the fields that a query selects, and of those that it filters by."""
    filters = {
        "memory": query.min_free_bytes is not None,
        "utilization.gpu_percent": query.max_utilization_percent is not None,
        "health": query.healthy_only,
    }
    return _needed(query.fields, tuple(path for path, is_used in filters.items() if is_used))


def parse_query(gpu_filter: GpuFilter, fields: Iterable[str]) -> Query:
    if (count := len(gpu_filter.devices)) > MAX_SELECTORS:
        raise bad_request(f"filter.devices has {count} entries; the limit is {MAX_SELECTORS}.")
    min_free = max_utilization = None
    if gpu_filter.HasField("min_free_bytes") and (min_free := gpu_filter.min_free_bytes) < 0:
        raise bad_request(f"filter.min_free_bytes is {min_free}; it cannot be negative.")
    if gpu_filter.HasField("max_utilization_percent"):
        max_utilization = gpu_filter.max_utilization_percent
        if not 0 <= max_utilization <= 100:
            raise bad_request(
                f"filter.max_utilization_percent is {max_utilization}; it must be from 0 to 100."
            )
    if (length := len(gpu_filter.model)) > MAX_MODEL_LENGTH:
        raise bad_request(f"filter.model has {length} characters; the limit is {MAX_MODEL_LENGTH}.")
    model = gpu_filter.model.strip().lower()
    paths = tuple(sorted(set(fields)))
    for path in paths:
        if choices := unknown_field(path):
            raise bad_request(f"fields: {quoted(path)} is not a path within Gpu. {choices}")
    devices = tuple(dict.fromkeys(device.strip() for device in gpu_filter.devices))
    return Query(devices, min_free, max_utilization, gpu_filter.healthy_only, paths, model)
