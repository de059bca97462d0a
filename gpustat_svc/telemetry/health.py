"""Judges each GPU's health from its readings and XIDs, and remembers what must outlast them."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from gpustat_svc.errors import ConditionCode
from gpustat_svc.model.devices import was_read
from gpustat_svc.sources import conditions
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_DEGRADED,
    HEALTH_STATE_HEALTHY,
    HEALTH_STATE_UNHEALTHY,
    HEALTH_STATE_UNKNOWN,
    MISSING_REASON_FAILED,
    MISSING_REASON_TIMED_OUT,
    Condition,
    Gpu,
    Xid,
)

FATAL_XIDS = (48, 64, 74, 79, 95, 119, 120)
# A program's own fault, as NVIDIA's device plugin also has it. The GPU is fine.
APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
RECENT_XID_COUNT = 8
SECOND = 1_000_000_000  # Times here are nanoseconds since the epoch.
DEGRADED_BY_XID_FOR = 600 * SECOND
# A storm of one XID, or one heard by two workers, is one event.
REPEAT_WINDOW = SECOND

_UNREACHABLE = {
    condition.code
    for condition in (conditions.GPU_LOST, conditions.UNRESPONSIVE, conditions.ACCESS_DENIED)
}
_FAULTS = {conditions.ROW_REMAP_FAILED.code, ConditionCode.RECOVERY_REQUIRED}
_UNHEALTHY = _UNREACHABLE | _FAULTS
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
_THERMAL_SLOWDOWN = Condition(
    code=ConditionCode.THERMAL_SLOWDOWN, message="Clocks are lowered to shed heat."
)
_POWER_BRAKE = Condition(
    code=ConditionCode.POWER_BRAKE, message="The power supply has pulled the brake."
)
_ECC_UNCORRECTED = Condition(
    code=ConditionCode.ECC_UNCORRECTED,
    message="Uncorrected memory errors have occurred since the last reset.",
)

# Lasting conditions, by the field that is missing when the call that shows them fails.
_SHOWN_BY = {
    conditions.FIELD: {*_FAULTS, conditions.ROW_REMAP_PENDING.code},
    "errors.ecc_uncorrected_count": {_ECC_UNCORRECTED.code},
}


@dataclass
class _Span:
    first: int
    last: int


@dataclass
class GpuHealth:
    """One GPU's record."""

    fatal_xids: Collection[int]
    _answered: bool = False
    _energy: float | None = None
    _conditions: dict[str, Condition] = field(default_factory=dict)
    _xids: dict[int, _Span] = field(default_factory=dict)  # Those that still count.
    _recent: deque[Xid] = field(default_factory=lambda: deque(maxlen=RECENT_XID_COUNT))

    def hear(self, xid: Xid) -> bool:
        """Take in an XID, and tell whether it is news."""
        when = xid.event_time.ToNanoseconds()
        if xid.code in self.fatal_xids or xid.code not in APPLICATION_XIDS:
            is_new = xid.code not in self._xids
            self._xids.setdefault(xid.code, _Span(when, when)).last = when
        else:
            is_new = False
        if not is_new and any(
            seen.code == xid.code and abs(when - seen.event_time.ToNanoseconds()) < REPEAT_WINDOW
            for seen in self._recent
        ):
            return False
        self._recent.append(xid)
        return True

    def observe(self, gpu: Gpu, began: int) -> None:
        """Take in the GPU's entry in a reading that began at this time."""
        self._answered = was_read(gpu)
        current = {condition.code: condition for condition in _conditions_of(gpu)}
        for code in self._unrefuted(gpu, current) & self._conditions.keys():
            current.setdefault(code, self._conditions[code])
        was_reset = self._was_reset(gpu, current)
        for xid, span in list(self._xids.items()):
            if xid in self.fatal_xids:
                over = was_reset and span.last < began
            else:
                over = began - span.last >= DEGRADED_BY_XID_FOR
            if over:
                del self._xids[xid]
        self._conditions = {
            code: self._conditions.get(code) or _since(began, code, condition.message)
            for code, condition in current.items()
        }

    def describe(self, gpu: Gpu) -> None:
        """Write the verdict into `gpu.health`."""
        health = gpu.health
        health.Clear()
        health.conditions.extend(self._conditions.values())
        for code, span in self._xids.items():
            meaning = f": {XID_MEANINGS[code]}" if code in XID_MEANINGS else ""
            message = f"The driver reported XID {code}{meaning}."
            health.conditions.append(_since(span.first, f"XID_{code}", message))
        health.recent_xids.extend(self._recent)
        if self._conditions.keys() & _UNHEALTHY or self._xids.keys() & self.fatal_xids:
            health.state = HEALTH_STATE_UNHEALTHY
        elif not self._answered:
            health.state = HEALTH_STATE_UNKNOWN
        else:
            health.state = HEALTH_STATE_DEGRADED if health.conditions else HEALTH_STATE_HEALTHY

    def _unrefuted(self, gpu: Gpu, current: Collection[str]) -> set[str]:
        """The conditions that this reading could not have seen end. Silence is not recovery."""
        if not self._answered:
            return _FAULTS if _UNREACHABLE.intersection(current) else _UNHEALTHY
        if not self._conditions:
            return set()
        return {code for field in _failed_fields(gpu) for code in _SHOWN_BY.get(field, ())}

    def _was_reset(self, gpu: Gpu, current: Collection[str]) -> bool:
        reset = (
            ConditionCode.RECOVERY_REQUIRED in self._conditions
            and ConditionCode.RECOVERY_REQUIRED not in current
            # A call that asked for the reset may merely have come to fail in another way.
            and all(field.startswith("processes.") for field in _failed_fields(gpu))
        )
        if gpu.power.HasField("energy_joules"):
            energy = gpu.power.energy_joules
            reset = reset or (self._energy is not None and energy < self._energy)
            self._energy = energy
        return reset


def _conditions_of(gpu: Gpu) -> Iterator[Condition]:
    yield from gpu.health.conditions
    reasons = gpu.clocks.throttle_reasons
    if "sw_thermal_slowdown" in reasons or "hw_thermal_slowdown" in reasons:
        yield _THERMAL_SLOWDOWN
    if "hw_power_brake_slowdown" in reasons:
        yield _POWER_BRAKE
    if gpu.errors.ecc_uncorrected_count:
        yield _ECC_UNCORRECTED


def _failed_fields(gpu: Gpu) -> list[str]:
    failures = (MISSING_REASON_FAILED, MISSING_REASON_TIMED_OUT)
    return [missing.field for missing in gpu.missing if missing.reason in failures]


def _since(start: int, code: str, message: str) -> Condition:
    condition = Condition(code=code, message=message)
    condition.start_time.FromNanoseconds(start)
    return condition
