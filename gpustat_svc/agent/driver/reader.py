"""Takes readings through one worker: gives it the jobs of a plan, and keeps their samples."""

import math
from collections import defaultdict
from collections.abc import Callable

from gpustat_svc.agent import conditions
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import outages, stalls, table, wire
from gpustat_svc.agent.driver.gpu_samples import FAILURES, GpuSamples
from gpustat_svc.agent.driver.source import Plan, Reading
from gpustat_svc.agent.driver.stalls import Stalls, StallState
from gpustat_svc.agent.driver.topology import TopologySamples
from gpustat_svc.agent.driver.wire import Job, Report, Sample, Worker
from gpustat_svc.model.devices import unreadable_gpu, was_read
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_TIMED_OUT, Gpu, Snapshot

# Callers wait this long for NVML to start, and are then told that it is starting.
SLOW_START_SECONDS = 3.0
START_TIMEOUT_SECONDS = 60.0
# The worker gets its jobs in slices of time, after each of which a poll can give way. The more
# frequent the polls, the shorter the slices.
MIN_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.03, 0.22
# The answer of a call that took longer than this is out of date when it comes.
MAX_SAMPLE_SECONDS = 10.0

_STARTING = {"driver", "handle"}  # The first runs of these start NVML and the GPUs.
_ANY_TIME = -1e18  # This is older than any sample, but newer than the -inf of an absent one.


class Reader:
    """The samples that one worker has taken.

    `left_out` returns why a sampler must not run on a GPU, if it must not. `totals` gets the runs,
    seconds and failures of each sampler.
    """

    def __init__(
        self,
        worker: Worker,
        clock: Clock,
        left_out: Callable[[str, GpuSamples | None], str | None],
        totals: defaultdict[str, list[float]],
    ) -> None:
        self.worker = worker
        self.gpus: list[GpuSamples] = []
        self.start_seconds = 0.0  # How long NVML and the GPUs took to start.
        self._clock = clock
        self._left_out = left_out
        self._totals = totals
        self._created_at = clock.monotonic()
        self._driver = Sample("driver", wire.DRIVER, -math.inf, 0, {}, {})
        self.stalls = Stalls()
        self._is_stalled = False  # The last reading ended in an outage, with calls still waiting.
        self._spare_until = math.inf  # When the time for this reading's optional jobs ends.
        self._topology = TopologySamples(left_out("topology", None))

    async def read(self, plan: Plan) -> Reading | None:
        """Return a reading, or None if it gave way to another. Raises WorkerDiedError."""
        if self.stalls.by_index or self._topology.is_running:
            self._add(await self.worker.run([], 0))
        self.stalls.is_hurried, has_run = plan.is_hurried, False
        self._spare_until = math.inf
        while not (outage := outages.in_driver_sample(self._driver.values)):
            jobs = self._next_jobs(plan, now := self._clock.monotonic())
            if (has_run or not jobs) and (outage := self._stall_outage(now)):
                break
            wait_until = now if jobs else self._wait_until(now)
            if wait_until is None:
                return self._reading(plan)
            if has_run and plan.should_yield():
                return None
            seconds = max(MIN_SLICE_SECONDS, plan.spare_seconds) if jobs else wait_until - now
            self._add(await self.worker.run(jobs, min(seconds, MAX_SLICE_SECONDS)))
            has_run = True
        return self._outage_reading(outage)

    def _next_jobs(self, plan: Plan, now: float) -> list[Job]:
        """Return the most urgent jobs. While a call is waiting, only comparisons may run."""
        if (jobs := self._comparison(now)) or self.stalls.waiting or (jobs := self._required(plan)):
            return jobs
        self._spare_until = min(self._spare_until, now + plan.spare_seconds)
        jobs = self._optional(plan, now) if now <= self._spare_until else []
        return jobs or self._topology.jobs(self._available(), now)

    def _add(self, report: Report) -> None:
        """Keep the samples of a report, and judge the calls that have not returned."""
        for sample in report.samples:
            name, index, _at, seconds, _values, missing, _is_final = sample
            totals = self._totals[name]
            totals[0] += 1
            totals[1] += seconds
            if missing and not FAILURES.isdisjoint(missing.values()):
                totals[2] += 1
            if seconds > stalls.MIN_PATIENCE_SECONDS and not self._accept_slow(sample):
                continue
            if index >= 0:
                if name in table.MIG_AND_LINKS and self.gpus[index].has_other_values(sample):
                    for gpu in self.gpus:
                        gpu.drop(table.MIG_AND_LINKS)
                self.gpus[index].add(sample)
            elif index == wire.TOPOLOGY:
                self._topology.add(sample)
            else:
                self._driver = sample
                if (count := sample.values.get("gpu_count", len(self.gpus))) != len(self.gpus):
                    self.gpus = [GpuSamples(index, count) for index in range(count)]
                    self.stalls.by_index = {}
        calls = [call for call in report.calls if call.nvml_index != wire.TOPOLOGY]
        self._topology.is_running = len(calls) < len(report.calls)
        self.stalls.update(Report(report.samples, calls), self._clock.monotonic())

    def _accept_slow(self, sample: Sample) -> bool:
        """Take note of a slow job, and return False if its answer is out of date already."""
        ended_at = sample.at + sample.seconds
        if self.stalls.is_starting and sample.sampler in _STARTING:
            self.start_seconds = ended_at - self._created_at
        stall = self.stalls.by_index.get(sample.nvml_index)
        # The worker goes by the answer to a lookup of a handle, however late that comes.
        if not stall or sample.nvml_index < 0 or sample.sampler == "handle":
            return True
        if stall.state is StallState.HUNG:
            return False
        changes_quickly = sample.sampler in table.NEVER_SLOWED
        limit = stalls.OUTAGE_AFTER_SECONDS if changes_quickly else MAX_SAMPLE_SECONDS
        return ended_at - stall.since <= limit

    def _available(self) -> list[GpuSamples]:
        """Return the GPUs that can be given a job."""
        return [gpu for gpu in self.gpus if gpu.index not in self.stalls.by_index]

    def _comparison(self, now: float) -> list[Job]:
        """Return the jobs that show whether another GPU answers what a stalled one does not."""
        for stall in self.stalls.to_compare(now):
            name = stall.call.sampler
            # A GPU on which the sampler has found nothing, such as no process, may make no call.
            others = sorted(self._available(), key=lambda gpu: not gpu.has_values(name))
            for gpu in others:
                if (gpu.has_handle or name == "handle") and not self._left_out(name, gpu):
                    # Utilization runs first, because that always calls the driver.
                    is_tested = gpu.times.get("utilization", _ANY_TIME) >= stall.compare_at
                    needs_test = not (is_tested or self._left_out("utilization", gpu))
                    first = ["utilization"] if needs_test and gpu.has_handle else []
                    return [(each, gpu.index) for each in dict.fromkeys([*first, name])]
        return []

    def _required(self, plan: Plan) -> list[Job]:
        """Return the jobs that the reading cannot end without, by sampler and then by GPU."""
        jobs: list[Job] = []
        # A poll that has given way has a new start, but still requires what it did at first.
        due_at = max(plan.required.values(), default=plan.started_at)
        if self._driver.at < due_at:
            jobs.append(("driver", wire.DRIVER))
        due: defaultdict[str, list[Job]] = defaultdict(list)
        for gpu in self._available():
            gpu.drop_doubtful(due_at)
            if len(gpu.times) < len(table.SAMPLERS):
                self._leave_out(gpu)
            for name in self._lacking(gpu, plan):
                due[name].append((name, gpu.index))
        return jobs + [job for name in table.SAMPLERS if name in due for job in due[name]]

    def _leave_out(self, gpu: GpuSamples) -> None:
        """List the fields of the samplers that must not run on a GPU as missing."""
        for name in table.SAMPLERS if gpu.has_handle else ["handle"]:
            if name not in gpu.times and (reason := self._left_out(name, gpu)):
                gpu.leave_out(name, reason)

    def _lacking(self, gpu: GpuSamples, plan: Plan) -> list[str]:
        """Return the samplers that the plan still requires of a GPU."""
        times, required = gpu.times, plan.required
        if own := plan.required_on.get(gpu.uuid):
            required = {**required, **dict.fromkeys(own, plan.started_at)}
        if not gpu.has_handle:
            is_due = times.get("handle", -math.inf) < required.get("handle", _ANY_TIME)
            return ["handle"] if is_due else []
        stale = [name for name, at in required.items() if times.get(name, at) < at]
        return stale + list(table.ALL.difference(times))

    def _optional(self, plan: Plan, now: float) -> list[Job]:
        """Return the jobs that are due but can wait, beginning with the most urgent."""
        deadlines: dict[Job, float] = {}
        for gpu in self._available():
            times, retry_times = gpu.times, gpu.retry_times
            for name, at in plan.optional.items():
                if times.get(name, at) < at or retry_times.get(name, math.inf) <= plan.started_at:
                    # A sample should be taken within one period of becoming due.
                    deadlines[name, gpu.index] = times[name] + 2 * (now - at)
        return sorted(deadlines, key=deadlines.__getitem__)

    def _wait_until(self, now: float) -> float | None:
        """Return how long to wait for the running jobs at most, or None if the reading is done."""
        times = [stall.compare_at for stall in self.stalls.waiting]
        if times:  # The infinite time keeps the reading open for as long as any call is waiting.
            times += [self.stalls.outage_at, math.inf]
        if self.stalls.is_starting:  # `doctor` takes the first reading for a verdict.
            times += [stall.compare_at for stall in self.stalls.late]
        if self._topology.is_running:
            times.append(self._topology.wait_until)
        return min((time for time in times if time > now), default=None)

    def _stall_outage(self, now: float) -> Finding | None:
        if not (samplers := {stall.call.sampler for stall in self.stalls.waiting}):
            return None
        call = "reading the GPUs"
        if "driver" in samplers:
            call = "nvmlDeviceGetCount" if self._driver.values else "nvmlInit"
        if self.stalls.is_starting and samplers <= _STARTING:
            if (waited := now - self._created_at) < START_TIMEOUT_SECONDS:
                return outages.STARTING if waited >= SLOW_START_SECONDS else None
        elif now < self.stalls.outage_at:
            return None
        self.stalls.expect_slow_calls(now)
        if not self._is_stalled:  # Nothing from before the stall may be served after it.
            self._is_stalled = True
            for gpu in self.gpus:
                gpu.drop(table.ALL - {"handle"})
        return outages.unresponsive(call)

    def _reading(self, plan: Plan) -> Reading:
        for gpu in self.gpus:
            self._topology.apply_to(gpu)
        is_routine = not (self.stalls.by_index or any(gpu.has_news for gpu in self.gpus))
        self.stalls.is_starting = self._is_stalled = False
        header, gpus = self._header(), [self._to_gpu(gpu, plan) for gpu in self.gpus]
        read = [samples for samples, gpu in zip(self.gpus, gpus, strict=True) if was_read(gpu)]
        if not read and any(gpu.missing[0].reason == MISSING_REASON_TIMED_OUT for gpu in gpus):
            return self._outage_reading(outages.unresponsive("reading the GPUs"))
        if not read:
            header.error.CopyFrom(outages.NO_GPU_READABLE)
        times = {gpu.uuid: dict(gpu.times) for gpu in read}
        return Reading(header, gpus, times, bool(self.stalls.late), is_routine)

    def _to_gpu(self, gpu: GpuSamples, plan: Plan) -> Gpu:
        if stall := self.stalls.by_index.get(gpu.index):
            is_hung = stall.state is StallState.HUNG
            if is_hung or self._lacking(gpu, plan):
                # These are taken again before the GPU is served, however narrow that reading is.
                gpu.drop(table.ALL - {"handle"} if is_hung else table.NEVER_SLOWED)
                condition = conditions.UNRESPONSIVE if is_hung else None
                return unreadable_gpu(gpu.index, gpu.uuid, MISSING_REASON_TIMED_OUT, condition)
        return gpu.to_gpu()

    def _outage_reading(self, outage: Finding) -> Reading:
        header = self._header()
        header.error.CopyFrom(outage)
        known = [] if self.stalls.is_starting else self.gpus
        gpus = [unreadable_gpu(gpu.index, gpu.uuid, MISSING_REASON_TIMED_OUT) for gpu in known]
        return Reading(header, gpus)

    def _header(self) -> Snapshot:
        return Snapshot(**self._driver.values.get("versions", {}))
