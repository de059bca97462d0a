"""Reads the GPU at one NVML index, on a thread of its own."""

import time
from typing import NamedTuple

import pynvml

from gpustat_svc.model.devices import unreadable_gpu
from gpustat_svc.sources import conditions
from gpustat_svc.sources.worker import mig, processes, sensors
from gpustat_svc.sources.worker.events import XidWatch
from gpustat_svc.sources.worker.probe import FAILURES, GpuLostError, Handle, Probe, code_of
from gpustat_svc.threads import Job, JobThread
from gpustat_svc.v1.snapshot_pb2 import (
    MISSING_REASON_DENIED,
    MISSING_REASON_FAILED,
    MISSING_REASON_TIMED_OUT,
    MISSING_REASON_UNSUPPORTED,
    Condition,
    Gpu,
)

UNRESPONSIVE_AFTER = 2.0
# How long a read waits for this GPU once others have answered.
GRACE = 0.25
FIRST_GRACE = UNRESPONSIVE_AFTER  # The first calls may have to wake the GPU.
# A GPU that stalls again and again would cost the others GRACE on every read.
PROBATION_GRACE = 0.05
PROBATION = 10.0


class Attempt(NamedTuple):
    """One GPU's part in one reading."""

    job: Job[Gpu]
    probe: Probe
    grace: float


class GpuReader:
    def __init__(self, index: int, xids: XidWatch) -> None:
        self._index = index
        self._xids = xids
        self._thread = JobThread(f"gpu{index}")
        self._uuid = ""  # As last read, to name the GPU when it cannot name itself.
        self._identity = Gpu()
        self._probation_ends = 0.0
        self._last: Attempt | None = None

    def start(self) -> Attempt | None:
        """Begin a read, unless the one before is still in the driver."""
        grace = FIRST_GRACE
        if self._last:
            job = self._last.job
            if job.finished_at is None:
                return None
            if job.finished_at - job.started_at > max(GRACE, self._last.grace):
                self._probation_ends = job.finished_at + PROBATION
            grace = PROBATION_GRACE if time.monotonic() < self._probation_ends else GRACE
        probe = Probe(self._index)
        self._last = Attempt(self._thread.submit(lambda: self._read(probe)), probe, grace)
        return self._last

    def late(self) -> Gpu:
        """The entry for a reading that this GPU has missed."""
        assert self._last
        hung = time.monotonic() - self._last.job.started_at >= UNRESPONSIVE_AFTER
        condition = conditions.UNRESPONSIVE if hung else None
        return unreadable_gpu(self._index, self._uuid, MISSING_REASON_TIMED_OUT, condition)

    def close(self) -> None:
        self._thread.close()

    def _read(self, probe: Probe) -> Gpu:
        try:
            # Both are asked anew each time: the GPU at an index can change.
            handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
            self._uuid = probe.gpu.uuid = pynvml.nvmlDeviceGetUUID(handle)
        except FAILURES as error:
            if code_of(error) == pynvml.NVML_ERROR_NO_PERMISSION:
                return unreadable_gpu(
                    self._index, self._uuid, MISSING_REASON_DENIED, conditions.ACCESS_DENIED
                )
            if code_of(error) == pynvml.NVML_ERROR_RESET_REQUIRED:
                return self._failed(conditions.recovery_required("a GPU reset"))
            return self._failed(conditions.GPU_LOST)
        try:
            return self._read_device(probe, handle)
        except GpuLostError:
            return self._failed(conditions.GPU_LOST)

    def _read_device(self, probe: Probe, handle: Handle) -> Gpu:
        gpu = probe.gpu
        self._read_identity(probe, handle)
        with probe("health.recent_xids"):
            self._xids.register(handle, gpu.uuid)
        successes = probe.step_count - probe.failure_count
        sensors.read_figures(probe, handle)
        nothing_worked = probe.step_count - probe.failure_count == successes
        reasons = {missing.reason for missing in gpu.missing} if nothing_worked else set()
        if MISSING_REASON_FAILED in reasons:  # Loss also shows as "unknown error" from every call.
            return self._failed(next(iter(gpu.health.conditions), conditions.GPU_LOST))
        if MISSING_REASON_TIMED_OUT in reasons:
            return unreadable_gpu(
                self._index, self._uuid, MISSING_REASON_TIMED_OUT, conditions.UNRESPONSIVE
            )
        mig_handles = mig.read_mig(probe, handle)
        if MISSING_REASON_DENIED in reasons and not mig_handles:
            return unreadable_gpu(
                self._index, self._uuid, MISSING_REASON_DENIED, conditions.ACCESS_DENIED
            )
        if not gpu.HasField("vgpu_licensed") and not sensors.read_licence(probe, handle):
            self._identity.vgpu_licensed = gpu.vgpu_licensed
        processes.read_processes(probe, handle, mig_handles)
        if gpu.processes:
            sensors.read_memory_again(probe, handle, mig_handles)
        return gpu

    def _read_identity(self, probe: Probe, handle: Handle) -> None:
        gpu = probe.gpu
        if self._identity.uuid == gpu.uuid:
            gpu.MergeFrom(self._identity)
            return
        self._identity = Gpu()
        sensors.read_identity(probe, handle)
        if all(missing.reason == MISSING_REASON_UNSUPPORTED for missing in gpu.missing):
            self._identity.CopyFrom(gpu)

    def _failed(self, condition: Condition) -> Gpu:
        return unreadable_gpu(self._index, self._uuid, MISSING_REASON_FAILED, condition)
