"""The findings that say why the driver cannot be read, and what to do about it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.conditions import STALL_ADVICE
from gpustat_svc.model.findings import error, warning
from gpustat_svc.v1.finding_pb2 import Finding

_LIBRARY = "libnvidia-ml.so.1"
_WORKER = "NVML worker"
_READ_KERNEL_LOG = "Look for NVRM and Xid lines in the kernel log (dmesg)."
PERSISTENCE_ADVICE = (
    "Turn on persistence mode by running nvidia-persistenced. Without it, the driver starts each "
    "GPU anew whenever no program has it open."
)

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

STARTING = error(
    Code.NVML_STARTING,
    "nvmlInit",
    "Waiting for NVML to start, which can take several seconds for each GPU.",
    PERSISTENCE_ADVICE,
)


def _library_not_found(loader_error: str) -> Finding:
    message = f"The NVIDIA driver's library cannot be loaded: {loader_error}."
    fix = (
        "On a host, install the NVIDIA driver. In a container, request a GPU (--gpus all, or "
        "--device nvidia.com/gpu=all) with the `utility` driver capability; `gpustat-svc doctor` "
        "looks for the cause. To try the service without a GPU, serve with --simulate."
    )
    return error(Code.NVML_NOT_FOUND, _LIBRARY, message, fix)


def in_driver_sample(values: Mapping[str, Any]) -> Finding | None:
    """Return the outage that the sampler which starts NVML and counts the GPUs found, if any."""
    if "outage" not in values:
        return NO_GPUS if values.get("gpu_count") == 0 else None
    code, call, cause = values["outage"]
    if code == Code.NVML_NOT_FOUND:
        return _library_not_found(cause)
    for outage in (DRIVER_NOT_LOADED, DRIVER_MISMATCH, DRIVER_DENIED):
        if code == outage.code:
            return outage
    # See https://github.com/NVIDIA/nvidia-docker/issues/1730
    fix = "If a running container lost its devices after `systemctl daemon-reload`, recreate it."
    return error(Code.NVML_FAILED, call, f"{call} failed: {cause}.", f"{_READ_KERNEL_LOG} {fix}")


def unresponsive(call: str) -> Finding:
    message = f"The driver has stalled: {call} did not return."
    return error(Code.NVML_UNRESPONSIVE, call, message, STALL_ADVICE)


def worker_died(how: str) -> Finding:
    fix = "It restarts automatically. If this goes on, see its last output in the server's log."
    return error(Code.WORKER_DIED, _WORKER, f"The process that reads NVML {how}.", fix)


def sampler_crashed(sampler: str, how: str) -> Finding:
    message = f"The process that reads NVML {how} in the {sampler} sampler."
    fix = "It restarts at once. If that happens twice on one GPU, the sampler is left out there."
    return error(Code.WORKER_DIED, sampler, message, fix)


def ends_by_itself(outage: Finding) -> bool:
    """Return whether a command that examines the node should wait for an outage to end."""
    is_samplers_crash = outage.code == Code.WORKER_DIED and outage.subject != _WORKER
    return is_samplers_crash or outage.code == Code.NVML_STARTING


def workers_stuck(count: int) -> Finding:
    message = f"{count} killed workers are stuck in the driver. No more start until one exits."
    fix = f"{_READ_KERNEL_LOG} The node probably needs a reboot."
    return error(Code.WORKERS_STUCK, _WORKER, message, fix)


def paused(path: Path, stuck_count: int) -> Finding:
    held = f" {stuck_count} stuck worker(s) may still hold the driver." if stuck_count else ""
    message = f"Reading is paused while {path} exists.{held}"
    return error(Code.PAUSED, str(path), message, "Remove the file to resume.")


def slow_start(seconds: float) -> Finding:
    """Return the warning that follows the outage NVML_STARTING."""
    message = f"NVML took {seconds:.0f} s to start."
    return warning(Code.SLOW_START, "nvmlInit", message, PERSISTENCE_ADVICE)
