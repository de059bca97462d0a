"""Helpers for `Gpu` and `MigDevice` messages."""

from collections import defaultdict
from collections.abc import Sequence

from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_DEGRADED,
    HEALTH_STATE_HEALTHY,
    HEALTH_STATE_UNKNOWN,
    MISSING_REASON_UNSUPPORTED,
    Condition,
    Gpu,
    MigDevice,
    MissingReason,
)

# What a GPU is, as opposed to what it is doing. These outlive a failed read.
IDENTITY_FIELDS = ("name", "pci_bus_id", "minor_number", "compute_capability")


READING_FIELDS = (
    "memory",
    "utilization",
    "power",
    "thermal",
    "clocks",
    "errors",
    "compute_mode",
    "processes",
    "mig_enabled",
    "mig_devices",
    "nvlink",
    "vgpu_licensed",
)


def unreadable_gpu(
    index: int, uuid: str, reason: MissingReason.ValueType, condition: Condition | None = None
) -> Gpu:
    """The entry of a GPU that gave no readings."""
    gpu = Gpu(index=index, uuid=uuid)
    gpu.health.state = HEALTH_STATE_UNKNOWN
    if condition:
        gpu.health.conditions.append(condition)
    for field in READING_FIELDS:
        gpu.missing.add(field=field, reason=reason)
    return gpu


def was_read(gpu: Gpu) -> bool:
    """Whether a GPU of a reading answered. A source sets no health state on those that did."""
    return gpu.health.state != HEALTH_STATE_UNKNOWN


def mig_instance_ids(device: MigDevice) -> tuple[int, int]:
    """Its GPU and compute instance. An unknown id is -1: as 0, it would pass for a sibling's."""
    return (
        device.gpu_instance_id if device.HasField("gpu_instance_id") else -1,
        device.compute_instance_id if device.HasField("compute_instance_id") else -1,
    )


def is_mig_parent(device: Gpu | MigDevice) -> bool:
    """Whether it is a GPU in MIG mode, which no program can use as a whole."""
    return isinstance(device, Gpu) and (device.mig_enabled or bool(device.mig_devices))


def mig_query_failed(gpu: Gpu) -> bool:
    """Whether the GPU may have MIG devices that this reading does not list."""
    failed = (m.field for m in gpu.missing if m.reason != MISSING_REASON_UNSUPPORTED)
    return any(field in ("mig_enabled", "mig_devices") for field in failed)


def memory_groups(gpu: Gpu) -> list[Sequence[Gpu | MigDevice]]:
    """The GPU, then its MIG devices, grouped by the GPU instance whose memory they share."""
    groups = defaultdict(list)
    for device in gpu.mig_devices:
        instance, _compute_instance = mig_instance_ids(device)
        # Without an id, only a profile like 1c.3g.20gb shows that it has siblings.
        alone = instance < 0 and device.profile and "c." not in device.profile
        groups[device.uuid if alone else instance].append(device)
    return [[gpu], *groups.values()]


def is_usable(gpu: Gpu) -> bool:
    return gpu.health.state in (HEALTH_STATE_HEALTHY, HEALTH_STATE_DEGRADED)
