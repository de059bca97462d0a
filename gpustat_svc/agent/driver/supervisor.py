"""The source that reads NVML, through a worker process that is replaced whenever it fails.

The server itself never calls NVML. A call can crash or hang forever
(https://github.com/NVIDIA/go-nvml/issues/152), and an upgraded library loads only in a new process.
"""

import asyncio
import copy
import logging
import os
import time
from pathlib import Path

import anyio

from gpustat_svc._base.backoff import Backoff
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc.agent.driver import outages
from gpustat_svc.agent.driver.schedule import ALL, Fields
from gpustat_svc.agent.driver.source import SamplerTotals, SourceCallbacks
from gpustat_svc.agent.driver.worker_process import WorkerProcess
from gpustat_svc.model.devices import was_read
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Snapshot

MIN_RESTART_DELAY_SECONDS = 0.25
MAX_RESTART_DELAY_SECONDS = 5.0
# The back-off starts over once a worker has run for this long.
STABLE_AFTER_SECONDS = 30.0
# How long a hung worker stays active while new ones hang too. Its nvmlInit may only be slow:
# without persistence mode, that takes seconds for each GPU.
HUNG_WORKER_TIMEOUT_SECONDS = 60.0
MAX_STUCK_WORKERS = 3
PAUSE_CHECK_INTERVAL_SECONDS = 0.25
LOST_GPU_RETRY_INTERVAL_SECONDS = 30.0

# In these outages the driver works but no GPU answers, so XIDs may still arrive.
_GPU_OUTAGES = (Code.NVML_UNRESPONSIVE, Code.NO_GPU_READABLE)
_UNREACHABLE = (ConditionCode.GPU_LOST, ConditionCode.UNRESPONSIVE)

log = logging.getLogger(__name__)


class NvmlSource:
    """A `Source` that supervises NVML workers, and runs none while the pause file exists."""

    def __init__(self, callbacks: SourceCallbacks, pause_file: Path | None = None) -> None:
        self.sampler_totals: dict[str, SamplerTotals] = {}
        self._callbacks = callbacks
        self._pause_file = pause_file
        self._workers: list[WorkerProcess] = []  # All that are not known to have exited.
        self._active: WorkerProcess | None = None  # The one that takes readings.
        # The last worker that could read the GPUs. It is registered for their XIDs, so it is kept
        # while none of them answers.
        self._xid_worker: WorkerProcess | None = None
        self._last_failure = Snapshot()  # What `read` returns while no worker is active.
        self._failing = asyncio.Event()
        self._ready = asyncio.Event()  # Set once there is an active worker or a known failure.
        self._keep_hung_worker_until = 0.0
        self._logged_output = False
        self._max_gpu_count = self._readable_count = 0
        self._some_gpus_unreachable = False

    async def read(self, fields: Fields = ALL) -> Snapshot:
        while True:
            await self._ready.wait()
            if not (worker := self._active):
                return Snapshot.FromString(self._last_failure.SerializeToString())
            reading = await worker.read(fields)
            # A worker that was replaced during the read reports its own death, which is no outage.
            if worker is self._active:
                self._record(reading)
                return reading

    async def run(self) -> None:
        while True:
            if not self._is_paused():
                await self._supervise_until_paused()
            assert self._pause_file
            self._fail(outages.paused(self._pause_file, self._count_stuck()))
            await self._wait_until(paused=False)

    async def _supervise_until_paused(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._supervise)
                await self._wait_until(paused=True)
                tasks.cancel_scope.cancel()
        finally:
            # PAUSED tells the operator that the driver is free, so reads wait until that is true.
            self._ready.clear()
            self._active = self._xid_worker = None
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _supervise(self) -> None:
        """Start a worker, and try a new one with back-off whenever readings fail."""
        self._failing.set()
        backoff = Backoff(MIN_RESTART_DELAY_SECONDS, MAX_RESTART_DELAY_SECONDS)
        while True:
            began = time.monotonic()
            if self._failing.is_set():
                await self._try_new_worker()
            await self._wait_until_failing()
            if self._active and not _is_hung(self._last_failure):
                await self._set_active(None)
            if self._last_failure.error.code not in _GPU_OUTAGES:
                # An open NVML handle would keep the driver from being reloaded.
                await self._set_xid_worker(None)
            if time.monotonic() - began > STABLE_AFTER_SECONDS:
                backoff.reset()
            delay = began + backoff.next() - time.monotonic()
            await asyncio.sleep(max(MIN_RESTART_DELAY_SECONDS, delay))

    async def _wait_until_failing(self) -> None:
        while not self._failing.is_set():
            await self._set_xid_worker(self._active)
            with anyio.move_on_after(LOST_GPU_RETRY_INTERVAL_SECONDS) as timer:
                await self._failing.wait()
            if timer.cancelled_caught and self._some_gpus_unreachable and not self._count_stuck():
                await self._retry_unreachable_gpus()

    async def _try_new_worker(self) -> None:
        if (stuck_count := self._count_stuck()) >= MAX_STUCK_WORKERS:
            if not self._active:
                self._fail(outages.workers_stuck(stuck_count))
        elif worker := self._start_worker():
            reading = await worker.read()
            recovered = not self._failing.is_set()
            no_better = _is_hung(reading) and time.monotonic() < self._keep_hung_worker_until
            if self._active and (recovered or no_better):
                await worker.stop()
            else:
                await self._promote(worker, reading)

    async def _retry_unreachable_gpus(self) -> None:
        """Switch to a new worker if it can read more GPUs than the active one.

        A GPU may have recovered while the active worker is stuck in a call or has a stale handle.
        """
        if worker := self._start_worker():
            readable_count = sum(map(was_read, (reading := await worker.read()).gpus))
            if self._some_gpus_unreachable and readable_count > self._readable_count:
                await self._promote(worker, reading)
            else:
                await worker.stop()

    def _start_worker(self) -> WorkerProcess | None:
        try:
            self._workers.append(WorkerProcess(self._callbacks, self.sampler_totals))
        except OSError as error:
            if not self._active:
                self._fail(outages.worker_died(f"could not be started: {error.strerror}"))
            return None
        return self._workers[-1]

    async def _promote(self, worker: WorkerProcess, first_reading: Snapshot) -> None:
        self._record(first_reading)
        if self._ready.is_set():  # Otherwise a read is already waiting, so no other is needed.
            self._callbacks.on_change()
        self._ready.set()
        await self._set_active(worker)

    async def _set_active(self, worker: WorkerProcess | None) -> None:
        """Replace the active worker, and stop the old one unless it is still needed for XIDs."""
        old, self._active = self._active, worker
        self._keep_hung_worker_until = time.monotonic() + HUNG_WORKER_TIMEOUT_SECONDS
        if not old:
            return
        if old is self._xid_worker:
            if self._is_failing_with(*_GPU_OUTAGES):
                return
            self._xid_worker = None
        await old.stop()
        if self._is_failing_with(Code.WORKER_DIED) and old.output and not self._logged_output:
            self._logged_output = True
            log.warning("The NVML worker's last output: %s", old.output)

    async def _set_xid_worker(self, worker: WorkerProcess | None) -> None:
        old, self._xid_worker = self._xid_worker, worker
        if old and old is not worker:
            await old.stop()

    def _is_failing_with(self, *codes: Code) -> bool:
        return self._failing.is_set() and self._last_failure.error.code in codes

    def _record(self, reading: Snapshot) -> None:
        """Update the supervisor's state from the latest reading."""
        if reading.HasField("error"):
            self._last_failure = copy.copy(reading)
            self._failing.set()
            return
        self._failing.clear()
        self._keep_hung_worker_until = time.monotonic() + HUNG_WORKER_TIMEOUT_SECONDS
        self._logged_output = False
        self._max_gpu_count = max(self._max_gpu_count, len(reading.gpus))
        self._readable_count = sum(map(was_read, reading.gpus))
        codes = (condition.code for gpu in reading.gpus for condition in gpu.health.conditions)
        vanished = len(reading.gpus) < self._max_gpu_count
        self._some_gpus_unreachable = vanished or any(code in _UNREACHABLE for code in codes)

    def _fail(self, outage: Finding) -> None:
        self._record(Snapshot(error=outage))
        self._ready.set()
        self._callbacks.on_change()

    def _count_stuck(self) -> int:
        """Return how many workers were stopped but have not exited."""
        self._workers = [worker for worker in self._workers if worker.alive]
        return sum(worker not in (self._active, self._xid_worker) for worker in self._workers)

    def _is_paused(self) -> bool:
        return self._pause_file is not None and os.path.lexists(self._pause_file)

    async def _wait_until(self, *, paused: bool) -> None:
        if self._pause_file is None:
            await anyio.sleep_forever()
        while self._is_paused() != paused:  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_CHECK_INTERVAL_SECONDS)


def _is_hung(reading: Snapshot) -> bool:
    return reading.error.code == Code.NVML_UNRESPONSIVE
