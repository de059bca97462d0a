"""Takes a reading of the whole node, and decides how long to wait for each part of it.

This thread makes no NVML call itself, so it can always say what is stuck.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pynvml

from gpustat_svc.model.devices import was_read
from gpustat_svc.sources import outages, wire
from gpustat_svc.sources.worker.events import XidWatch
from gpustat_svc.sources.worker.gpu import UNRESPONSIVE_AFTER, Attempt, GpuReader
from gpustat_svc.sources.worker.names import ProcessNames
from gpustat_svc.sources.worker.probe import FAILURES, code_of, within
from gpustat_svc.threads import Job, JobThread
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_TIMED_OUT, Snapshot

INIT_TIMEOUT_SECONDS = 3.0
SHUTDOWN_TIMEOUT_SECONDS = 0.5
MAX_GPUS = 1024
HEAD_START = 0.003
# While one GPU is slow, how often to look whether the others have answered.
LOOK_INTERVAL = 0.025

_OUTAGES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: outages.not_loaded,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: outages.mismatch,
    pynvml.NVML_ERROR_NO_PERMISSION: outages.denied,
}


class NodeReader:
    def __init__(self, xids: XidWatch, names: ProcessNames, on_busy: Callable[[], None]) -> None:
        self._xids = xids
        self._names = names
        self._on_busy = on_busy
        self._busy_at = 0.0
        self._thread = JobThread("driver")
        self._counting: Job[int | Finding] | None = None
        self._versions: Snapshot | None = None  # Set once NVML is initialised.
        self._gpus: list[GpuReader] = []

    def read(self) -> Snapshot:
        self._busy_at = time.monotonic() + wire.BUSY_INTERVAL
        count = self._count()
        reading = Snapshot()
        if self._versions is not None:
            reading.CopyFrom(self._versions)
        if isinstance(count, Finding):
            reading.error.CopyFrom(count)
            return reading
        self._read_gpus(count, reading)
        self._xids.listen()
        self._names.fill(reading.gpus)
        if not any(map(was_read, reading.gpus)):
            reading.error.CopyFrom(_why_no_answer(reading))
        return reading

    def close(self) -> None:
        if self._versions is not None:
            self._thread.submit(pynvml.nvmlShutdown).wait(SHUTDOWN_TIMEOUT_SECONDS)

    def _count(self) -> int | Finding:
        if self._counting is None or self._counting.done():
            self._counting = self._thread.submit(self._open_and_count)
        job = self._counting
        patience = INIT_TIMEOUT_SECONDS if self._versions is None else UNRESPONSIVE_AFTER
        while not job.done() and time.monotonic() < job.started_at + patience:
            self._wait(job)
        return job.result() if job.done() else outages.unresponsive(self._current_call())

    def _open_and_count(self) -> int | Finding:
        try:
            if self._versions is None:
                pynvml.nvmlInit()
                self._versions = _read_versions()
            return within(pynvml.nvmlDeviceGetCount(), 0, MAX_GPUS) or outages.no_gpus()
        except FAILURES as error:
            return _explain(self._current_call(), error)

    def _current_call(self) -> str:
        return "nvmlInit" if self._versions is None else "nvmlDeviceGetCount"

    def _read_gpus(self, count: int, reading: Snapshot) -> None:
        if count != len(self._gpus):
            # Indices have shifted, so what each reader knows of its GPU is void.
            for gpu in self._gpus:
                gpu.close()
            self._gpus = [GpuReader(index, self._xids) for index in range(count)]
        attempts = list(_start_in_turn(self._gpus))
        begun = [attempt for attempt in attempts if attempt]
        for attempt in begun:
            while not self._wait(attempt.job) and time.monotonic() < _deadline(attempt, begun):
                pass
        for gpu, outcome in zip(self._gpus, attempts, strict=True):
            # The answer to an earlier read is dropped when it comes: it would pass for new.
            reading.gpus.append(
                outcome.job.result() if outcome and outcome.job.done() else gpu.late()
            )

    def _wait(self, job: Job[Any]) -> bool:
        if time.monotonic() > self._busy_at:
            self._busy_at = time.monotonic() + wire.BUSY_INTERVAL
            self._on_busy()
        return job.wait(LOOK_INTERVAL)


def _start_in_turn(gpus: list[GpuReader]) -> Iterator[Attempt | None]:
    """One after another while they are quick, and from the first slow one on, all at once.

    Threads that run together pass the GIL at every call, which doubles the cost of quick calls.
    """
    quick = True
    for gpu in gpus:
        attempt = gpu.start()
        if attempt and quick:
            quick = attempt.job.wait(HEAD_START)
        yield attempt


def _deadline(straggler: Attempt, attempts: list[Attempt]) -> float:
    """When a GPU is late. That is measured against the others: a slow driver is waited for."""
    finish = pace = 0.0
    for job, probe, _grace in attempts:
        if job.finished_at is not None and was_read(job.result()):
            finish = max(finish, job.finished_at)
            pace = max(pace, (job.finished_at - job.started_at) / probe.step_count)
    if not finish:
        return max(attempt.probe.stepped_at for attempt in attempts) + UNRESPONSIVE_AFTER
    # A GPU with many MIG devices has more to read, and is on time while it keeps half the pace.
    own_time = straggler.job.started_at + 2 * pace * straggler.probe.step_count
    return max(finish, own_time) + straggler.grace


def _read_versions() -> Snapshot:
    versions = Snapshot()
    with suppress(*FAILURES):
        versions.driver_version = pynvml.nvmlSystemGetDriverVersion()
    with suppress(*FAILURES):
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        versions.cuda_version = f"{major}.{rest // 10}"
    return versions


def _explain(call: str, error: Exception) -> Finding:
    code = code_of(error)
    if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        # The binding drops the loader's message, which tells an absent file from a broken one.
        return outages.not_found(str(error.__context__))
    if code in _OUTAGES:
        return _OUTAGES[code]()
    return outages.failed(call, f"{error} (NVML error {code})" if code else str(error))


def _why_no_answer(reading: Snapshot) -> Finding:
    if any(gpu.missing[0].reason == MISSING_REASON_TIMED_OUT for gpu in reading.gpus):
        return outages.unresponsive("reading the GPUs")
    return outages.no_gpu_readable()
