"""The real pipeline on a virtual clock, with a model in place of the worker and the driver."""

import asyncio
import math
from collections import Counter
from contextlib import asynccontextmanager, nullcontext, suppress

import pytest

from gpustat_svc.agent.driver import table, wire
from gpustat_svc.agent.driver.supervisor import NvmlSource
from gpustat_svc.agent.driver.worker_process import LAST_JOB_SECONDS
from gpustat_svc.agent.pipeline import Pipeline
from gpustat_svc.agent.settings import NodeSettings
from tests.clocks import GivenClock

VIRTUAL_TIME = pytest.mark.looptime(noop_cycles=0)
GIB = 1 << 30
HANGS = math.inf


class Driver:
    """Some GPUs, the time that each sampler takes on them, and a record of all that ran."""

    def __init__(self, gpu_count=8):
        self.clock = GivenClock()
        self.gpus = [self._new_gpu(index) for index in range(gpu_count)]
        self.seconds = {}  # By a sampler's name, or by its name and an index.
        self.has_one_lock = False
        self.crashes = set()  # Of a sampler's name and an index.
        self.fails = {}  # The reason, by a sampler's name and an index.
        self.runs = []  # The sampler, index, start and duration of each job.
        self.workers = []
        self._lock = asyncio.Lock()

    def use(self, index, gib):
        """Have one process use this much of a GPU, or none if that is zero."""
        gpu, processes = self.gpus[index], [{"pid": 5_000_000 + index, "used_bytes": gib * GIB}]
        gpu["memory"] = {
            "memory": {"total_bytes": 80 * GIB, "reserved_bytes": 0, "used_bytes": gib * GIB}
        }
        gpu["processes"] = {"processes": processes if gib else []}

    def run_counts(self, since=0, index=0):
        return Counter(name for name, on, at, _ in self.runs if on == index and at >= since)

    def start_worker(self, callbacks, _clock):
        self.callbacks = callbacks
        self.workers.append(Worker(self))
        return self.workers[-1]

    async def sample(self, name, index):
        began = self.clock.monotonic()
        # The answer is that of the moment at which the call began, however late it comes.
        values = self._values(name, index)
        while self._seconds(name, index) == HANGS:  # noqa: ASYNC110
            await asyncio.sleep(0.25 - self.clock.monotonic() % 0.25 + 0.001)
        seconds = self._seconds(name, index)
        if seconds:
            async with self._lock if self.has_one_lock else nullcontext():
                await asyncio.sleep(seconds)
        self.runs.append((name, index, began, seconds))
        if name == "driver":
            self.seconds.pop("nvmlInit", None)
        missing = {}
        if reason := self.fails.get((name, index)):
            values, missing = {}, dict.fromkeys(table.SAMPLERS[name].fields or ["uuid"], reason)
        return wire.Sample(name, index, began, self.clock.monotonic() - began, values, missing)

    def _seconds(self, name, index):
        if name == "driver" and "nvmlInit" in self.seconds:
            return self.seconds["nvmlInit"]
        return self.seconds.get((name, index), self.seconds.get(name, 0))

    def _values(self, name, index):
        if name == "driver":
            return {"versions": {"driver_version": "580"}, "gpu_count": len(self.gpus)}
        if name == "topology":
            return {gpu["handle"]["uuid"]: ({}, {}) for gpu in self.gpus}
        return self.gpus[index].get(name, {})

    def _new_gpu(self, index):
        return {
            "handle": {"uuid": f"GPU-{index}"},
            "memory": {"memory": {"total_bytes": 80 * GIB, "reserved_bytes": 0, "used_bytes": 0}},
            "processes": {"processes": []},
            "utilization": {"utilization.gpu_percent": 0},
            "energy": {"power.energy_joules": 1000},
            "remapped_rows": {"errors.remapped_rows": {"failed": False}},
            "compute_mode": {"compute_mode": "COMPUTE_MODE_DEFAULT"},
        }


class Worker:
    """It keeps the promises of driver/wire.py, with tasks in place of threads."""

    def __init__(self, driver):
        self.alive = True
        self._driver = driver
        self._samples, self._calls, self._tasks = [], {}, set()
        self._request = self._death = None
        self._has_sample = asyncio.Event()

    async def run(self, jobs, seconds):
        self._request = request = object()
        if jobs:
            task = asyncio.create_task(self._run(request, jobs, seconds))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.wait([task], timeout=seconds + LAST_JOB_SECONDS)
        else:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_sample.wait(), seconds + 0.001)
        if self._death:
            raise self._death
        self._request, samples, self._samples = None, self._samples, []
        self._has_sample.clear()
        return wire.Report(samples, list(self._calls.values()))

    def die(self):
        self.alive, self._death = False, self._death or wire.WorkerDiedError("was killed")
        for task in list(self._tasks):
            task.cancel()

    async def stop(self):
        self.die()

    async def _run(self, request, jobs, seconds):
        now = self._driver.clock.monotonic
        ends_at = now() + seconds
        for name, index, *_ in jobs:
            if now() > ends_at or request is not self._request:
                return
            assert index not in self._calls, "A GPU was given a job while it was in a call."
            if (name, index) in self._driver.crashes:
                self._death = wire.WorkerDiedError("crashed", crashed_job=(name, index))
                return
            self._calls[index] = wire.Call(name, index, now())
            sample = await self._driver.sample(name, index)
            self._samples.append(sample)
            del self._calls[index]
            self._has_sample.set()


@asynccontextmanager
async def running(driver, host_root, **settings):
    """Yield a pipeline that runs on the driver. Its `published` has each time and publication."""
    settings = NodeSettings(host_root=host_root, lease_grace=0, **settings)

    def make_source(callbacks):
        disabled = settings.disable_sampler
        return NvmlSource(callbacks, driver.clock, None, disabled, driver.start_worker)

    pipeline = Pipeline(settings, {}, driver.clock, make_source)
    pipeline.tenants.replicas.ready.set()  # It is set by a thread, which virtual time would outrun.
    pipeline.published = []
    pipeline.subscribe(lambda p: pipeline.published.append((driver.clock.monotonic(), p)))
    task = asyncio.create_task(pipeline.run())
    try:
        yield pipeline
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
