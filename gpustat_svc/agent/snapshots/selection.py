"""Selects the GPUs that match a query, and sums them up."""

from collections.abc import Sequence
from typing import Final

from gpustat_svc._base.errors import Code, ServiceError, bad_request
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.model.selectors import (
    DeviceRef,
    by_gke_name,
    by_index_or_uuid,
    by_pci_bus_id,
    restrict,
    with_mig_devices,
    without_replica,
)
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Gpu, Memory, Summary

_HINT = " Give an index, a UUID, a PCI bus ID, a replica ID, or a CDI name that GetConfig lists."
_MEMORY_PARTS: Final = ("total_bytes", "reserved_bytes", "used_bytes", "free_bytes")


def select(gpus: Sequence[Gpu], query: Query) -> Sequence[Gpu]:
    """Return the GPUs that pass a query's filter."""
    if query.devices:
        gpus = restrict(gpus, named_devices(gpus, query.devices))
    if query.model:
        gpus = [gpu for gpu in gpus if query.model in gpu.name.lower()]
    if query.healthy_only:
        gpus = [gpu for gpu in gpus if gpu.health.state == HEALTH_STATE_HEALTHY]
    if query.max_utilization_percent is not None:
        gpus = [
            gpu
            for gpu in gpus
            if gpu.utilization.HasField("gpu_percent")
            and gpu.utilization.gpu_percent <= query.max_utilization_percent
        ]
    if query.min_free_bytes is not None:
        parts = [_part_with_room(gpu, query.min_free_bytes) for gpu in gpus]
        gpus = [part for part in parts if part is not None]
    return gpus


def named_devices(gpus: Sequence[Gpu], selectors: Sequence[str]) -> set[DeviceRef]:
    return {device for text in selectors for device in _matches(text, gpus) or ()}


def selector_error(
    gpus: Sequence[Gpu], query: Query, field: str = "filter.devices"
) -> ServiceError | None:
    """Return the error for the first selector that does not name exactly one device, if any."""
    for text in query.devices:
        found = _matches(text, gpus)
        subject = f"{field}: {quoted(text)}"
        if not text:
            return bad_request(f"{subject} is empty.")
        if not found:
            visible = ", ".join(str(gpu.index) for gpu in gpus) or "none"
            hint = _HINT if found is None else ""
            return ServiceError(
                Code.DEVICE_NOT_FOUND, f"{subject} names no visible GPU (visible: {visible}).{hint}"
            )
        if len(found) > 1:
            return ServiceError(
                Code.DEVICE_AMBIGUOUS,
                f"{subject} could mean {len(found)} devices. Give a longer prefix.",
            )
    return None


def summarize(gpus: Sequence[Gpu]) -> Summary:
    summary = Summary(
        gpu_count=len(gpus),
        healthy_count=sum(gpu.health.state == HEALTH_STATE_HEALTHY for gpu in gpus),
    )
    memories = [gpu.memory for gpu in gpus if gpu.HasField("memory")]
    for part in _MEMORY_PARTS:
        if sizes := [getattr(memory, part) for memory in memories if memory.HasField(part)]:
            setattr(summary.memory, part, sum(sizes))
    utilizations = (gpu.utilization for gpu in gpus)
    if percents := [u.gpu_percent for u in utilizations if u.HasField("gpu_percent")]:
        summary.mean_utilization_percent = sum(percents) / len(percents)
    if watts := [gpu.power.draw_watts for gpu in gpus if gpu.power.HasField("draw_watts")]:
        summary.power_draw_watts = round(sum(watts), 3)
    return summary


def _matches(text: str, gpus: Sequence[Gpu]) -> list[DeviceRef] | None:
    """Return the devices that a selector matches, or None if it has no form that is known."""
    name = without_replica(text)
    if name != text and name.isdecimal():  # No device plugin writes a replica ID like 0::1.
        return None
    results = (match(name, gpus) for match in (by_index_or_uuid, by_pci_bus_id, by_gke_name))
    return next((found for found in results if found is not None), None)


def _part_with_room(gpu: Gpu, size: int) -> Gpu | None:
    """Return the GPU if it has this many bytes free. Of MIG devices, only those that do stay."""
    if is_mig_parent(gpu):  # No program can use the parent's memory as a whole.
        uuids = {device.uuid for device in gpu.mig_devices if _has_room(device.memory, size)}
        return with_mig_devices(gpu, uuids) if uuids else None
    return gpu if _has_room(gpu.memory, size) else None


def _has_room(memory: Memory, size: int) -> bool:
    return memory.HasField("free_bytes") and memory.free_bytes >= size
