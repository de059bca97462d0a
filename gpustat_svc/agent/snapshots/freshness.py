"""How old the samples behind a snapshot are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.source import SampleTimes
from gpustat_svc.agent.driver.table import Samplers


@dataclass
class Freshness:
    """The times of one reading, on the monotonic clock."""

    started_at: float
    sample_times: Mapping[str, SampleTimes]  # By the UUID of each GPU that was read.
    is_poll: bool = False
    is_repeat: bool = False  # The reading is published again, because some GPU's health changed.

    def repeated(self) -> "Freshness":
        return Freshness(self.started_at, self.sample_times, is_repeat=True)

    def older_than(self, not_before: float, samplers: Samplers) -> Samplers:
        """Return those of the samplers that last ran before this time on some GPU."""
        oldest = self._oldest
        return frozenset(name for name in samplers if oldest.get(name, math.inf) < not_before)

    def can_decide_fit(self, uuid: str) -> bool:
        """Return whether this very reading sampled all that a fit on this GPU depends on.

        It is True for a GPU that could not be read. Nothing fits there, so no sample is awaited.
        """
        return not self.is_repeat and uuid not in self._sampled_in_part

    @cached_property
    def _oldest(self) -> dict[str, float]:
        all_times = self.sample_times.values()
        return {name: min(t[name] for t in all_times) for name in table.ALL if all_times}

    @cached_property
    def _sampled_in_part(self) -> set[str]:
        return {
            uuid
            for uuid, times in self.sample_times.items()
            if any(times[name] < self.started_at for name in table.FIT)
        }
