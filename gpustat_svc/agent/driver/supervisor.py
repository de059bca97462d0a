"""The source that reads NVML, through a worker process that is replaced whenever it fails.

The server itself never calls NVML. A call can crash or hang forever
(https://github.com/NVIDIA/go-nvml/issues/152), and an upgraded library loads only in a new process.
"""

import asyncio
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from pathlib import Path

import anyio

from gpustat_svc._base.backoff import Backoff
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import outages, table
from gpustat_svc.agent.driver.left_out import LeftOut
from gpustat_svc.agent.driver.reader import SLOW_START_SECONDS, START_TIMEOUT_SECONDS, Reader
from gpustat_svc.agent.driver.source import Plan, Reading, SourceCallbacks
from gpustat_svc.agent.driver.wire import Worker, WorkerDiedError
from gpustat_svc.agent.driver.worker_process import WorkerProcess
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot


class SupervisorState(Enum):
    """How the active worker fares. `state_after` has the transitions that follow from a reading."""

    STARTING = auto()  # NVML has not finished starting. Another worker would only hold it up.
    READING = auto()  # All GPUs can be reached.
    PARTIAL = auto()  # Some cannot, perhaps only through this worker's stuck call or stale handle.
    STALLED = auto()  # None answers. The worker is kept, because it still receives their XIDs.
    FAILED = auto()  # There is no worker, so that nothing keeps the driver from being reloaded.
    PAUSED = auto()  # There is no worker, and none is started.


# How long after entering a state, or after the last try, a new worker is tried.
RETRY_SECONDS = {SupervisorState.PARTIAL: 30.0, SupervisorState.STALLED: 4.0}
# In the state FAILED, that time doubles between these, until a worker has run for a while.
MIN_RESTART_DELAY_SECONDS, MAX_RESTART_DELAY_SECONDS = 0.25, 5.0
STABLE_AFTER_SECONDS = 30.0
MAX_STUCK_WORKERS = 3
PAUSE_CHECK_INTERVAL_SECONDS = 0.25

_STATES_BY_OUTAGE: dict[str, SupervisorState] = {
    Code.NVML_STARTING: SupervisorState.STARTING,
    Code.NVML_UNRESPONSIVE: SupervisorState.STALLED,
    Code.NO_GPU_READABLE: SupervisorState.STALLED,
    Code.PAUSED: SupervisorState.PAUSED,
}
_NO_READING = Reading(Snapshot())
_UNREACHABLE = (ConditionCode.GPU_LOST, ConditionCode.UNRESPONSIVE)

log = logging.getLogger(__name__)


def state_after(reading: Reading, most_gpus_seen: int) -> SupervisorState:
    if code := reading.header.error.code:
        return _STATES_BY_OUTAGE.get(code, SupervisorState.FAILED)
    if len(reading.sample_times) == most_gpus_seen:
        return SupervisorState.READING
    codes = (condition.code for gpu in reading.gpus for condition in gpu.health.conditions)
    is_partial = len(reading.gpus) < most_gpus_seen or any(code in _UNREACHABLE for code in codes)
    return SupervisorState.PARTIAL if is_partial else SupervisorState.READING


def is_better(trial: Reading, active: Reading) -> bool:
    """Return whether a new worker's first reading should make it replace the active one."""
    code, active_code = trial.header.error.code, active.header.error.code
    says_nothing_new = (Code.NVML_STARTING, Code.NVML_UNRESPONSIVE, Code.WORKER_DIED, active_code)
    if code:  # An error such as DRIVER_MISMATCH explains a stall, and needs the driver released.
        return bool(active_code) and code not in says_nothing_new
    return len(trial.sample_times) > len(active.sample_times)


class NvmlSource:
    """A `Source` that supervises NVML workers, and runs none while the pause file exists."""

    def __init__(
        self,
        callbacks: SourceCallbacks,
        clock: Clock,
        pause_file: Path | None = None,
        disabled_samplers: Collection[str] = (),
        start_worker: Callable[[SourceCallbacks, Clock], Worker] | None = None,
        host_root: Path | None = None,
    ) -> None:
        self.state = SupervisorState.STARTING
        self.sampler_totals = defaultdict[str, list[float]](lambda: [0, 0.0, 0])
        self.left_out = LeftOut(disabled_samplers)
        self._callbacks = callbacks
        self._clock = clock
        self._pause_file = pause_file
        self._start_worker = start_worker or partial(WorkerProcess, host_root=host_root)
        self._workers: list[Worker] = []  # All that are not known to have exited.
        self._active: Reader | None = None
        self._latest = _NO_READING  # The active worker's last reading, or the outage.
        self._entered_at = clock.monotonic()  # When the state last changed.
        self._state_changed = asyncio.Event()
        self._ready = asyncio.Event()  # Set while there is an active worker or a known outage.
        self._backoff = Backoff(MIN_RESTART_DELAY_SECONDS, MAX_RESTART_DELAY_SECONDS)
        self._most_gpus_seen = 0
        self._logged_output = False

    def sampler_costs(self) -> dict[str, float]:
        by_gpu = [gpu.costs.values() for gpu in self._active.gpus] if self._active else []
        return dict(zip(table.SAMPLERS, map(sum, zip(*by_gpu, strict=True)), strict=False))

    def findings(self, visible: Sequence[Gpu]) -> Iterator[Finding]:
        if self._active and self._active.start_seconds >= SLOW_START_SECONDS:
            yield outages.slow_start(self._active.start_seconds)
        yield from self.left_out.findings(visible)

    async def read(self, plan: Plan) -> Reading | None:
        while True:
            await self._ready.wait()
            if not (reader := self._active):
                return Reading(self._latest.header)  # The pipeline has changed its GPUs.
            reading = await self._read(reader, plan)
            # A worker that was replaced during the read reports its own death, which is no outage.
            if reader is self._active:
                if reading:
                    self._record(reading)
                return reading

    async def run(self) -> None:
        while True:
            if not self._is_paused():
                await self._supervise_until_paused()
            assert self._pause_file
            self.left_out.forget_crashes()  # The GPU may be reset, or the driver upgraded.
            self._promote(None, _outage(outages.paused(self._pause_file, self._count_stuck())))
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
            self._active = None
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _supervise(self) -> None:
        await self._try_new_worker()
        while True:
            self._state_changed.clear()
            if self.state is SupervisorState.FAILED:
                await self._stop(self._promote(None, self._latest))
                await asyncio.sleep(self._backoff.next())
                await self._try_new_worker()
                continue
            with anyio.move_on_after(RETRY_SECONDS.get(self.state, math.inf)) as timer:
                await self._state_changed.wait()
            # If some GPUs can be read and an old worker is stuck, a new one could get stuck too.
            is_risky = self.state is SupervisorState.PARTIAL and self._count_stuck()
            if timer.cancelled_caught and not is_risky:
                await self._try_new_worker()

    async def _try_new_worker(self) -> None:
        """Start a worker, and make it the active one unless that does at least as well."""
        reader = None
        if (stuck_count := self._count_stuck()) >= MAX_STUCK_WORKERS:
            reading = _outage(outages.workers_stuck(stuck_count))
        else:
            try:
                self._workers.append(worker := self._start_worker(self._callbacks, self._clock))
            except OSError as error:
                reading = _outage(outages.worker_died(f"could not be started: {error.strerror}"))
            else:
                left_out = self.left_out.reason_in_trial if self._active else self.left_out.reason
                reader = Reader(worker, self._clock, left_out, self.sampler_totals)
                reading = await self._first_reading(reader)
        if not self._active or (reader and is_better(reading, self._latest)):
            if self._active and reading.sample_times:
                self.left_out.forget_crashes("handle")
            reader = self._promote(reader, reading)
        await self._stop(reader)

    async def _first_reading(self, reader: Reader) -> Reading:
        if self.state is SupervisorState.STALLED:
            reader.stalls.expect_slow_calls(self._clock.monotonic())
        # While the active worker has the GPUs open, NVML starts quickly. A slow start is waited for
        # only once that worker has been stalled for long.
        seconds_in_state = self._clock.monotonic() - self._entered_at
        is_patient = self._active and seconds_in_state > START_TIMEOUT_SECONDS
        while True:
            reading = await self._read(reader, Plan(self._clock.monotonic()))
            assert reading
            if not (is_patient and reading.header.error.code == Code.NVML_STARTING):
                return reading
            await asyncio.sleep(MIN_RESTART_DELAY_SECONDS)

    async def _read(self, reader: Reader, plan: Plan) -> Reading | None:
        try:
            return await reader.read(plan)
        except WorkerDiedError as death:
            if death.output and not self._logged_output:
                self._logged_output = True
                log.warning("The NVML worker's last output: %s", death.output)
            job, now = death.crashed_job, self._clock.monotonic()
            if job and self.left_out.add_crash(job, reader.gpus, now):
                self._backoff.reset()  # Such crashes come to an end, so there is no need to wait.
                return _outage(outages.sampler_crashed(job[0], death.how))
            return _outage(outages.worker_died(death.how))

    def _promote(self, reader: Reader | None, reading: Reading) -> Reader | None:
        """Make a reader, or none, the active one. Returns the one that was active."""
        old, self._active = self._active, reader
        is_news = self._latest is not reading and self._latest is not _NO_READING
        self._record(reading)
        if is_news:  # The first reading is no news, because a read is already waiting for it.
            self._callbacks.on_change()
        self._ready.set()
        return old

    def _record(self, reading: Reading) -> None:
        self._latest = reading
        self._most_gpus_seen = max(self._most_gpus_seen, len(reading.gpus))
        if (state := state_after(reading, self._most_gpus_seen)) is not self.state:
            now = self._clock.monotonic()
            was_stable = now > self._entered_at + STABLE_AFTER_SECONDS
            if was_stable and self.state is not SupervisorState.FAILED:
                self._backoff.reset()
                self._logged_output = False
            self.state, self._entered_at = state, now
            self._state_changed.set()

    async def _stop(self, reader: Reader | None) -> None:
        if reader:
            await reader.worker.stop()

    def _count_stuck(self) -> int:
        """Return how many workers were stopped but have not exited."""
        self._workers = [worker for worker in self._workers if worker.alive]
        active = self._active and self._active.worker
        return sum(worker is not active for worker in self._workers)

    def _is_paused(self) -> bool:
        return self._pause_file is not None and os.path.lexists(self._pause_file)

    async def _wait_until(self, *, paused: bool) -> None:
        if self._pause_file is None:
            await anyio.sleep_forever()
        while self._is_paused() != paused:  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_CHECK_INTERVAL_SECONDS)


def _outage(finding: Finding) -> Reading:
    return Reading(Snapshot(error=finding))
