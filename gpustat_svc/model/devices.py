"""Helpers for `Gpu` and `MigDevice` messages."""

from collections import defaultdict
from collections.abc import Sequence

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_DEGRADED,
    HEALTH_STATE_HEALTHY,
    HEALTH_STATE_UNKNOWN,
    MISSING_REASON_DISABLED,
    MISSING_REASON_FAILED,
    MISSING_REASON_TIMED_OUT,
    MISSING_REASON_UNSUPPORTED,
    Condition,
    Gpu,
    MigDevice,
    MissingReason,
)

# These fields of `Gpu` never change, so they are still served after a failed read.
IDENTITY_FIELDS = ("name", "pci_bus_id", "minor_number", "compute_capability")
_NOT_READINGS = ("index", "uuid", *IDENTITY_FIELDS, "health", "sharing", "missing")
# These fields of `Gpu` come from the driver at each reading.
READING_FIELDS = tuple(name for name in Gpu.DESCRIPTOR.fields_by_name if name not in _NOT_READINGS)
MAKE_HEALTH_UNKNOWN = frozenset({ConditionCode.HEALTH_CHECK_FAILED, ConditionCode.FAULTS_UNKNOWN})
# In a container, the driver may not list other containers' processes. A CUDA context needs about
# this much memory, so more than this without a listed process means that there may be one.
CUDA_CONTEXT_BYTES = 256 << 20
# Older drivers count their own reserve as used memory. It is assumed to be no larger than this.
MAX_DRIVER_RESERVE_BYTES = 1 << 30


def unreadable_gpu(
    index: int, uuid: str, reason: MissingReason.ValueType, condition: Condition | None = None
) -> Gpu:
    """Return a `Gpu` that could not be read, with every reading listed as missing."""
    gpu = Gpu(index=index, uuid=uuid)
    gpu.health.state = HEALTH_STATE_UNKNOWN
    if condition:
        gpu.health.conditions.append(condition)
    for field in READING_FIELDS:
        gpu.missing.add(field=field, reason=reason)
    return gpu


def was_read(gpu: Gpu) -> bool:
    """Return whether a GPU from a source was read. This is not valid after the health step."""
    return gpu.health.state != HEALTH_STATE_UNKNOWN


def has_failed(gpu: Gpu, field: str, *, even_if_disabled: bool = True) -> bool:
    """Return whether a field is missing although the GPU may well have a value for it."""
    reasons = [MISSING_REASON_FAILED, MISSING_REASON_TIMED_OUT]
    reasons += [MISSING_REASON_DISABLED] if even_if_disabled else []
    return any(entry.field == field and entry.reason in reasons for entry in gpu.missing)


def lists_processes(gpu: Gpu) -> bool:
    """Return whether an empty list of processes would mean that the driver reports none."""
    return all(entry.field != "processes" for entry in gpu.missing)


def mig_instance_ids(device: MigDevice) -> tuple[int, int]:
    """Return the GPU instance and compute instance IDs. An unknown one is -1, as 0 is valid."""
    return (
        device.gpu_instance_id if device.HasField("gpu_instance_id") else -1,
        device.compute_instance_id if device.HasField("compute_instance_id") else -1,
    )


def is_mig_parent(device: Gpu | MigDevice) -> bool:
    """Return whether a device is a GPU in MIG mode, which no program can use as a whole."""
    return isinstance(device, Gpu) and (device.mig_enabled or bool(device.mig_devices))


def mig_query_failed(gpu: Gpu) -> bool:
    """Return whether the GPU may have MIG devices that this reading does not list."""
    excused = (MISSING_REASON_UNSUPPORTED, MISSING_REASON_DISABLED)
    failed = (entry.field for entry in gpu.missing if entry.reason not in excused)
    return any(field in ("mig_enabled", "mig_devices") for field in failed)


def memory_groups(gpu: Gpu) -> list[Sequence[Gpu | MigDevice]]:
    """Return the GPU, and then its MIG devices in groups that share a GPU instance's memory."""
    groups = defaultdict(list)
    for device in gpu.mig_devices:
        instance, _compute_instance = mig_instance_ids(device)
        # If the ID is unknown, a profile like 1c.3g.20gb still shows that the instance is shared.
        alone = instance < 0 and device.profile and "c." not in device.profile
        groups[device.uuid if alone else instance].append(device)
    return [[gpu], *groups.values()]


def is_usable(gpu: Gpu) -> bool:
    return gpu.health.state in (HEALTH_STATE_HEALTHY, HEALTH_STATE_DEGRADED)


def is_late(gpu: Gpu) -> bool:
    """Return whether a GPU's health is unknown only because the latest reading lacks it."""
    codes = (condition.code for condition in gpu.health.conditions)
    return gpu.health.state == HEALTH_STATE_UNKNOWN and MAKE_HEALTH_UNKNOWN.isdisjoint(codes)
