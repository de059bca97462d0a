"""One GPU's conditions and XIDs, including those that outlast the reading they were in."""

import math
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health import rules, xids
from gpustat_svc.agent.health.stored_faults import StoredFaults
from gpustat_svc.agent.store.records import Cordon, Fault
from gpustat_svc.model.devices import was_read
from gpustat_svc.v1 import snapshot_pb2 as pb

RECENT_XID_COUNT = 8
# An XID that is neither fatal nor harmless leaves the GPU degraded for this long.
DEGRADED_BY_XID_SECONDS = 600.0
# Repeats of an XID within this time are one event. They come from a storm, or from two workers.
REPEAT_WINDOW_SECONDS = 1.0
# NVML and the kernel log report the same XID within this time of each other.
OTHER_SOURCE_WINDOW_SECONDS = 10.0
# XID 109 is the GPU's fault if the driver asks for a reset within this time of it.
RECOVERY_WINDOW_SECONDS = 60.0


class _Heard(NamedTuple):
    """The last time that an XID was counted, by which later reports are known to be repeats."""

    event: DriverEvent
    sources: set[str]  # Those of NVML and the kernel log that have reported this event.


class GpuHistory:
    """What is known of one GPU's health. Times in `*_at` are monotonic, and `*_ns` wall time."""

    def __init__(self, fatal_xids: Collection[int], faults: StoredFaults) -> None:
        self.faults = faults
        self._fatal_xids = fatal_xids
        self._was_read = False
        self._conditions: dict[str, pb.Condition] = {}  # The conditions that come from readings.
        self._heard: dict[int | None, _Heard] = {}
        self._degraded_since_ns: dict[int, int] = {}  # By XID.
        self._context_timeout_at = -math.inf
        stored = ((xids.number_in(code), fault) for code, fault in faults.by_code.items())
        self._recent_xids = deque(
            (_xid(xid, f.time_ns) for xid, f in sorted(stored, key=lambda pair: pair[1]) if xid),
            maxlen=RECENT_XID_COUNT,
        )

    def add_event(self, event: DriverEvent) -> bool:
        """Record an XID or the notice of unavailability, and return False if it is a repeat."""
        xid, code = event.xid, event_condition(event).code
        is_fatal = xid is None or xid in self._fatal_xids
        if self._is_repeat(event) and (code in self.faults.by_code or not is_fatal):
            return False
        self._heard[xid] = _Heard(event, {_source_of(event)})
        if xid is not None:
            self._recent_xids.append(_xid(xid, event.time_ns))
        if is_fatal:
            self.faults.add(code, event.time_ns)
        elif xid == xids.CONTEXT_SWITCH_TIMEOUT:
            self._context_timeout_at = event.at
        elif xid is not None and xid not in xids.HARMLESS_XIDS:
            self._degraded_since_ns.setdefault(xid, event.time_ns)
        return True

    def add_reading(self, gpu: pb.Gpu, time_ns: int) -> None:
        self._was_read = was_read(gpu)
        current = {condition.code: condition for condition in rules.conditions_of(gpu)}
        if self._conditions:
            for code in self._unchecked(gpu, current) & self._conditions.keys():
                current.setdefault(code, self._conditions[code])
        starts = {code: c.start_time.ToNanoseconds() for code, c in self._conditions.items()}
        self._conditions = {
            code: _since(starts.get(code, time_ns), condition)
            for code, condition in current.items()
        }

    def advance_to(self, now_at: float) -> None:
        """Apply the rules that depend on how long ago an XID was."""
        for xid in list(self._degraded_since_ns):
            if now_at - self._heard[xid].event.at >= DEGRADED_BY_XID_SECONDS:
                del self._degraded_since_ns[xid]
        is_recent = now_at - self._context_timeout_at < RECOVERY_WINDOW_SECONDS
        if is_recent and self.faults.signs.awaits_reset:
            event = self._heard[xids.CONTEXT_SWITCH_TIMEOUT].event
            self.faults.add(event_condition(event).code, event.time_ns)
            self._context_timeout_at = -math.inf

    def health(self, cordon: Cordon | None) -> pb.Health:
        health = pb.Health(conditions=self._conditions.values(), recent_xids=self._recent_xids)
        health.conditions.extend(self._lasting_conditions(cordon))
        if any(self.is_unhealthy(condition.code) for condition in health.conditions):
            health.state = pb.HEALTH_STATE_UNHEALTHY
        elif not self._was_read or ConditionCode.HEALTH_CHECK_FAILED in self._conditions:
            health.state = pb.HEALTH_STATE_UNKNOWN
        elif health.conditions:
            health.state = pb.HEALTH_STATE_DEGRADED
        else:
            health.state = pb.HEALTH_STATE_HEALTHY
        return health

    def is_unhealthy(self, code: str) -> bool:
        """Return whether the condition with this code makes the GPU unhealthy."""
        xid = xids.number_in(code)
        return code in rules.UNHEALTHY or xid in (*self._fatal_xids, xids.CONTEXT_SWITCH_TIMEOUT)

    def _lasting_conditions(self, cordon: Cordon | None) -> Iterator[pb.Condition]:
        for fault in sorted(self.faults.by_code.values(), key=lambda fault: fault.start_ns):
            if condition := self._stored_condition(fault):
                yield _since(fault.start_ns, condition)
        for xid, start_ns in self._degraded_since_ns.items():
            yield _since(start_ns, xids.condition(xid, fatal=False))
        if cordon:
            remedy = "To put it back into service, run `gpustat-svc uncordon`."
            condition = conditions.condition(ConditionCode.CORDONED, cordon.message, remedy)
            yield _since(cordon.time_ns, condition)

    def _stored_condition(self, fault: Fault) -> pb.Condition | None:
        """Return a fault's condition, unless it is an XID that only another server finds fatal."""
        if fault.code == ConditionCode.GPU_UNAVAILABLE:
            return conditions.GPU_UNAVAILABLE
        if fault.code == ConditionCode.NVLINK_DOWN:
            message = f"Some of the {fault.link_count} NVLinks that were up have gone down."
            remedy = f"Check them with `nvidia-smi nvlink --status`. {conditions.RESET_WHEN_IDLE}"
            return conditions.condition(fault.code, message, remedy)
        if (xid := xids.number_in(fault.code)) is not None and self.is_unhealthy(fault.code):
            return xids.condition(xid, fatal=True)
        return None

    def _is_repeat(self, event: DriverEvent) -> bool:
        if not (heard := self._heard.get(event.xid)):
            return False
        is_other_source = _source_of(event) not in heard.sources
        heard.sources.add(_source_of(event))
        window = OTHER_SOURCE_WINDOW_SECONDS if is_other_source else REPEAT_WINDOW_SECONDS
        return abs(event.at - heard.event.at) < window

    def _unchecked(self, gpu: pb.Gpu, current: Collection[str]) -> set[ConditionCode]:
        """Return the conditions that this reading could not check. Any that were set stay set."""
        if self._was_read:
            return rules.unchecked_conditions(gpu)
        # A new reason why the GPU is unreachable replaces the old reason.
        is_unreachable = rules.UNREACHABLE.intersection(current)
        return rules.UNHEALTHY - rules.UNREACHABLE if is_unreachable else rules.UNHEALTHY


def event_condition(event: DriverEvent) -> pb.Condition:
    """Return the code and words of an event, as they would be if it were fatal."""
    return (
        conditions.GPU_UNAVAILABLE if event.xid is None else xids.condition(event.xid, fatal=True)
    )


def _source_of(event: DriverEvent) -> str:
    return "kernel log" if event.log_line else "NVML"


def _xid(code: int, time_ns: int) -> pb.Xid:
    xid = pb.Xid(code=code, message=xids.meaning(code))
    xid.event_time.FromNanoseconds(time_ns)
    return xid


def _since(start_ns: int, condition: pb.Condition) -> pb.Condition:
    dated = conditions.condition(condition.code, condition.message, condition.remedy)
    dated.start_time.FromNanoseconds(start_ns)
    return dated
