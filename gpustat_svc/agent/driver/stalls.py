"""Tells a GPU that hangs from a driver that is slow.

Time alone cannot, because all GPUs share the driver's locks. So when a call takes long, the same
sampler is run on another GPU:

    WAITING ── another GPU answers ──► LATE ── one answers again, 2 s after the call began ──► HUNG

While calls are only WAITING, the reading waits too. If none of them returns for 2 s, the driver
as a whole has stalled, and no GPU is to blame.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from gpustat_svc.agent.driver.wire import DRIVER, Call, Report, Sample

# A call gets twice the time that its sampler last took, within these bounds.
MIN_PATIENCE_SECONDS, MAX_PATIENCE_SECONDS = 0.25, 1.0
# A call that is always late on one GPU gets only this, if waiting would cost the others their rate.
SHORT_PATIENCE_SECONDS = 0.05
# This is just under 2 s, so that the poll at two seconds finds the GPU hung.
HUNG_AFTER_SECONDS = 1.9
# Without persistence mode, the first lookup of a handle starts the GPU, which took up to 4.3 s in
# https://github.com/tinfoilsh/cvmimage/issues/363
FIRST_HANDLE_SECONDS = 5.0
OUTAGE_AFTER_SECONDS = 2.0
# A job that pins much host memory can stall the whole driver for minutes, and harm no GPU.
UNHEALTHY_AFTER_SECONDS = 300.0
# Calls that were held up together may return one after another. Each that does gives the others
# one and a half times its own duration more, up to this.
MAX_EXTENSION_SECONDS = 5.0


class StallState(Enum):
    """What is known about a call that has not returned."""

    WAITING = auto()
    LATE = auto()
    HUNG = auto()


@dataclass
class Stall:
    """A call that has not returned."""

    call: Call
    since: float
    compare_at: float  # From when an answer of another GPU moves it to its next state.
    state: StallState = StallState.WAITING


class Stalls:
    """The calls of one worker that have not returned, by NVML index."""

    def __init__(self) -> None:
        self.by_index: dict[int, Stall] = {}
        self.is_starting = True  # No reading has been completed yet.
        self.is_hurried = False  # See `Plan.is_hurried`.
        self._progress_at = 0.0  # When a waiting call last returned, or the first one began.
        self._last_seconds: dict[str, float] = {}  # By sampler.
        self._slow_seconds = self._slow_until = 0.0
        # For each index, the last duration of each sampler that is slow only on that GPU.
        self._lagging: dict[int, dict[str, float]] = {}

    @property
    def waiting(self) -> list[Stall]:
        return [stall for stall in self.by_index.values() if stall.state is StallState.WAITING]

    @property
    def late(self) -> list[Stall]:
        return [stall for stall in self.by_index.values() if stall.state is StallState.LATE]

    @property
    def outage_at(self) -> float:
        """The time from which the driver as a whole counts as stalled, unless a call returns."""
        return self._progress_at + OUTAGE_AFTER_SECONDS if self.waiting else math.inf

    def to_compare(self, now: float) -> list[Stall]:
        """Return the stalls whose samplers should now be run on another GPU."""
        if any(now < stall.compare_at for stall in self.waiting):
            return []  # More calls would only queue up behind that one.
        return [s for s in self.waiting or self.by_index.values() if s.compare_at <= now]

    def expect_slow_calls(self, now: float, seconds: float = MAX_EXTENSION_SECONDS) -> None:
        """Let the calls that begin within some seconds take that long before they count as hung."""
        if now + seconds > self._slow_until:
            self._slow_until, self._slow_seconds = now + seconds, seconds

    def update(self, report: Report, now: float) -> None:
        for sample in report.samples:
            if self.by_index or self._lagging:
                self._note_sample(sample, now)
            else:
                self._last_seconds[sample.sampler] = sample.seconds
        was_waiting, before, self.by_index = bool(self.waiting), self.by_index, {}
        for call in report.calls:
            stall = before.get(call.nvml_index)
            if not stall or stall.call != call:
                stall = self._new_stall(call, now, stall)
                if not was_waiting:
                    self._progress_at, was_waiting = stall.since, True
            self.by_index[call.nvml_index] = stall

    def _new_stall(self, call: Call, now: float, earlier_call: Stall | None) -> Stall:
        if earlier_call and earlier_call.state is StallState.WAITING:
            self._progress_at = now
        # If this process was stopped for a while, that time is not the driver's.
        since = max(call.since, now - MIN_PATIENCE_SECONDS)
        if call.nvml_index == DRIVER:  # There is nothing to compare it with.
            return Stall(call, since, math.inf)
        patience, lagging = self._patience(call.sampler), self._lagging.get(call.nvml_index, {})
        if call.sampler in lagging:
            can_wait = not self.is_hurried and sum(lagging.values()) < MAX_PATIENCE_SECONDS
            patience = 2 * lagging[call.sampler] if can_wait else SHORT_PATIENCE_SECONDS
        return Stall(call, since, since + patience)

    def _note_sample(self, sample: Sample, now: float) -> None:
        own = self.by_index.pop(sample.nvml_index, None)
        was_late = bool(own and own.state is not StallState.WAITING)
        if own and not was_late:
            self._progress_at = now
        if self._note_lag(sample, was_late=was_late) or was_late:
            return
        is_quick = sample.seconds <= self._patience(sample.sampler)
        self._last_seconds[sample.sampler] = sample.seconds
        extension = min(1.5 * sample.seconds, MAX_EXTENSION_SECONDS)
        if not is_quick:
            self.expect_slow_calls(now, extension)
        for stall in self.by_index.values():
            if not is_quick:
                stall.compare_at = max(stall.compare_at, now + extension)
            elif stall.call.sampler == sample.sampler and sample.at >= stall.compare_at:
                self._overtake(stall, sample, now)

    def _note_lag(self, sample: Sample, *, was_late: bool) -> bool:
        """Return whether a sampler is slow only on this GPU, and remember that."""
        lagging = self._lagging.pop(sample.nvml_index, {})
        has_lagged = bool(lagging.pop(sample.sampler, 0)) or was_late
        if has_lagged and sample.seconds > MIN_PATIENCE_SECONDS:
            lagging[sample.sampler] = sample.seconds
        if lagging:
            self._lagging[sample.nvml_index] = lagging
        return sample.sampler in lagging

    def _overtake(self, stall: Stall, sample: Sample, now: float) -> None:
        """Move a stall to its next state, because another GPU has run the same in good time."""
        alike = [other for other in self.by_index.values() if other.call.sampler == sample.sampler]
        if stall.state is StallState.LATE:
            # If the call stalls on all GPUs that have a reason to make it, none is to blame yet.
            blame_at = stall.since + UNHEALTHY_AFTER_SECONDS
            if not sample.values and len(alike) > 1 and now < blame_at:
                stall.compare_at = blame_at
            else:
                stall.state, stall.compare_at = StallState.HUNG, math.inf
        elif not sample.values and sample.at < stall.since + MAX_PATIENCE_SECONDS:
            # That GPU may have had nothing to do, such as no process or no MIG device to sample.
            stall.compare_at = stall.since + MAX_PATIENCE_SECONDS
        else:
            is_waking = self.is_starting and sample.sampler == "handle"
            hung_at = stall.since + (FIRST_HANDLE_SECONDS if is_waking else HUNG_AFTER_SECONDS)
            # A call that began while the whole driver was slow may take as long as others did then.
            if stall.since < self._slow_until:
                hung_at = max(hung_at, stall.since + self._slow_seconds)
            # If the other GPU was slow to be asked, this one gets as long again.
            overdue = now - stall.since - MIN_PATIENCE_SECONDS
            hung_at = max(hung_at, now + min(overdue, MAX_EXTENSION_SECONDS))
            stall.state, stall.compare_at = StallState.LATE, hung_at

    def _patience(self, sampler: str) -> float:
        usual = self._last_seconds.get(sampler, 0)
        return min(max(MIN_PATIENCE_SECONDS, 2 * usual), MAX_PATIENCE_SECONDS)
