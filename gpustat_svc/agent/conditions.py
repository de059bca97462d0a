"""The health conditions whose words never vary, with their remedies."""

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.v1.snapshot_pb2 import Condition

# The path that is listed in `Gpu.missing` when a call that would show a condition has failed.
FIELD = "health.conditions"

RESET = "Stop its jobs, and reset the GPU (nvidia-smi --gpu-reset) or reboot the node."
RESET_WHEN_IDLE = "Reset the GPU (nvidia-smi --gpu-reset) when it is next idle."
REBOOT = "Reboot the node."
THEN_CLEAR = "If the fault stays, run `gpustat-svc clear-faults` with the GPU's index."
RESET_THEN_CLEAR = f"{RESET} A reset is noticed only in persistence mode. {THEN_CLEAR}"
# Pinning holds a lock that NVML needs too: https://github.com/NVIDIA/TensorRT-LLM/issues/17429
STALL_ADVICE = (
    "Look for NVRM and Xid lines in the kernel log (dmesg). If there are none, a job may be "
    "pinning much host memory, which can stall the driver for minutes."
)


def condition(code: str, message: str, remedy: str) -> Condition:
    return Condition(code=code, message=message, remedy=remedy)


GPU_LOST = condition(
    ConditionCode.GPU_LOST,
    "The driver can no longer reach this GPU.",
    "Reboot the node. If it happens again, check the card's power and seating.",
)
GPU_UNAVAILABLE = condition(
    ConditionCode.GPU_UNAVAILABLE,
    "The driver reported that this GPU is unavailable.",
    RESET_THEN_CLEAR,
)
UNRESPONSIVE = condition(
    ConditionCode.UNRESPONSIVE, "Driver calls to this GPU do not return.", STALL_ADVICE
)
ACCESS_DENIED = condition(
    ConditionCode.ACCESS_DENIED,
    "The server may not open this GPU.",
    "Give the service's user read and write access to its /dev/nvidia* node.",
)
HEALTH_CHECK_FAILED = condition(
    ConditionCode.HEALTH_CHECK_FAILED,
    "The driver's queries for this GPU's errors fail, so its health is unknown.",
    "Look for NVRM lines in the kernel log (dmesg). If this lasts, reset the GPU.",
)
RESET_REQUIRED = condition(
    ConditionCode.RECOVERY_REQUIRED, "The driver asks for a GPU reset.", RESET
)
ROW_REMAP_FAILED = condition(
    ConditionCode.ROW_REMAP_FAILED,
    "A bad memory row failed to remap.",
    "Run NVIDIA's field diagnostic. The GPU probably has to be replaced.",
)
ROW_REMAP_PENDING = condition(
    ConditionCode.ROW_REMAP_PENDING,
    "A bad memory row will be remapped at the next GPU reset.",
    RESET_WHEN_IDLE,
)
PAGE_RETIREMENT_PENDING = condition(
    ConditionCode.PAGE_RETIREMENT_PENDING,
    "Bad memory pages are waiting to be retired, and can be allocated until then.",
    "Reboot the node when it is next idle.",
)
REPAIR_PENDING = condition(
    ConditionCode.REPAIR_PENDING,
    "A bad memory channel or group of cores is waiting to be replaced by a spare.",
    RESET_WHEN_IDLE,
)
THERMAL_SLOWDOWN = condition(
    ConditionCode.THERMAL_SLOWDOWN, "Thermal slowdown is active.", "Check the fans and airflow."
)
POWER_BRAKE = condition(
    ConditionCode.POWER_BRAKE, "Power brake slowdown is active.", "Check the power supplies."
)
ECC_UNCORRECTED = condition(
    ConditionCode.ECC_UNCORRECTED,
    "Uncorrected memory errors have occurred since the last reset.",
    RESET_WHEN_IDLE,
)
VGPU_UNLICENSED = condition(
    ConditionCode.VGPU_UNLICENSED,
    "This virtual GPU has no licence, so the driver slows it down or refuses CUDA.",
    "Check that nvidia-gridd runs, has its client token, and can reach the licence server.",
)
DEVICE_GONE = condition(
    ConditionCode.DEVICE_GONE, "A device of this lease no longer exists.", "Take a new lease."
)
MIG_ENABLED = condition(
    ConditionCode.MIG_ENABLED,
    "MIG has been enabled on a GPU of this lease, so no program can use that GPU as a whole.",
    "Release this lease, which keeps its MIG devices from others, and take a new one.",
)
