"""The latest samples of the GPU at one NVML index, and the `Gpu` message that they make."""

import math
from collections.abc import Iterable
from typing import Any

from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.wire import Sample
from gpustat_svc.model.devices import unreadable_gpu
from gpustat_svc.v1 import snapshot_pb2 as pb

# A sampler that failed runs again after this long, unless it would then take over 1% of the time.
RETRY_AFTER_SECONDS = 0.9
# Below this utilization, it is believable that none of a GPU's processes computes.
BUSY_PERCENT = 10
FAILURES = frozenset({"FAILED", "TIMED_OUT", "LOST", "RESET_REQUIRED"})

_SENSORS = [name for name, sampler in table.SAMPLERS.items() if sampler.is_sensor]
_FOLLOWERS = {
    name: [other.name for other in table.SAMPLERS.values() if name in other.follows]
    for name in table.SAMPLERS
}
# The values of these fields are by PID or UUID, and belong to entries that another sampler lists.
_SM_PERCENT, _MIG_ACTIVITY = "processes.sm_percent", "mig_devices.activity"
# If one of these fields cannot be read, the conditions that it would show are unknown.
_SHOW_CONDITIONS = {"errors.recovery_action", "errors.remapped_rows"}


class GpuSamples:
    """One sample of each sampler. One that is dropped is taken again before the next snapshot."""

    def __init__(self, index: int, gpu_count: int) -> None:
        self.index = index
        self.gpu_count = gpu_count  # The index may mean another GPU once this has changed.
        self.uuid = ""  # The last one that this index was known to have.
        self.has_news = True  # More than gauges have changed since `to_gpu` was last called.
        self.times: dict[str, float] = {}  # That of a final sample is infinite.
        self.retry_times: dict[str, float] = {}
        self.costs = dict.fromkeys(table.SAMPLERS, 0.0)
        self._last_seconds: dict[str, float] = {}
        self._samples: dict[str, Sample] = {}
        self._serialized = dict.fromkeys(table.SAMPLERS, b"")  # Each is a part of a `Gpu`.
        self._failing: set[str] = set()  # The samplers that failed, or were denied.
        self._was_unreadable = False

    @property
    def has_handle(self) -> bool:
        return "handle" in self._samples and "handle" not in self._failing

    def value(self, sampler: str, field: str) -> Any:
        return self._samples[sampler].values.get(field) if sampler in self._samples else None

    def add(self, sample: Sample) -> None:
        name, _index, at, seconds, values, missing, is_final = sample
        earlier = self._samples.get(name)
        if not earlier or values != earlier.values or missing != earlier.missing:
            self._note_change(sample, earlier)
        self._samples[name], self.times[name] = sample, math.inf if is_final else at
        self.retry_times.pop(name, None)
        if missing and not FAILURES.isdisjoint(missing.values()):
            self._retry_soon(name)
        # The cost is the lesser of the last two, because a busy CPU can delay any one run.
        self.costs[name] = min(seconds, self._last_seconds.get(name, 0))
        self._last_seconds[name] = seconds

    def _note_change(self, sample: Sample, earlier: Sample | None) -> None:
        name, values = sample.sampler, sample.values
        if earlier and sample.missing == earlier.missing and values.keys() == earlier.values.keys():
            changed = (path for path, value in values.items() if value != earlier.values[path])
            self.has_news |= not all(path.startswith(table.GAUGES) for path in changed)
        else:
            self.has_news = True
        if name == "handle":
            self.drop(table.SAMPLERS)
            self.uuid = values.get("uuid", self.uuid)
        else:
            self._serialized[name] = _serialize(values, sample.missing)
        self.drop(_FOLLOWERS[name])
        # File cache is a part of the used memory, so an older sample of it could hide a new job.
        if name == "memory" and self.has_values("unified_memory"):
            self.drop(["unified_memory"])
        self._failing.discard(name)
        has_failed = any(why in FAILURES or why == "DENIED" for why in sample.missing.values())
        if has_failed or (name == "handle" and sample.missing):
            self._failing.add(name)

    def has(self, sample: Sample) -> bool:
        return self._samples.get(sample.sampler) is sample

    def has_other_values(self, sample: Sample) -> bool:
        """Return whether a sampler's last result had values, and a new one has different ones."""
        earlier = self._samples.get(sample.sampler)
        return bool(earlier and earlier.values and sample.values not in ({}, earlier.values))

    def leave_out(self, name: str, reason: str) -> None:
        """List a sampler's fields as missing, in place of running it."""
        missing = dict.fromkeys(table.SAMPLERS[name].fields or ["uuid"], reason)
        self.add(Sample(name, self.index, 0, 0, {}, missing, is_final=True))

    def drop(self, samplers: Iterable[str]) -> None:
        for name in samplers:
            if self._samples.pop(name, None):
                del self.times[name]
                self._serialized[name] = b""
                self._failing.discard(name)
                self.retry_times.pop(name, None)

    def drop_doubtful(self, started_at: float) -> None:
        """Drop the samples from before a reading that must be taken again.

        Those are all of them after a recovery, any that found the GPU lost, and that of one working
        sensor if every newer one has failed.
        """
        if not (self._failing or self._was_unreadable) or not self.times.keys() >= table.ALL:
            return
        older = [name for name in table.SAMPLERS if self.times.get(name, math.inf) < started_at]
        if self._was_unreadable and not self.why_unreadable():
            self._was_unreadable = False
            self.drop(name for name in older if name != "handle")
            return
        self.drop(name for name in older if "LOST" in self._samples[name].missing.values())
        # A few calls that fail are too little to tell a failing GPU from failing calls, so one more
        # sensor is asked, until one answers.
        newer = [name for name in _SENSORS if name not in older]
        if self._failing.intersection(newer) and not any(map(self.has_values, newer)):
            self.drop([name for name in older if name in _SENSORS and self.has_values(name)][:1])

    def to_gpu(self) -> pb.Gpu:
        """Return the GPU with all its samples, or with none if they show it to be unreachable."""
        self.has_news = False
        if failure := self.why_unreadable():
            self._was_unreadable = True
            return unreadable_gpu(self.index, self.uuid, *failure)
        # Serialized messages merge when they are joined.
        gpu = pb.Gpu.FromString(b"".join(self._serialized.values()))
        gpu.index, gpu.uuid = self.index, self.uuid
        if self._failing:
            self._add_failures(gpu)
        if gpu.processes:
            self._add_sm_percents(gpu)
        if gpu.mig_devices:
            self._add_mig_activity(gpu)
        elif not gpu.HasField("memory"):  # No change of memory can show that a process has come.
            self._retry_soon("processes")
        return gpu

    def why_unreadable(self) -> tuple[pb.MissingReason.ValueType, pb.Condition] | None:
        """Return the reason and the condition of a GPU whose samples show it to be unreachable."""
        if not self._failing:
            return None
        if "LOST" in self._reasons(self._failing):
            return pb.MISSING_REASON_FAILED, conditions.GPU_LOST
        if self.has_handle and any(map(self.has_values, _SENSORS)):
            return None
        reasons = self._reasons(_SENSORS if self.has_handle else ["handle"])
        if "RESET_REQUIRED" in reasons:
            return pb.MISSING_REASON_FAILED, conditions.RESET_REQUIRED
        # A lost GPU can also show as "unknown error" from every call:
        # https://github.com/NVIDIA/dcgm-exporter/issues/604
        if "FAILED" in reasons or ("UNSUPPORTED" in reasons and not self.has_handle):
            return pb.MISSING_REASON_FAILED, conditions.GPU_LOST
        if "TIMED_OUT" in reasons:
            return pb.MISSING_REASON_TIMED_OUT, conditions.UNRESPONSIVE
        # A MIG parent denies an unprivileged caller, who can still read its MIG devices:
        # https://github.com/NVIDIA/nvidia-container-toolkit/issues/842
        if "DENIED" in reasons and not self.has_values("mig_devices"):
            return pb.MISSING_REASON_DENIED, conditions.ACCESS_DENIED
        return None

    def _add_failures(self, gpu: pb.Gpu) -> None:
        if "RESET_REQUIRED" in self._reasons(self._failing):
            gpu.health.conditions.append(conditions.RESET_REQUIRED)
        for entry in gpu.missing:
            if entry.field in _SHOW_CONDITIONS and entry.reason != pb.MISSING_REASON_UNSUPPORTED:
                gpu.missing.add(field=conditions.FIELD, reason=entry.reason)
                return

    def _add_sm_percents(self, gpu: pb.Gpu) -> None:
        if self._samples["process_utilization"].missing:
            return
        percents, reason = self.value("process_utilization", _SM_PERCENT) or {}, None
        if percents and not any(percents.values()) and gpu.utilization.gpu_percent >= BUSY_PERCENT:
            # Some process computes. Either it has only just begun, or the driver does not say
            # which: https://github.com/Project-HAMi/HAMi/issues/2015
            reason = pb.MISSING_REASON_UNSUPPORTED
        for process in () if reason else gpu.processes:
            if process.pid in percents:
                process.sm_percent = percents[process.pid]
            else:
                reason = pb.MISSING_REASON_TIMED_OUT
        if reason:
            gpu.missing.add(field=_SM_PERCENT, reason=reason)
            self._retry_soon("process_utilization")

    def _add_mig_activity(self, gpu: pb.Gpu) -> None:
        by_uuid = self.value("activity", _MIG_ACTIVITY)
        for device in gpu.mig_devices:
            if by_uuid and by_uuid.get(device.uuid):
                device.activity.CopyFrom(pb.Activity(**by_uuid[device.uuid]))
            elif all(entry.field != _MIG_ACTIVITY for entry in gpu.missing):
                reason = self._samples["activity"].missing.get("activity") if not by_uuid else None
                gpu.missing.add(field=_MIG_ACTIVITY, reason=_missing_reason(reason or "TIMED_OUT"))

    def _retry_soon(self, name: str) -> None:
        if not (sample := self._samples[name]).is_final:
            self.retry_times[name] = sample.at + max(RETRY_AFTER_SECONDS, 100 * sample.seconds)

    def has_values(self, name: str) -> bool:
        return name in self._samples and bool(self._samples[name].values)

    def _reasons(self, samplers: Iterable[str]) -> set[str]:
        samples = (self._samples[name] for name in samplers if name in self._samples)
        return {reason for sample in samples for reason in sample.missing.values()}


def _serialize(values: dict[str, Any], missing: dict[str, str]) -> bytes:
    fields: dict[str, Any] = {}
    for path, value in values.items():
        parent, _, name = path.rpartition(".")
        if path not in (_SM_PERCENT, _MIG_ACTIVITY):
            (fields.setdefault(parent, {}) if parent else fields)[name] = value
    entries = [{"field": path, "reason": _missing_reason(why)} for path, why in missing.items()]
    return pb.Gpu(**fields, missing=entries).SerializeToString()  # type: ignore[arg-type]


def _missing_reason(reason: str) -> pb.MissingReason.ValueType:
    name = "FAILED" if reason in ("LOST", "RESET_REQUIRED") else reason
    return pb.MissingReason.Value(f"MISSING_REASON_{name}")
