"""Judges a GPU's registration with the NVSwitch fabric. The numbers are those of nvml.h."""

from collections.abc import Container
from typing import NamedTuple

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent.conditions import condition
from gpustat_svc.v1.snapshot_pb2 import Condition, Fabric, Gpu

_UNFINISHED_STATES = {1: "has not started", 2: "is in progress"}
_COMPLETED = 3
# These statuses are NVML_SUCCESS, and NVML_ERROR_NOT_SUPPORTED for a GPU without NVSwitches.
_GOOD_STATUSES = (0, 3)
_SUMMARY_UNHEALTHY, _SUMMARY_LIMITED = 2, 3
_REMEDY = "Check that nvidia-fabricmanager is running, and read its log."


class _MaskField(NamedTuple):
    """One field of the health mask. Zero always means that the driver does not report it."""

    shift: int
    width: int
    bad_values: Container[int]
    words: str


_FAILURES = (
    _MaskField(2, 2, {1}, "a route is being recovered"),
    _MaskField(4, 2, {1}, "a route is unhealthy"),
    _MaskField(6, 2, {1}, "it is recovering from an access timeout"),
    _MaskField(8, 4, range(2, 16), "it is configured incorrectly"),
)
_DEGRADATIONS = (
    _MaskField(0, 2, {1}, "its bandwidth is reduced"),
    _MaskField(12, 2, {2}, "no partition is assigned"),
    _MaskField(14, 2, {2}, "the global fabric manager is disconnected"),
    _MaskField(18, 3, {2, 3}, "its capacity is limited"),
)


def fabric_condition(fabric: Fabric) -> Condition | None:
    """Return what is wrong with the fabric, if anything is. A GPU without one has no fault."""
    if progress := _UNFINISHED_STATES.get(fabric.state):
        message = f"The GPU's registration with the fabric {progress}, so CUDA cannot use it."
        return condition(ConditionCode.FABRIC_NOT_READY, message, _REMEDY)
    if fabric.status not in _GOOD_STATUSES:
        message = f"The GPU's registration with the fabric failed with NVML error {fabric.status}."
        return condition(ConditionCode.FABRIC_FAILED, message, _REMEDY)
    failures, degradations = (_set_in(fabric.health_mask, f) for f in (_FAILURES, _DEGRADATIONS))
    causes = ", and ".join(failures + degradations) or "the driver gives no cause"
    if failures or fabric.health_summary == _SUMMARY_UNHEALTHY:
        return condition(ConditionCode.FABRIC_FAILED, f"The fabric is faulty: {causes}.", _REMEDY)
    if degradations or fabric.health_summary == _SUMMARY_LIMITED:
        message = f"The fabric is degraded: {causes}."
        return condition(ConditionCode.FABRIC_DEGRADED, message, _REMEDY)
    return None


def is_on_switch_board(gpu: Gpu) -> bool:
    """Return whether a GPU is on a board whose GPUs all have the same links, and has joined it."""
    if not gpu.HasField("fabric"):  # NVML reports no fabric before Hopper.
        return "A100-SXM" in gpu.name or "A800-SXM" in gpu.name
    return gpu.fabric.state == _COMPLETED and gpu.fabric.status == _GOOD_STATUSES[0]


def is_registering(fabric: Fabric) -> bool:
    return fabric.state in _UNFINISHED_STATES


def _set_in(mask: int, fields: tuple[_MaskField, ...]) -> list[str]:
    return [f.words for f in fields if (mask >> f.shift) % (1 << f.width) in f.bad_values]
