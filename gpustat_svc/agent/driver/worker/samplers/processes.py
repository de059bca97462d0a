"""Samples the processes on a GPU, merging NVML's compute, graphics and MPS lists."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from gpustat_svc.agent.driver.schedule import SETTINGS
from gpustat_svc.agent.driver.worker.probe import MAX_BYTES, Handle, Probe, within
from gpustat_svc.agent.driver.worker.samplers import memory
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED, Gpu, Process

MAX_PID = (1 << 31) - 1
# The driver samples each process about once a second, and leaves idle ones out.
SAMPLE_WINDOW_SECONDS = 2.0
# Below this utilization, it is believable that no process has a sample.
BUSY_PERCENT = 10
SAMPLES_CAPACITY = 256
INITIAL_CAPACITY, MAX_PROCESS_COUNT = 32, 1 << 16
_LIST_ATTEMPTS = 3
_KINDS = ("Compute", "Graphics", "MPSCompute")


class _ProcessInfo(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (
        ("pid", ctypes.c_uint),
        ("usedGpuMemory", ctypes.c_ulonglong),
        ("gpuInstanceId", ctypes.c_uint),
        ("computeInstanceId", ctypes.c_uint),
    )


class _WideProcessInfo(ctypes.Structure):
    """The longer struct that drivers from 535.43 to before 535.86 write instead.

    See https://github.com/XuehaiPan/nvitop/issues/75
    """

    _fields_ = (*_ProcessInfo._fields_, ("usedGpuCcProtectedMemory", ctypes.c_ulonglong))


class _Listing(NamedTuple):
    """What the last listing of a GPU's processes found."""

    used_bytes: list[int]  # That of the GPU, and of each MIG device.
    sizes: dict[tuple[int, str], int]
    has_mps_clients: bool = False


def memory_has_changed(probe: Probe) -> bool:
    """Return whether a process may have come, gone or grown since they were last listed."""
    return bool(probe.kept[__name__].used_bytes != _used_bytes(probe.gpu))


def read(probe: Probe) -> None:
    gpu, last = probe.gpu, probe.kept.get(__name__, _Listing([], {}))
    # Each list is costly, and an MPS client cannot appear without taking memory.
    is_steady = last.used_bytes == _used_bytes(gpu) and SETTINGS.isdisjoint(probe.fields)
    kinds = _KINDS[:2] if is_steady and not last.has_mps_clients else _KINDS
    has_mps_clients = False
    mig_uuids = {mig_instance_ids(device): device.uuid for device in gpu.mig_devices}
    found: dict[tuple[int, str], Process] = {}
    for handle_uuid, handle in {"": probe.handle, **probe.mig_handles}.items():
        # Listing a MIG parent's processes needs a privilege. Failing to is harmless, because the
        # lists of its MIG devices hold the same processes.
        field = "" if probe.mig_handles and not handle_uuid else "processes"
        for kind in kinds:
            with probe.step(field, optional=kind != "Compute"):
                for info in _list_processes(kind, handle):
                    pid = within(info.pid, 1, MAX_PID)
                    instance = (info.gpuInstanceId, info.computeInstanceId)
                    uuid = handle_uuid or mig_uuids.get(instance, "")
                    new = Process(pid=pid, mig_uuid=uuid, graphics_only=True)
                    process = found.setdefault((pid, uuid), new)
                    has_mps_clients |= kind == "MPSCompute"
                    process.graphics_only &= kind == "Graphics"
                    # A process in two lists has its whole use in each, so they are not summed.
                    if info.usedGpuMemory <= MAX_BYTES:
                        process.used_bytes = max(process.used_bytes, info.usedGpuMemory)
    sizes = {key: process.used_bytes for key, process in found.items()}
    if sizes and (_used_bytes(gpu), sizes) != (last.used_bytes, last.sizes):
        _read_memory_again(probe)
    probe.kept[__name__] = _Listing(_used_bytes(gpu), sizes, has_mps_clients)
    if not found:
        return
    gpu.processes.extend(found[key] for key in sorted(found))
    if not all(process.HasField("used_bytes") for process in gpu.processes):
        probe.add_missing("processes.used_bytes", MISSING_REASON_UNSUPPORTED)
    with probe.step("processes.sm_percent"):
        _read_utilization(probe.handle, gpu)


def _used_bytes(gpu: Gpu) -> list[int]:
    return [gpu.memory.used_bytes, *(device.memory.used_bytes for device in gpu.mig_devices)]


def _list_processes(kind: str, handle: Handle) -> list[Any]:
    """Return one of NVML's process lists.

    This bypasses pynvml's wrapper, which misreads the wide struct and calls the driver twice.
    """
    function, struct = _list_function(kind)
    if not function:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return _fetch(lambda buffer, count: function(handle, count, buffer), struct, INITIAL_CAPACITY)


def _fetch(call: Callable[[Any, Any], int], struct: Any, capacity: int) -> list[Any]:
    """Return the entries of a call that takes an array and a count, usually in one attempt."""
    for _ in range(_LIST_ATTEMPTS):
        infos, count = (struct * capacity)(), ctypes.c_uint(capacity)
        status = call(infos, ctypes.byref(count))
        if status == pynvml.NVML_SUCCESS:
            return list(infos[: count.value])
        if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
        # More processes may start before the next attempt, so this asks for spare room.
        capacity = 2 * max(capacity, within(count.value, 0, MAX_PROCESS_COUNT))
    raise pynvml.NVMLError(status)


@functools.cache
def _list_function(kind: str) -> tuple[Any, type[ctypes.Structure]]:
    """Return the newest C function for one list, or None, and the struct that it writes."""
    library, name = pynvml.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses"
    if not hasattr(library, f"{name}_v3"):
        return getattr(library, f"{name}_v2", None), _ProcessInfo
    # The drivers that write the wide struct export the first of these but not the second:
    # https://github.com/XuehaiPan/nvitop/pull/79
    wide = hasattr(library, "nvmlDeviceGetConfComputeMemSizeInfo") and not hasattr(
        library, "nvmlDeviceGetRunningProcessDetailList"
    )
    return getattr(library, f"{name}_v3"), _WideProcessInfo if wide else _ProcessInfo


def _read_utilization(handle: Handle, gpu: Gpu) -> None:
    processes = gpu.processes
    since = int((time.time() - SAMPLE_WINDOW_SECONDS) * 1e6)
    function = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    try:
        samples = _fetch(
            lambda buffer, count: function(handle, buffer, count, ctypes.c_ulonglong(since)),
            pynvml.c_nvmlProcessUtilizationSample_t,
            SAMPLES_CAPACITY,
        )
    except pynvml.NVMLError_NotFound:  # There are no samples.
        samples = []
    samples.sort(key=lambda sample: sample.timeStamp)
    latest = {sample.pid: within(sample.smUtil, 0, 100) for sample in samples if sample.pid}
    if latest and not any(process.pid in latest for process in processes):
        # In a container, some drivers list the container's PIDs but sample the host's, so 0% would
        # be a guess: https://github.com/Project-HAMi/HAMi-core/issues/112
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if not latest and gpu.utilization.gpu_percent >= BUSY_PERCENT:
        # Some process is computing, but the driver does not say which:
        # https://github.com/Project-HAMi/HAMi/issues/2015
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for process in processes:
        process.sm_percent = latest.get(process.pid, 0)


def _read_memory_again(probe: Probe) -> None:
    """Update the device memory if more is used now than before the processes were listed.

    A process may allocate between the two calls. Its new memory would then hide the same amount
    that belongs to a process which the driver does not list, and the device would look too empty.
    """
    devices = [(probe.mig_handles[device.uuid], device.memory) for device in probe.gpu.mig_devices]
    for handle, earlier in devices or [(probe.handle, probe.gpu.memory)]:
        if earlier.HasField("total_bytes"):
            with probe.step():
                if (later := memory.query(handle)).used_bytes > earlier.used_bytes:
                    earlier.CopyFrom(later)
