"""Reads the GPU at one NVML index, on a thread of its own so that a hang affects no other GPU."""

import time
from collections.abc import Set
from typing import Any, NamedTuple

import pynvml

from gpustat_svc._base.threads import Job, JobThread
from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver.schedule import SETTINGS
from gpustat_svc.agent.driver.worker.events import EventListener
from gpustat_svc.agent.driver.worker.probe import (
    NVML_FAILURES,
    GpuLostError,
    Handle,
    Probe,
    address_of,
    nvml_code,
)
from gpustat_svc.agent.driver.worker.samplers import Group, activity
from gpustat_svc.agent.driver.worker.sampling import FAILURES, Sampling
from gpustat_svc.model.devices import unreadable_gpu
from gpustat_svc.v1 import snapshot_pb2 as pb

UNRESPONSIVE_AFTER_SECONDS = 2.0
# How long a reading waits for this GPU after the others have answered.
GRACE_SECONDS = 0.25
FIRST_GRACE_SECONDS = UNRESPONSIVE_AFTER_SECONDS  # The first calls may have to wake the GPU.
# A GPU that keeps stalling would delay every reading, so after a stall it gets less time.
GRACE_AFTER_STALL_SECONDS = 0.05
STALL_PENALTY_SECONDS = 10.0


class GpuRead(NamedTuple):
    """One read of one GPU, in progress or finished."""

    job: Job[pb.Gpu]
    probe: Probe
    grace: float


class GpuReader:
    """Runs the samplers for one GPU, one read at a time."""

    def __init__(self, index: int, xids: EventListener) -> None:
        self._index = index
        self._xids = xids
        self._thread = JobThread(f"gpu{index}")
        self._uuid = ""  # From the last read that got one.
        self.handle: Handle = None  # From the same read.
        self.sampling = Sampling()
        self._kept: dict[str, Any] = {}
        # This is set after any failure, because the GPU may have missed fields that were due.
        self._needs_full_read = True
        self._penalty_ends_at = 0.0
        self._last: GpuRead | None = None

    def start(self, fields: Set[str]) -> GpuRead | None:
        """Start a read and return it, or return None if the last one is still in the driver."""
        grace = FIRST_GRACE_SECONDS
        if self._last:
            job = self._last.job
            if job.finished_at is None:
                return None
            if job.finished_at - job.submitted_at > max(GRACE_SECONDS, self._last.grace):
                self._penalty_ends_at = job.finished_at + STALL_PENALTY_SECONDS
            has_stalled = time.monotonic() < self._penalty_ends_at
            grace = GRACE_AFTER_STALL_SECONDS if has_stalled else GRACE_SECONDS
        probe = Probe(self._index, fields)
        self._last = GpuRead(self._thread.submit(lambda: self._read(probe)), probe, grace)
        return self._last

    def timed_out(self) -> pb.Gpu:
        """Return this GPU's entry for a reading that it did not answer in time."""
        assert self._last
        hung = time.monotonic() - self._last.job.submitted_at >= UNRESPONSIVE_AFTER_SECONDS
        condition = conditions.UNRESPONSIVE if hung else None
        return self._unreadable(condition, pb.MISSING_REASON_TIMED_OUT)

    def close(self) -> Job[None]:
        job = self._thread.submit(self._forget)
        self._thread.close()
        return job

    def _read(self, probe: Probe) -> pb.Gpu:
        in_full, self._needs_full_read = self._needs_full_read, False
        try:
            self._open(probe, check_uuid=in_full or not SETTINGS.isdisjoint(probe.fields))
        except NVML_FAILURES as error:
            if nvml_code(error) == pynvml.NVML_ERROR_NO_PERMISSION:
                return self._unreadable(conditions.ACCESS_DENIED, pb.MISSING_REASON_DENIED)
            needs_reset = nvml_code(error) == pynvml.NVML_ERROR_RESET_REQUIRED
            return self._unreadable(
                conditions.RESET_REQUIRED if needs_reset else conditions.GPU_LOST
            )
        if probe.gpu.uuid != self._uuid:
            self._forget()
            self._uuid, in_full = probe.gpu.uuid, True
        probe.kept = self._kept
        try:
            return self._sample(probe, in_full=in_full)
        except GpuLostError:
            return self._unreadable(conditions.GPU_LOST)

    def _open(self, probe: Probe, *, check_uuid: bool) -> None:
        """Look up the handle, because indices can shift, and the UUID if the handle is another."""
        probe.handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
        is_same = self.handle and address_of(probe.handle) == address_of(self.handle)
        is_known = is_same and not check_uuid
        probe.gpu.uuid = self._uuid if is_known else pynvml.nvmlDeviceGetUUID(probe.handle)
        self.handle = probe.handle

    def _sample(self, probe: Probe, *, in_full: bool) -> pb.Gpu:
        gpu, sampling = probe.gpu, self.sampling
        sampling.begin(probe, in_full=in_full)
        sampling.run(Group.IDENTITY, probe)
        with probe.step("health.recent_xids"):
            self._xids.register(probe.handle, gpu.uuid)
        steps_before, successes_before = probe.step_count, probe.success_count
        sampling.run(Group.SENSORS, probe)
        all_failed = probe.step_count > steps_before and probe.success_count == successes_before
        reasons = {missing.reason for missing in gpu.missing} if all_failed else set()
        if not in_full and (reasons.intersection(FAILURES) or _is_denied(reasons, gpu)):
            return self._sample(probe, in_full=True)  # A few calls are too little to go by.
        # A lost GPU can also show as "unknown error" from every call:
        # https://github.com/NVIDIA/dcgm-exporter/issues/604
        if pb.MISSING_REASON_FAILED in reasons:
            return self._unreadable(next(iter(gpu.health.conditions), conditions.GPU_LOST))
        if pb.MISSING_REASON_TIMED_OUT in reasons:
            return self._unreadable(conditions.UNRESPONSIVE, pb.MISSING_REASON_TIMED_OUT)
        sampling.run(Group.USAGE, probe)
        if _is_denied(reasons, gpu):
            return self._unreadable(conditions.ACCESS_DENIED, pb.MISSING_REASON_DENIED)
        sampling.finish(probe)
        return gpu

    def _forget(self) -> None:
        """Drop all that is kept of the GPU that this index had."""
        activity.release(self._kept)
        self._kept, self.sampling = {}, Sampling()

    def _unreadable(
        self,
        condition: pb.Condition | None,
        reason: pb.MissingReason.ValueType = pb.MISSING_REASON_FAILED,
    ) -> pb.Gpu:
        self._needs_full_read = True
        return unreadable_gpu(self._index, self._uuid, reason, condition)


def _is_denied(reasons: Set[int], gpu: pb.Gpu) -> bool:
    # A MIG parent denies an unprivileged caller, who can still read its MIG devices:
    # https://github.com/NVIDIA/nvidia-container-toolkit/issues/842
    return pb.MISSING_REASON_DENIED in reasons and not gpu.mig_devices
