"""Judges each GPU's health from its readings and XIDs. docs/health.md has the rules."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from gpustat_svc.errors import ConditionCode
from gpustat_svc.model.devices import was_read
from gpustat_svc.sources import conditions
from gpustat_svc.v1 import snapshot_pb2 as pb

FATAL_XIDS = (48, 64, 74, 79, 95, 119, 120)
# These are an application's fault, not the GPU's. NVIDIA's device plugin ignores them too:
# https://github.com/NVIDIA/k8s-device-plugin/blob/main/internal/rm/health.go
APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
XID_MEANINGS = {
    48: "an uncorrectable memory error",
    63: "a memory row was marked for replacement",
    64: "a memory row could not be replaced",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    92: "too many corrected memory errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GPU's firmware timed out",
    120: "the GPU's firmware failed",
}
RECENT_XID_COUNT = 8

SECOND_NS = 1_000_000_000
# An XID that is neither fatal nor an application's leaves the GPU degraded for this long.
DEGRADED_BY_XID_NS = 600 * SECOND_NS
# Repeats of an XID within this time are one event. They come from a storm, or from two workers.
REPEAT_WINDOW_NS = SECOND_NS

_UNREACHABLE = {ConditionCode.GPU_LOST, ConditionCode.UNRESPONSIVE, ConditionCode.ACCESS_DENIED}
_FAULTS = {ConditionCode.ROW_REMAP_FAILED, ConditionCode.RECOVERY_REQUIRED}
_UNHEALTHY = _UNREACHABLE | _FAULTS
# For each field, the conditions that a reading cannot show when that field is missing.
_CONDITIONS_BY_FIELD = {
    conditions.FIELD: {*_FAULTS, ConditionCode.ROW_REMAP_PENDING},
    "errors.ecc_uncorrected_count": {ConditionCode.ECC_UNCORRECTED},
}


class HealthTracker:
    """The health history of every GPU. Times are in nanoseconds since the epoch."""

    def __init__(self, fatal_xids: Collection[int]) -> None:
        # The key is the UUID, or the index of a GPU whose UUID has never been read.
        self._histories: dict[str | int, GpuHistory] = defaultdict(lambda: GpuHistory(fatal_xids))

    def update(self, gpus: Sequence[pb.Gpu], sample_time_ns: int) -> None:
        """Add a reading to the histories, and set each GPU's `health`."""
        for gpu in gpus:
            self._histories[gpu.uuid or gpu.index].add_reading(gpu, sample_time_ns)
        self.write(gpus)

    def add_xid(self, uuid: str, xid: pb.Xid) -> bool:
        """Record an XID, and return whether it is a new event and not a repeat."""
        return self._histories[uuid].add_xid(xid)

    def write(self, gpus: Sequence[pb.Gpu]) -> None:
        """Set each GPU's `health` from its history."""
        for gpu in gpus:
            gpu.health.CopyFrom(self._histories[gpu.uuid or gpu.index].health())


@dataclass
class GpuHistory:
    """One GPU's conditions and XIDs, including those that must outlast the reading they were in."""

    fatal_xids: Collection[int]
    _was_read: bool = False
    _energy_joules: float | None = None
    _conditions: dict[str, pb.Condition] = field(default_factory=dict)
    # The XIDs that still affect health, each with the times of its first and last occurrence.
    _active_xids: dict[int, tuple[int, int]] = field(default_factory=dict)
    _recent_xids: deque[pb.Xid] = field(default_factory=lambda: deque(maxlen=RECENT_XID_COUNT))

    def add_xid(self, xid: pb.Xid) -> bool:
        now = xid.event_time.ToNanoseconds()
        is_repeat = any(
            seen.code == xid.code and abs(now - seen.event_time.ToNanoseconds()) < REPEAT_WINDOW_NS
            for seen in self._recent_xids
        )
        if xid.code in self.fatal_xids or xid.code not in APPLICATION_XIDS:
            is_repeat = is_repeat and xid.code in self._active_xids
            first, _last = self._active_xids.get(xid.code, (now, now))
            self._active_xids[xid.code] = (first, now)
        if not is_repeat:
            self._recent_xids.append(xid)
        return not is_repeat

    def add_reading(self, gpu: pb.Gpu, now: int) -> None:
        self._was_read = was_read(gpu)
        current = {condition.code: condition for condition in _conditions_of(gpu)}
        for code in self._unobservable(gpu, current) & self._conditions.keys():
            current.setdefault(code, self._conditions[code])
        was_reset = self._detect_reset(gpu, current)
        for xid, (_first, last) in list(self._active_xids.items()):
            is_fatal = xid in self.fatal_xids
            if (was_reset and last < now) if is_fatal else now - last >= DEGRADED_BY_XID_NS:
                del self._active_xids[xid]
        self._conditions = {
            code: self._conditions.get(code) or _starting_at(now, code, condition.message)
            for code, condition in current.items()
        }

    def health(self) -> pb.Health:
        health = pb.Health(conditions=self._conditions.values(), recent_xids=self._recent_xids)
        for code, (first, _last) in self._active_xids.items():
            meaning = f": {XID_MEANINGS[code]}" if code in XID_MEANINGS else ""
            message = f"The driver reported XID {code}{meaning}."
            health.conditions.append(_starting_at(first, f"XID_{code}", message))
        if self._conditions.keys() & _UNHEALTHY or self._active_xids.keys() & self.fatal_xids:
            health.state = pb.HEALTH_STATE_UNHEALTHY
        elif not self._was_read:
            health.state = pb.HEALTH_STATE_UNKNOWN
        else:
            health.state = (
                pb.HEALTH_STATE_DEGRADED if health.conditions else pb.HEALTH_STATE_HEALTHY
            )
        return health

    def _unobservable(self, gpu: pb.Gpu, current: Collection[str]) -> set[ConditionCode]:
        """Return the conditions that this reading could not check. Any that were set stay set."""
        if not self._was_read:
            # A new reason why the GPU is unreachable replaces the old reason.
            return _FAULTS if _UNREACHABLE.intersection(current) else _UNHEALTHY
        fields = _failed_fields(gpu) if self._conditions else ()
        return {code for field in fields for code in _CONDITIONS_BY_FIELD.get(field, ())}

    def _detect_reset(self, gpu: pb.Gpu, current: Collection[str]) -> bool:
        """Return whether the GPU was reset since the last reading.

        The signs are that the driver no longer asks for recovery, or that the energy counter fell.
        """
        was_reset = (
            ConditionCode.RECOVERY_REQUIRED in self._conditions
            and ConditionCode.RECOVERY_REQUIRED not in current
            # If a call failed, it may be the one that asked for recovery, now failing differently.
            and all(field.startswith("processes.") for field in _failed_fields(gpu))
        )
        if gpu.power.HasField("energy_joules"):
            before, self._energy_joules = self._energy_joules, gpu.power.energy_joules
            was_reset = was_reset or (before is not None and self._energy_joules < before)
        return was_reset


def _conditions_of(gpu: pb.Gpu) -> Iterator[pb.Condition]:
    """Yield the conditions that the source reported, and those that follow from its readings."""
    yield from gpu.health.conditions
    reasons = gpu.clocks.throttle_reasons
    if "sw_thermal_slowdown" in reasons or "hw_thermal_slowdown" in reasons:
        yield conditions.THERMAL_SLOWDOWN
    if "hw_power_brake_slowdown" in reasons:
        yield conditions.POWER_BRAKE
    if gpu.errors.ecc_uncorrected_count:
        yield conditions.ECC_UNCORRECTED


def _failed_fields(gpu: pb.Gpu) -> list[str]:
    failures = (pb.MISSING_REASON_FAILED, pb.MISSING_REASON_TIMED_OUT)
    return [missing.field for missing in gpu.missing if missing.reason in failures]


def _starting_at(start_ns: int, code: str, message: str) -> pb.Condition:
    condition = pb.Condition(code=code, message=message)
    condition.start_time.FromNanoseconds(start_ns)
    return condition
