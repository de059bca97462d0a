"""Each reason why the driver cannot be read, with what to do about it."""

from pathlib import Path

from gpustat_svc.errors import Code
from gpustat_svc.findings import error
from gpustat_svc.v1.finding_pb2 import Finding

LIBRARY = "libnvidia-ml.so.1"
NOT_FOUND = Code.NVML_NOT_FOUND
NO_GPU_READABLE = Code.NO_GPU_READABLE
WORKER_DIED = Code.WORKER_DIED
UNRESPONSIVE = Code.NVML_UNRESPONSIVE

_READ_KERNEL_LOG = "Look for NVRM and Xid lines in the kernel log (dmesg)."


def not_found(loader_error: str) -> Finding:
    return error(
        NOT_FOUND,
        LIBRARY,
        f"The NVIDIA driver's library cannot be loaded: {loader_error}.",
        "On a host, install the NVIDIA driver. In a container, request a GPU (--gpus all, or "
        "--device nvidia.com/gpu=all) with the `utility` driver capability; `gpustat-svc doctor` "
        "looks for the cause. To try the service without a GPU, serve with --simulate.",
    )


def not_loaded() -> Finding:
    return error(
        Code.DRIVER_NOT_LOADED,
        "nvidia",
        "NVML is installed, but the NVIDIA kernel module is not running.",
        "Load it (modprobe nvidia). In a container, check that /dev/nvidiactl is there.",
    )


def mismatch() -> Finding:
    return error(
        Code.DRIVER_MISMATCH,
        LIBRARY,
        "The NVML library and the NVIDIA kernel module are of different versions.",
        "After a driver upgrade, reload the module or reboot. Recreate older containers.",
    )


def denied() -> Finding:
    return error(
        Code.DRIVER_DENIED,
        "/dev/nvidiactl",
        "This process is not allowed to talk to the NVIDIA driver.",
        "Give the service's user read and write access to /dev/nvidia*.",
    )


def failed(call: str, cause: str) -> Finding:
    return error(
        Code.NVML_FAILED,
        call,
        f"{call} failed: {cause}.",
        f"{_READ_KERNEL_LOG} A container that worked before may have lost its devices to "
        "`systemctl daemon-reload`: recreate it.",
    )


def unresponsive(what: str) -> Finding:
    return error(UNRESPONSIVE, what, f"The driver hangs: {what} did not return.", _READ_KERNEL_LOG)


def no_gpus() -> Finding:
    return error(
        Code.NO_GPUS,
        LIBRARY,
        "The driver runs, but reports no GPU.",
        f"In a container, request a GPU. On a host, check lspci. {_READ_KERNEL_LOG}",
    )


def no_gpu_readable() -> Finding:
    return error(
        NO_GPU_READABLE, LIBRARY, "The driver lists GPUs, but none can be read.", _READ_KERNEL_LOG
    )


def worker_died(how: str) -> Finding:
    return error(
        WORKER_DIED,
        "NVML worker",
        f"The process that reads NVML {how}.",
        "It is replaced by itself. If this goes on, the server's log has its last output.",
    )


def workers_stuck(count: int) -> Finding:
    return error(
        Code.WORKERS_STUCK,
        "NVML worker",
        f"{count} killed workers are stuck in the driver, and no more are started until one exits.",
        f"{_READ_KERNEL_LOG} The node probably needs a reboot.",
    )


def paused(path: Path, stuck_count: int) -> Finding:
    held = f" {stuck_count} stuck worker(s) may still hold the driver." if stuck_count else ""
    name = str(path)
    return error(
        Code.PAUSED,
        name,
        f"Reading is paused while {name} exists.{held}",
        "Remove the file to resume.",
    )
