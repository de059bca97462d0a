"""Collects samples of a running job, for `run --report` and for the line about its failure."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from gpustat_client import Client, GpuStatsError
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.cli.run.failure import Incidents
from gpustat_svc.cli.run.job_view import FIELDS, DeviceView, LeasedJob, device_name, device_views
from gpustat_svc.cli.run.notices import format_seconds
from gpustat_svc.v1.snapshot_pb2 import Snapshot

RETRY_SECONDS = 1.0
# A sample may be late by this much, or by one interval if that is longer, without leaving a gap.
LATE_SECONDS = 1.0


@dataclass
class _Samples:
    """The known values of one figure."""

    count: int = 0
    total: float = 0
    peak: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, value: float | None) -> None:
        if value is not None:
            self.count += 1
            self.total += value
            self.peak = max(self.peak, value)


class _DeviceRecord:
    """The samples of one leased device: the job's own figures, and those of the whole device."""

    def __init__(self, view: DeviceView, leased_bytes: int) -> None:
        self._name = device_name(view.gpu, view.device)
        self._leased_bytes = leased_bytes  # This is 0 for a whole device.
        self._count = 0
        self._job_bytes, self._device_bytes = _Samples(), _Samples()
        self._job_percent, self._device_percent = _Samples(), _Samples()
        self._has_measured_percent = False  # It was known while the job had a process here.

    def add(self, view: DeviceView) -> None:
        memory = view.device.memory
        self._count += 1
        self._job_bytes.add(view.used_bytes)
        self._device_bytes.add(memory.used_bytes if memory.HasField("used_bytes") else None)
        self._job_percent.add(percent := view.job_percent)
        self._has_measured_percent |= bool(view.own_processes) and percent is not None
        self._device_percent.add(view.device_percent)

    def line(self) -> str:
        return f"{self._name}: {self._memory()}; {self._utilization()}."

    def _memory(self) -> str:
        job, device = self._job_bytes, self._device_bytes
        size = self._leased_bytes
        lease = f"{format_mib(size)} leased" if size else "leased whole"
        # A job uses nothing before it opens the GPU, which says nothing of the samples after that.
        if job.peak or job.count == self._count:
            samples = f"highest of {_samples(job.count)}{self._unknown_in(job)}"
            return f"peak memory {format_mib(int(job.peak))} ({samples}), {lease}"
        in_all = f" (up to {format_mib(int(device.peak))} used in all)" if device.count else ""
        return f"memory could not be traced to the job{in_all}, {lease}"

    def _utilization(self) -> str:
        job, device = self._job_percent, self._device_percent
        if self._has_measured_percent or job.count == self._count:
            part = f" (of {_samples(job.count)}{self._unknown_in(job)})"
            return f"mean utilization {job.mean:.0f}%{part if job.count < self._count else ''}"
        in_all = f" ({device.mean:.0f}% for the whole device)" if device.count else ""
        return f"the job's utilization is unknown{in_all}"

    def _unknown_in(self, figure: _Samples) -> str:
        missed = self._count - figure.count
        return f"; unknown in {missed} more" if missed else ""


class JobReport:
    """What the server has shown of a job's devices. Times are in Unix time, as a snapshot's are."""

    def __init__(self, job: LeasedJob, poll_interval: float, waited_seconds: float) -> None:
        self._job = job
        self._waited_seconds = waited_seconds
        self._started_at = time.monotonic()
        self._interval = poll_interval
        self._lock = threading.Lock()  # Guards all the fields below.
        self._ran_seconds: float | None = None  # It is set when the command exits.
        self._records: dict[str, _DeviceRecord] = {}
        self._sampled_at = job.start_time
        self._is_interrupted = False  # The server or its driver has failed since that sample.
        self._unseen_seconds = 0.0
        self._incidents = Incidents(job)
        self._others: dict[str, None] = {}
        self._has_looked = False  # Some snapshot has shown the job's devices.
        self._has_unknown_users = False

    def follow(self, client: Client) -> None:
        """Take a sample at each of the server's polls, on a thread, until the client is closed."""
        threading.Thread(target=self._watch, args=[client], name="report", daemon=True).start()

    def add(self, snapshot: Snapshot) -> None:
        """Record a snapshot. One from before or after the job gives no figures."""
        views = device_views(snapshot, self._job)
        sampled_at = snapshot.sample_time.ToNanoseconds() / 1e9
        with self._lock:
            self._incidents.add(snapshot, views, time.time())
            self._has_looked |= bool(views)
            for view in views:
                self._others.update(dict.fromkeys(view.others))
                self._has_unknown_users |= view.has_unknown_users
            if self._ran_seconds is not None or sampled_at <= self._sampled_at:
                return
            if not views:
                self._is_interrupted = True
                return
            self._count_gap(sampled_at)
            for view in views:
                first = _DeviceRecord(view, self._job.leased_bytes)
                self._records.setdefault(view.device.uuid, first).add(view)

    def end(self) -> None:
        """Note that the command has exited."""
        with self._lock:
            self._ran_seconds = time.monotonic() - self._started_at
            self._count_gap(time.time())

    def possible_causes(self) -> str:
        with self._lock:
            return self._incidents.possible_causes(time.time())

    def lines(self, job_name: str) -> list[str]:
        with self._lock:
            waited, ran = map(format_seconds, (self._waited_seconds, self._ran_seconds or 0))
            times = f"{job_name} waited {waited} and ran {ran}."
            if self._unseen_seconds:
                times += f" About {format_seconds(self._unseen_seconds)} of the run went unseen."
            if self._job.lease.lost:
                times += " It lost its lease on the way."
            return [times, *self._device_lines(), *self._incident_lines(), self._others_line()]

    def _watch(self, client: Client) -> None:
        with suppress(ValueError):  # The client has been closed.
            while True:
                # A watch reconnects by itself, but a restarted server may refuse it for a while.
                with suppress(GpuStatsError):
                    for snapshot in client.watch(
                        devices=self._job.lease.uuids,
                        fields=[*FIELDS, "missing"],
                        on_disconnect=self._interrupt,
                    ):
                        self.add(snapshot)
                self._interrupt()
                time.sleep(RETRY_SECONDS)

    def _interrupt(self, _error: object = None) -> None:
        with self._lock:
            self._is_interrupted = True

    def _count_gap(self, until: float) -> None:
        gap = until - self._sampled_at
        if self._is_interrupted or gap > self._interval + max(self._interval, LATE_SECONDS):
            self._unseen_seconds += max(0, gap)
        self._sampled_at, self._is_interrupted = until, False

    def _device_lines(self) -> Iterator[str]:
        if self._records:
            for uuid in self._job.lease.uuids:
                record = self._records.get(uuid)
                yield record.line() if record else f"{uuid} could not be sampled."
        elif self._unseen_seconds:
            yield "Memory and utilization are unknown, because the server gave no sample."
        else:
            yield (
                "Memory and utilization are unknown, because the job was too short to be sampled. "
                f"The server polls every {self._interval:g} s."
            )

    def _incident_lines(self) -> Iterator[str]:
        if self._incidents.faults:
            yield f"Faults: {short_list(self._incidents.faults)}."
        words = short_list(self._incidents.xids.values())
        yield f"XIDs: {words or ('none seen' if self._has_looked else 'unknown')}."

    def _others_line(self) -> str:
        parts = [short_list(self._others)] if self._others else []
        if self._has_unknown_users:
            parts.append("some use could not be traced, and may be the job's own")
        words = "; ".join(parts) or ("none seen" if self._has_looked else "unknown")
        return f"Others on its {'GPUs' if self._job.lease.uuids[1:] else 'GPU'}: {words}."


def _samples(count: int) -> str:
    return f"{count:,} samples" if count > 1 else "1 sample"
