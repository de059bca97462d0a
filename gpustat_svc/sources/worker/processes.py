"""The processes on one GPU: NVML's three lists as one."""

import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any

import pynvml

from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.sources.worker.probe import Handle, Probe, within
from gpustat_svc.sources.worker.sensors import MAX_BYTES
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED, Process

MAX_PID = (1 << 31) - 1
# The driver samples about once a second, and leaves idle processes out.
SAMPLE_WINDOW = 2.0
USUAL_COUNT, MAX_COUNT = 32, 1 << 16
_LIST_ATTEMPTS = 3
_NO_SUCH_CALL = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
_NO_SAMPLES = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)


class _Entry(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (
        ("pid", ctypes.c_uint),
        ("usedGpuMemory", ctypes.c_ulonglong),
        ("gpuInstanceId", ctypes.c_uint),
        ("computeInstanceId", ctypes.c_uint),
    )


class _WideEntry(ctypes.Structure):
    """What drivers from 535.43 to before 535.86 write instead."""

    _fields_ = (*_Entry._fields_, ("usedGpuCcProtectedMemory", ctypes.c_ulonglong))


def read_processes(probe: Probe, handle: Handle, mig_handles: dict[str, Handle]) -> None:
    gpu = probe.gpu
    instances = {mig_instance_ids(device): device.uuid for device in gpu.mig_devices}
    found: dict[tuple[int, str], Process] = {}
    for mig_uuid, device in {"": handle, **mig_handles}.items():
        # A MIG GPU's own lists need a privilege. Without it, its devices' lists tell the same.
        redundant = bool(mig_handles) and not mig_uuid
        for kind in ("Compute", "Graphics", "MPSCompute"):
            with probe("" if redundant else "processes", optional=kind != "Compute"):
                for entry in _list(kind, device):
                    pid = within(entry.pid, 1, MAX_PID)
                    instance = (entry.gpuInstanceId, entry.computeInstanceId)
                    place = mig_uuid or instances.get(instance, "")
                    if (pid, place) not in found:
                        found[pid, place] = Process(pid=pid, mig_uuid=place, graphics_only=True)
                    found[pid, place].graphics_only &= kind == "Graphics"
                    _merge_memory(found[pid, place], entry.usedGpuMemory)
    if not found:
        return
    gpu.processes.extend(found[key] for key in sorted(found))
    if not all(process.HasField("used_bytes") for process in gpu.processes):
        probe.lacks("processes.used_bytes", MISSING_REASON_UNSUPPORTED)
    with probe("processes.sm_percent"):
        _read_activity(handle, gpu.processes)


def _merge_memory(process: Process, used: int) -> None:
    # All ones means unknown. A process that is in two lists has its one figure in both.
    if used <= MAX_BYTES:
        process.used_bytes = max(process.used_bytes, used)


def _list(kind: str, handle: Handle) -> list[Any]:
    """Not by pynvml's wrapper, which misreads wide entries and asks the driver twice."""
    call, entry_type = _list_call(kind)
    room = USUAL_COUNT
    for _ in range(_LIST_ATTEMPTS):
        entries, count = (entry_type * room)(), ctypes.c_uint(room)
        status = call(handle, ctypes.byref(count), entries) if call else _NO_SUCH_CALL
        if status == pynvml.NVML_SUCCESS:
            return entries[: count.value]
        if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
        room = 2 * max(room, within(count.value, 0, MAX_COUNT))  # It may grow meanwhile.
    raise pynvml.NVMLError(status)


@functools.cache
def _list_call(kind: str) -> tuple[Any, type[ctypes.Structure]]:
    library, name = pynvml.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses"
    if not hasattr(library, f"{name}_v3"):
        return getattr(library, f"{name}_v2", None), _Entry
    # Those drivers are known by what else they export.
    wide = hasattr(library, "nvmlDeviceGetConfComputeMemSizeInfo") and not hasattr(
        library, "nvmlDeviceGetRunningProcessDetailList"
    )
    return getattr(library, f"{name}_v3"), _WideEntry if wide else _Entry


def _read_activity(handle: Handle, processes: Sequence[Process]) -> None:
    since = int((time.time() - SAMPLE_WINDOW) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
    except pynvml.NVMLError as error:
        if error.value not in _NO_SAMPLES:
            raise
        samples = []
    samples.sort(key=lambda sample: sample.timeStamp)
    latest = {sample.pid: within(sample.smUtil, 0, 100) for sample in samples if sample.pid}
    if latest and not any(process.pid in latest for process in processes):
        # In a container, some drivers list its PIDs but sample the host's. Zero would be a guess.
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for process in processes:
        process.sm_percent = latest.get(process.pid, 0)
