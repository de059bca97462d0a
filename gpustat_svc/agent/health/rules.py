"""What the values of one reading mean for a GPU. verdicts.py decides how long that holds."""

from collections.abc import Iterator

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent import conditions
from gpustat_svc.agent.health.fabric import fabric_condition
from gpustat_svc.model.devices import has_failed
from gpustat_svc.v1 import snapshot_pb2 as pb

UNREACHABLE = {ConditionCode.GPU_LOST, ConditionCode.UNRESPONSIVE, ConditionCode.ACCESS_DENIED}
# Besides these and the fatal XIDs, no condition makes a GPU unhealthy.
UNHEALTHY = UNREACHABLE | {
    ConditionCode.ROW_REMAP_FAILED,
    ConditionCode.RECOVERY_REQUIRED,
    ConditionCode.FABRIC_NOT_READY,
    ConditionCode.FABRIC_FAILED,
    ConditionCode.GPU_UNAVAILABLE,
    ConditionCode.CORDONED,
}

# For each field, the conditions that a reading cannot show when that field's call has failed.
_CONDITIONS_BY_FIELD = {
    "errors.ecc_uncorrected_count": {ConditionCode.ECC_UNCORRECTED},
    "errors.remapped_rows": {ConditionCode.ROW_REMAP_FAILED, ConditionCode.ROW_REMAP_PENDING},
    "errors.recovery_action": {ConditionCode.RECOVERY_REQUIRED, ConditionCode.IMEX_RECOVERY},
    "errors.page_retirement_pending": {ConditionCode.PAGE_RETIREMENT_PENDING},
    "errors.repair_pending": {ConditionCode.REPAIR_PENDING},
    "clocks.throttle_reasons": {ConditionCode.THERMAL_SLOWDOWN, ConditionCode.POWER_BRAKE},
    "vgpu_licensed": {ConditionCode.VGPU_UNLICENSED},
    "fabric": {
        ConditionCode.FABRIC_NOT_READY,
        ConditionCode.FABRIC_FAILED,
        ConditionCode.FABRIC_DEGRADED,
    },
}
# A GPU is called healthy on the evidence of these fields.
_HEALTH_CHECKS = {
    "errors.ecc_uncorrected_count",
    "errors.remapped_rows",
    "errors.recovery_action",
    "clocks.throttle_reasons",
}
_FAILURES = (pb.MISSING_REASON_FAILED, pb.MISSING_REASON_TIMED_OUT)

# The values of nvmlDeviceGpuRecoveryAction_t, each with its words and remedy.
_RECOVERY_ACTIONS = {
    1: ("a GPU reset", conditions.RESET),
    2: ("a reboot of the node", conditions.REBOOT),
    3: ("peer-to-peer traffic to be drained", "Stop the jobs that use several GPUs."),
    4: ("the GPU to be drained and reset", conditions.RESET_WHEN_IDLE),
    5: ("the IMEX domain to be recovered", "Check nvidia-imex on each node of the domain."),
    6: ("a reset of the PCIe bus", conditions.REBOOT),
    7: ("a reboot of the system", conditions.REBOOT),
}
_RECOVER_IMEX_DOMAIN = 5
# The driver withdraws actions 3 and 5 without any reset. See gpu.c in
# https://github.com/NVIDIA/open-gpu-kernel-modules
ACTIONS_THAT_NEED_A_RESET = (1, 2, 4, 6, 7)


def conditions_of(gpu: pb.Gpu) -> Iterator[pb.Condition]:
    """Yield the conditions that the source reported, and those that follow from its values."""
    yield from gpu.health.conditions
    errors, reasons = gpu.errors, gpu.clocks.throttle_reasons
    if "sw_thermal_slowdown" in reasons or "hw_thermal_slowdown" in reasons:
        yield conditions.THERMAL_SLOWDOWN
    if "hw_power_brake_slowdown" in reasons:
        yield conditions.POWER_BRAKE
    if errors.ecc_uncorrected_count:
        yield conditions.ECC_UNCORRECTED
    if errors.remapped_rows.failed:
        yield conditions.ROW_REMAP_FAILED
    if errors.remapped_rows.pending:
        yield conditions.ROW_REMAP_PENDING
    if errors.page_retirement_pending:
        yield conditions.PAGE_RETIREMENT_PENDING
    if errors.repair_pending:
        yield conditions.REPAIR_PENDING
    if errors.recovery_action:
        yield _recovery_condition(errors.recovery_action)
    if fabric := fabric_condition(gpu.fabric):
        yield fabric
    if gpu.vgpu_license_required and not gpu.vgpu_licensed:
        yield conditions.VGPU_UNLICENSED
    if _health_checks_fail(gpu):
        yield conditions.HEALTH_CHECK_FAILED


def unchecked_conditions(gpu: pb.Gpu) -> set[ConditionCode]:
    """Return the conditions that a GPU which was read may have, though it does not show them."""
    return {code for field in _failed_fields(gpu) for code in _CONDITIONS_BY_FIELD.get(field, ())}


def awaits_reset(gpu: pb.Gpu) -> bool | None:
    """Return whether the driver asks for what only a reset can end, or None if that is unknown.

    A peer-to-peer drain and an IMEX recovery can end without a reset.
    """
    # The source adds this condition when any call fails with NVML_ERROR_RESET_REQUIRED.
    by_call = conditions.RESET_REQUIRED in gpu.health.conditions
    if by_call or gpu.errors.recovery_action in ACTIONS_THAT_NEED_A_RESET:
        return True
    # If a call failed, it may be the one that asked for a reset, now failing differently.
    # These fields are missing for a moment in the normal course of things.
    excused = ("processes.", "activity", "mig_devices.activity", "topology")
    any_failed = not all(field.startswith(excused) for field in _failed_fields(gpu))
    is_unasked = any(
        entry.field == "errors.recovery_action" and entry.reason != pb.MISSING_REASON_UNSUPPORTED
        for entry in gpu.missing
    )
    return None if any_failed or is_unasked or gpu.errors.recovery_action else False


def asks_for_no_recovery(gpu: pb.Gpu) -> bool:
    """Return whether the driver is known to ask for no recovery action of any kind."""
    is_asked = gpu.errors.recovery_action or conditions.RESET_REQUIRED in gpu.health.conditions
    return not (is_asked or has_failed(gpu, "errors.recovery_action"))


def _recovery_condition(action: int) -> pb.Condition:
    words, remedy = _RECOVERY_ACTIONS.get(action, (f"recovery action {action}", conditions.RESET))
    is_imex = action == _RECOVER_IMEX_DOMAIN
    code = ConditionCode.IMEX_RECOVERY if is_imex else ConditionCode.RECOVERY_REQUIRED
    return conditions.condition(code, f"The driver asks for {words}.", remedy)


def _health_checks_fail(gpu: pb.Gpu) -> bool:
    """Return whether several health checks have failed, or none that the GPU supports has run."""
    reasons = [entry.reason for entry in gpu.missing if entry.field in _HEALTH_CHECKS]
    failure_count = sum(reason in _FAILURES for reason in reasons)
    is_unchecked = failure_count > 0 or pb.MISSING_REASON_DISABLED in reasons
    return failure_count > 1 or (is_unchecked and len(reasons) == len(_HEALTH_CHECKS))


def _failed_fields(gpu: pb.Gpu) -> list[str]:
    return [missing.field for missing in gpu.missing if missing.reason in _FAILURES]
