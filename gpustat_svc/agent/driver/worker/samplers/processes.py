"""Samples the processes on a GPU, and how much each of them computes."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    MAX_BYTES,
    Handle,
    Probe,
    plain,
    sampler,
    unsupported,
    within,
)
from gpustat_svc.agent.driver.worker.samplers import memory, unified_memory

MAX_PID = (1 << 31) - 1
# The driver samples each process about once a second, and leaves idle ones out. The window reaches
# back to the last run, within these bounds, so that work between two runs is not missed.
MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS = 2.0, 12.0
SAMPLES_CAPACITY = 256
INITIAL_CAPACITY, MAX_PROCESS_COUNT = 32, 1 << 16
_LIST_ATTEMPTS = 3
_KINDS = ("Compute", "Graphics", "MPSCompute")
_UtilizationSample = plain(pynvml.c_nvmlProcessUtilizationSample_t)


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


@sampler
def processes(probe: Probe) -> None:
    """Merge NVML's compute, graphics and MPS lists, of the GPU and of each MIG device."""
    devices = probe.kept.get("MIG handles", ())
    mig_uuids = {(f["gpu_instance_id"], f["compute_instance_id"]): f["uuid"] for _, f in devices}
    found: dict[tuple[int, str], dict[str, Any]] = {}
    for handle, handle_uuid in [(probe.handle, ""), *((h, f["uuid"]) for h, f in devices)]:
        # Listing a MIG parent's processes needs a privilege. Failing to is harmless, because the
        # lists of its MIG devices hold the same processes.
        field = "" if devices and not handle_uuid else "processes"
        for kind in _KINDS:
            query = functools.partial(_list_processes, kind, handle)
            for info in probe.call(field, query, optional=kind != "Compute") or ():
                instance = (info.gpuInstanceId, info.computeInstanceId)
                uuid = handle_uuid or mig_uuids.get(instance, "")
                new = {"pid": info.pid, "mig_uuid": uuid, "graphics_only": True}
                process = found.setdefault((info.pid, uuid), new)
                process["graphics_only"] &= kind == "Graphics"
                if kind == "Graphics":
                    process["graphics"] = True
                # A process in two lists has its whole use in each, so they are not summed.
                if info.usedGpuMemory <= MAX_BYTES:
                    process["used_bytes"] = max(process.get("used_bytes", 0), info.usedGpuMemory)
    listed = [found[key] for key in sorted(found)]
    if listed and listed != probe.kept.get("processes"):
        memory.raise_used_memory(probe)
        unified_memory.lower_figures(probe)
    probe.values["processes"] = probe.kept["processes"] = listed
    if not all("used_bytes" in process for process in listed):
        probe.missing["processes.used_bytes"] = "UNSUPPORTED"


@sampler
def process_utilization(probe: Probe) -> None:
    """Sample the SM utilization of each process that was last listed, by PID."""
    now = time.monotonic()
    since_last_run, probe.kept["utilization at"] = now - probe.kept.get("utilization at", now), now
    window = min(max(MIN_WINDOW_SECONDS, since_last_run), MAX_WINDOW_SECONDS)
    if pids := {process["pid"] for process in probe.kept.get("processes", ())}:
        probe.read("processes.sm_percent", lambda: _sm_percents(probe.handle, pids, window))


def _list_processes(kind: str, handle: Handle) -> list[Any]:
    """Return one of NVML's process lists.

    This bypasses pynvml's wrapper, which misreads the wide struct and calls the driver twice.
    """
    function, struct = _list_function(kind)
    if not function:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    infos = _fetch(lambda buffer, count: function(handle, count, buffer), struct, INITIAL_CAPACITY)
    return [info for info in infos if within(info.pid, 1, MAX_PID)]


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


def _sm_percents(handle: Handle, pids: set[int], window: float) -> dict[int, int]:
    since = int((time.time() - window) * 1e6)
    function = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    try:
        samples = _fetch(
            lambda buffer, count: function(handle, buffer, count, ctypes.c_ulonglong(since)),
            _UtilizationSample,
            SAMPLES_CAPACITY,
        )
    except pynvml.NVMLError_NotFound:  # There are no samples.
        samples = []
    samples.sort(key=lambda sample: sample.timeStamp)
    latest = {sample.pid: within(sample.smUtil, 0, 100) for sample in samples if sample.pid}
    if latest and pids.isdisjoint(latest):
        # In a container, some drivers list the container's PIDs but sample the host's, so 0% would
        # be a guess: https://github.com/Project-HAMi/HAMi-core/issues/112
        raise unsupported()
    return {pid: latest.get(pid, 0) for pid in pids}
