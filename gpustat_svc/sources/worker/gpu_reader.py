"""Reads the GPU at one NVML index, on a thread of its own so that a hang affects no other GPU."""

import time
from typing import NamedTuple

import pynvml

from gpustat_svc.model.devices import unreadable_gpu
from gpustat_svc.sources import conditions
from gpustat_svc.sources.worker.events import EventListener
from gpustat_svc.sources.worker.probe import NVML_FAILURES, GpuLostError, Probe, nvml_code
from gpustat_svc.sources.worker.samplers import FIELD_SCOPES, SAMPLERS, Group
from gpustat_svc.threads import Job, JobThread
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
        # The results that samplers declared final, by the fields that they fill.
        self._final: dict[tuple[str, ...], pb.Gpu] = {}
        self._penalty_ends_at = 0.0
        self._last: GpuRead | None = None

    def start(self) -> GpuRead | None:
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
        probe = Probe(self._index, FIELD_SCOPES)
        self._last = GpuRead(self._thread.submit(lambda: self._read(probe)), probe, grace)
        return self._last

    def timed_out(self) -> pb.Gpu:
        """Return this GPU's entry for a reading that it did not answer in time."""
        assert self._last
        hung = time.monotonic() - self._last.job.submitted_at >= UNRESPONSIVE_AFTER_SECONDS
        condition = conditions.UNRESPONSIVE if hung else None
        return self._unreadable(condition, pb.MISSING_REASON_TIMED_OUT)

    def close(self) -> None:
        self._thread.close()

    def _read(self, probe: Probe) -> pb.Gpu:
        try:
            probe.open()
        except NVML_FAILURES as error:
            if nvml_code(error) == pynvml.NVML_ERROR_NO_PERMISSION:
                return self._unreadable(conditions.ACCESS_DENIED, pb.MISSING_REASON_DENIED)
            needs_reset = nvml_code(error) == pynvml.NVML_ERROR_RESET_REQUIRED
            return self._unreadable(
                conditions.RESET_REQUIRED if needs_reset else conditions.GPU_LOST
            )
        if probe.gpu.uuid != self._uuid:
            self._uuid, self._final = probe.gpu.uuid, {}
        try:
            return self._sample(probe)
        except GpuLostError:
            return self._unreadable(conditions.GPU_LOST)

    def _sample(self, probe: Probe) -> pb.Gpu:
        gpu = probe.gpu
        self._run(Group.IDENTITY, probe)
        with probe.step("health.recent_xids"):
            self._xids.register(probe.handle, gpu.uuid)
        any_sensor_works = self._run(Group.SENSORS, probe)
        reasons = set() if any_sensor_works else {missing.reason for missing in gpu.missing}
        # A lost GPU can also show as "unknown error" from every call:
        # https://github.com/NVIDIA/dcgm-exporter/issues/604
        if pb.MISSING_REASON_FAILED in reasons:
            return self._unreadable(next(iter(gpu.health.conditions), conditions.GPU_LOST))
        if pb.MISSING_REASON_TIMED_OUT in reasons:
            return self._unreadable(conditions.UNRESPONSIVE, pb.MISSING_REASON_TIMED_OUT)
        self._run(Group.USAGE, probe)
        # A MIG parent denies an unprivileged caller, who can still read its MIG devices:
        # https://github.com/NVIDIA/nvidia-container-toolkit/issues/842
        if pb.MISSING_REASON_DENIED in reasons and not probe.mig_handles:
            return self._unreadable(conditions.ACCESS_DENIED, pb.MISSING_REASON_DENIED)
        return gpu

    def _run(self, group: Group, probe: Probe) -> bool:
        """Run a group of samplers, and return whether any of their steps succeeded."""
        gpu, successes_before = probe.gpu, probe.success_count
        for read, fields, _field_values in SAMPLERS[group]:
            if fields in self._final:
                gpu.MergeFrom(self._final[fields])
            elif read(probe):
                values = {field.name: v for field, v in gpu.ListFields() if field.name in fields}
                missing = [m for m in gpu.missing if m.field.partition(".")[0] in fields]
                self._final[fields] = pb.Gpu(**values, missing=missing)
        return probe.success_count > successes_before

    def _unreadable(
        self,
        condition: pb.Condition | None,
        reason: pb.MissingReason.ValueType = pb.MISSING_REASON_FAILED,
    ) -> pb.Gpu:
        return unreadable_gpu(self._index, self._uuid, reason, condition)
