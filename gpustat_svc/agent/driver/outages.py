"""The findings that say why the driver cannot be read, and what to do about it."""

from pathlib import Path

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.conditions import STALL_ADVICE
from gpustat_svc.model.findings import error
from gpustat_svc.v1.finding_pb2 import Finding

_LIBRARY = "libnvidia-ml.so.1"
_WORKER = "NVML worker"
_READ_KERNEL_LOG = "Look for NVRM and Xid lines in the kernel log (dmesg)."

DRIVER_NOT_LOADED = error(
    Code.DRIVER_NOT_LOADED,
    "nvidia",
    "NVML is installed, but the NVIDIA kernel module is not running.",
    "Load it (modprobe nvidia). In a container, check that /dev/nvidiactl is there.",
)
DRIVER_MISMATCH = error(
    Code.DRIVER_MISMATCH,
    _LIBRARY,
    "The NVML library and the NVIDIA kernel module have different versions.",
    "After a driver upgrade, reload the module or reboot. Recreate older containers.",
)
DRIVER_DENIED = error(
    Code.DRIVER_DENIED,
    "/dev/nvidiactl",
    "This process is not allowed to talk to the NVIDIA driver.",
    "Give the service's user read and write access to /dev/nvidia*.",
)
NO_GPUS = error(
    Code.NO_GPUS,
    _LIBRARY,
    "The driver runs, but reports no GPU.",
    f"In a container, request a GPU. On a host, check lspci. {_READ_KERNEL_LOG}",
)
NO_GPU_READABLE = error(
    Code.NO_GPU_READABLE, _LIBRARY, "The driver lists GPUs, but none can be read.", _READ_KERNEL_LOG
)


def library_not_found(loader_error: str) -> Finding:
    message = f"The NVIDIA driver's library cannot be loaded: {loader_error}."
    fix = (
        "On a host, install the NVIDIA driver. In a container, request a GPU (--gpus all, or "
        "--device nvidia.com/gpu=all) with the `utility` driver capability; `gpustat-svc doctor` "
        "looks for the cause. To try the service without a GPU, serve with --simulate."
    )
    return error(Code.NVML_NOT_FOUND, _LIBRARY, message, fix)


def call_failed(call: str, cause: str) -> Finding:
    # See https://github.com/NVIDIA/nvidia-docker/issues/1730
    fix = "If a running container lost its devices after `systemctl daemon-reload`, recreate it."
    return error(Code.NVML_FAILED, call, f"{call} failed: {cause}.", f"{_READ_KERNEL_LOG} {fix}")


def unresponsive(call: str) -> Finding:
    message = f"The driver hangs: {call} did not return."
    return error(Code.NVML_UNRESPONSIVE, call, message, STALL_ADVICE)


def worker_died(how: str) -> Finding:
    fix = "It restarts automatically. If this goes on, see its last output in the server's log."
    return error(Code.WORKER_DIED, _WORKER, f"The process that reads NVML {how}.", fix)


def workers_stuck(count: int) -> Finding:
    message = f"{count} killed workers are stuck in the driver. No more start until one exits."
    fix = f"{_READ_KERNEL_LOG} The node probably needs a reboot."
    return error(Code.WORKERS_STUCK, _WORKER, message, fix)


def paused(path: Path, stuck_count: int) -> Finding:
    held = f" {stuck_count} stuck worker(s) may still hold the driver." if stuck_count else ""
    message = f"Reading is paused while {path} exists.{held}"
    return error(Code.PAUSED, str(path), message, "Remove the file to resume.")
