"""The health conditions of a GPU, with their messages."""

from gpustat_svc.errors import ConditionCode
from gpustat_svc.v1.snapshot_pb2 import Condition

# The path that is listed in `Gpu.missing` when a call that would show a condition has failed.
FIELD = "health.conditions"


def condition(code: ConditionCode, message: str) -> Condition:
    return Condition(code=code, message=message)


def recovery_required(action: str) -> Condition:
    return condition(ConditionCode.RECOVERY_REQUIRED, f"The driver asks for {action}.")


GPU_LOST = condition(ConditionCode.GPU_LOST, "The driver can no longer reach this GPU.")
UNRESPONSIVE = condition(ConditionCode.UNRESPONSIVE, "Driver calls to this GPU do not return.")
ACCESS_DENIED = condition(ConditionCode.ACCESS_DENIED, "The server may not open this GPU.")
RESET_REQUIRED = recovery_required("a GPU reset")
ROW_REMAP_FAILED = condition(ConditionCode.ROW_REMAP_FAILED, "A bad memory row failed to remap.")
ROW_REMAP_PENDING = condition(
    ConditionCode.ROW_REMAP_PENDING, "A bad memory row will be remapped at the next GPU reset."
)
THERMAL_SLOWDOWN = condition(ConditionCode.THERMAL_SLOWDOWN, "Thermal slowdown is active.")
POWER_BRAKE = condition(ConditionCode.POWER_BRAKE, "Power brake slowdown is active.")
ECC_UNCORRECTED = condition(
    ConditionCode.ECC_UNCORRECTED, "Uncorrected memory errors have occurred since the last reset."
)
DEVICE_GONE = condition(ConditionCode.DEVICE_GONE, "A device of this lease no longer exists.")
