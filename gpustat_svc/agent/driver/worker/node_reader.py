"""Takes a reading of every GPU, and decides how long to wait for each."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from typing import Any

import pynvml

from gpustat_svc._base.threads import Job, JobThread
from gpustat_svc.agent.driver import outages, wire
from gpustat_svc.agent.driver.worker.events import EventListener
from gpustat_svc.agent.driver.worker.gpu_reader import (
    UNRESPONSIVE_AFTER_SECONDS,
    GpuRead,
    GpuReader,
)
from gpustat_svc.agent.driver.worker.probe import NVML_FAILURES, nvml_code, within
from gpustat_svc.agent.driver.worker.topology import TopologyReader
from gpustat_svc.model.devices import was_read
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_TIMED_OUT, Snapshot

INIT_TIMEOUT_SECONDS = 3.0
RELEASE_TIMEOUT_SECONDS = 0.1
SHUTDOWN_TIMEOUT_SECONDS = 0.5
MAX_GPUS = 1024
# GPUs are read one after another for as long as each takes less than this.
SEQUENTIAL_READ_SECONDS = 0.003
# While one GPU is slow, this is how often its deadline is computed again.
DEADLINE_CHECK_INTERVAL_SECONDS = 0.025

_OUTAGES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: outages.DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: outages.DRIVER_MISMATCH,
    pynvml.NVML_ERROR_NO_PERMISSION: outages.DRIVER_DENIED,
}


class NodeReader:
    """Takes readings. NVML is only called on other threads, so a hang can always be reported."""

    def __init__(
        self,
        xids: EventListener,
        send_heartbeat: Callable[[], None],
        sequential_seconds: float = SEQUENTIAL_READ_SECONDS,
    ) -> None:
        self._sequential_seconds = sequential_seconds
        self._xids = xids
        self._send_heartbeat = send_heartbeat
        self._heartbeat_due_at = 0.0
        self._thread = JobThread("driver")
        self._count_job: Job[int | Finding] | None = None
        self._versions: Snapshot | None = None  # None until NVML is initialised.
        self._readers: list[GpuReader] = []
        self._topology = TopologyReader()

    def read(self, fields: Set[str]) -> Snapshot:
        self._heartbeat_due_at = time.monotonic() + wire.HEARTBEAT_INTERVAL_SECONDS
        count = self._count_gpus()
        reading = Snapshot()
        if self._versions is not None:
            reading.CopyFrom(self._versions)
        if isinstance(count, Finding):
            reading.error.CopyFrom(count)
            return reading
        self._read_gpus(count, fields, reading)
        self._topology.add_to(reading.gpus, [reader.handle for reader in self._readers])
        self._xids.start()
        if not any(map(was_read, reading.gpus)):
            hung = any(gpu.missing[0].reason == MISSING_REASON_TIMED_OUT for gpu in reading.gpus)
            reading.error.CopyFrom(
                outages.unresponsive("reading the GPUs") if hung else outages.NO_GPU_READABLE
            )
        return reading

    def take_totals(self) -> list[tuple[object, ...]]:
        """Return the name and totals of each sampler since the last call, over all GPUs."""
        by_name = defaultdict(list)
        for sampling in (reader.sampling for reader in self._readers):
            totals, sampling.totals = sampling.totals, {}
            for name, values in list(totals.items()):
                by_name[name].append(values)
        return [(name, *map(sum, zip(*rows, strict=True))) for name, rows in by_name.items()]

    def close(self) -> None:
        deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
        for job in [reader.close() for reader in self._readers]:
            job.wait(deadline - time.monotonic())
        if self._versions is not None:
            self._thread.submit(pynvml.nvmlShutdown).wait(SHUTDOWN_TIMEOUT_SECONDS)

    def _count_gpus(self) -> int | Finding:
        """Return the number of GPUs, or the outage that keeps them from being counted."""
        if self._count_job is None or self._count_job.done():
            self._count_job = self._thread.submit(self._init_and_count)
        job = self._count_job
        timeout = INIT_TIMEOUT_SECONDS if self._versions is None else UNRESPONSIVE_AFTER_SECONDS
        while not job.done() and time.monotonic() < job.submitted_at + timeout:
            self._wait_briefly(job)
        return job.result() if job.done() else outages.unresponsive(self._current_call())

    def _init_and_count(self) -> int | Finding:
        try:
            if self._versions is None:
                pynvml.nvmlInit()
                self._versions = _read_versions()
            return within(pynvml.nvmlDeviceGetCount(), 0, MAX_GPUS) or outages.NO_GPUS
        except NVML_FAILURES as error:
            return _outage(self._current_call(), error)

    def _current_call(self) -> str:
        return "nvmlInit" if self._versions is None else "nvmlDeviceGetCount"

    def _read_gpus(self, count: int, fields: Set[str], reading: Snapshot) -> None:
        if count != len(self._readers):
            # NVML's indices have shifted, so what each reader remembers may be of another GPU.
            for reader in self._readers:
                reader.close()
            self._readers = [GpuReader(index, self._xids) for index in range(count)]
        reads = list(_start_reads(self._readers, fields, self._sequential_seconds))
        started = [read for read in reads if read]
        for read in started:
            while not self._wait_briefly(read.job) and time.monotonic() < _deadline(read, started):
                pass
        # A read that is still stuck from an earlier reading is None here. Its result is never
        # used, because its old values would be served as new ones.
        for reader, own in zip(self._readers, reads, strict=True):
            reading.gpus.append(own.job.result() if own and own.job.done() else reader.timed_out())

    def _wait_briefly(self, job: Job[Any]) -> bool:
        """Return whether the job is done, after a short wait and a heartbeat if one is due."""
        if time.monotonic() > self._heartbeat_due_at:
            self._heartbeat_due_at = time.monotonic() + wire.HEARTBEAT_INTERVAL_SECONDS
            self._send_heartbeat()
        return job.wait(DEADLINE_CHECK_INTERVAL_SECONDS)


def _start_reads(
    readers: list[GpuReader], fields: Set[str], slow_seconds: float
) -> Iterator[GpuRead | None]:
    """Start the reads one after another, and from the first slow one on, all at once.

    Threads that run together hand over the GIL at every NVML call, which doubles the CPU time of
    quick calls.
    """
    sequential = True
    for reader in readers:
        read = reader.start(fields)
        if read and sequential:
            sequential = read.job.wait(slow_seconds)
        yield read


def _deadline(pending: GpuRead, reads: list[GpuRead]) -> float:
    """Return the time at which a pending read counts as timed out.

    It is relative to the other GPUs, so a driver that is slow for all of them is waited for.
    """
    last_finish = step_seconds = 0.0
    for job, probe, _grace in reads:
        if job.finished_at is not None and was_read(job.result()):
            last_finish = max(last_finish, job.finished_at)
            step_seconds = max(
                step_seconds, (job.finished_at - job.submitted_at) / probe.step_count
            )
    if not last_finish:
        return max(read.probe.last_step_at for read in reads) + UNRESPONSIVE_AFTER_SECONDS
    # A GPU with many MIG devices has more steps, so it is on time while it keeps half the speed.
    expected = pending.job.submitted_at + 2 * step_seconds * pending.probe.step_count
    return max(last_finish, expected) + pending.grace


def _read_versions() -> Snapshot:
    versions = Snapshot()
    with suppress(*NVML_FAILURES):
        versions.driver_version = pynvml.nvmlSystemGetDriverVersion()
    with suppress(*NVML_FAILURES):
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        versions.cuda_version = f"{major}.{rest // 10}"
    return versions


def _outage(call: str, error: Exception) -> Finding:
    code = nvml_code(error)
    if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        # pynvml's _LoadNvmlLibrary replaces the loader's error, which says whether the file is
        # absent or broken, so that is taken from the exception's context.
        return outages.library_not_found(str(error.__context__))
    if code in _OUTAGES:
        return _OUTAGES[code]
    return outages.call_failed(call, f"{error} (NVML error {code})" if code else str(error))
