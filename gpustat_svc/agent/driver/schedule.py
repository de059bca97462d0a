"""Decides when the next poll is due, and which samplers it runs."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.source import Plan
from gpustat_svc.agent.driver.table import Samplers
from gpustat_svc.model.findings import note
from gpustat_svc.v1.finding_pb2 import Finding

# NVML's calls share locks with the jobs on the GPUs. While polls would spend more than this share
# of the time in the driver, the costliest sampler runs half as often, down to SLOWEST_PERIOD.
MAX_DRIVER_SHARE = 0.1
SLOWEST_PERIOD_SECONDS = 10.0
NEGLIGIBLE_SHARE = 0.005  # It would gain nothing to slow a sampler that takes less.
# A poll may spend this share of its period on the samplers that do not run at every poll.
SPARE_SHARE = 0.25
# If that time is too short, the samples behind a GPU's health still get no older than this.
MAX_HEALTH_AGE_SECONDS = 60.0

Need = tuple[Samplers, float]  # Some samplers, and how often they are to run.


class Scheduler:
    """Gives each sampler the shortest period that anybody needs and that the driver can afford."""

    def __init__(self, interval: float) -> None:
        self.poll_period = self._interval = interval
        self._needs = Counter({(table.ALL, interval): 1})
        self._wanted: dict[str, float] = {}  # The period of each sampler before any is slowed.
        self._slowed: dict[str, float] = {}
        # When the last poll was due. Counting from this, and not from when it ran, prevents drift.
        self._last_due = self._extra_added_at = -math.inf
        self._extra: set[str] = set()
        self._update_periods()

    @property
    def next_poll_at(self) -> float:
        return self._last_due + self.poll_period

    @property
    def is_idle(self) -> bool:
        """Whether nobody needs more than the polls of --interval."""
        return self._needs.total() == 1

    def add_need(self, need: Need, count: int) -> None:
        """Count one more of a need, or with a `count` of -1, one less."""
        is_new = need not in self._needs
        self._needs[need] += count
        if not self._needs[need]:
            del self._needs[need]
        if is_new or need not in self._needs:
            self._update_periods()

    def add_to_next_poll(self, samplers: Samplers) -> None:
        """Have a poll that is due anyway run these samplers too, at most once an interval."""
        self._extra |= samplers

    def plan_poll(self, now: float, costs: Mapping[str, float]) -> Plan:
        """Return the plan of the poll that is due. `costs` is from `Source.sampler_costs`."""
        # A poll that comes over half a period late starts a new rhythm, so that none are made up.
        tolerance = self.poll_period / 2
        self._last_due = self.next_poll_at if now < self.next_poll_at + tolerance else now
        self._slowed = slowed_periods(self._wanted, costs)
        required, optional = {}, {}
        for name, period in (self._wanted | self._slowed).items():
            if period <= self.poll_period:
                required[name] = now
            else:
                optional[name] = now - period + tolerance
                if name in table.HEALTH:
                    required[name] = now - max(period, MAX_HEALTH_AGE_SECONDS)
        if self._extra and now + tolerance > self._extra_added_at + self._interval:
            required |= dict.fromkeys(self._extra, now)
            self._extra, self._extra_added_at = set(), now
        return Plan(now, required, {}, optional, SPARE_SHARE * self.poll_period)

    def findings(self, costs: Mapping[str, float]) -> Iterator[Finding]:
        """Yield a note for each sampler that runs less often than it would on a quick driver."""
        for name, period in slowed_periods(self._wanted, costs).items():
            message = (
                f"The {name} sampler spends {costs[name] * 1000:,.0f} ms in the driver, so it runs "
                f"every {period:g} s and not every {self._wanted[name]:g} s."
            )
            if followed := table.SAMPLERS[name].follows:
                message += f" It also runs whenever the sample of {followed[0]} has changed."
            fix = "Nothing needs doing. `gpustat-svc doctor --timings` shows which call is slow."
            yield note(Code.SAMPLER_SLOWED, name, message, fix)

    def _update_periods(self) -> None:
        self.poll_period = min(period for _samplers, period in self._needs)
        for name in sorted(table.ALL):
            needed = min(period for samplers, period in self._needs if name in samplers)
            self._wanted[name] = max(needed, table.SAMPLERS[name].period)


def slowed_periods(periods: Mapping[str, float], costs: Mapping[str, float]) -> dict[str, float]:
    """Return the longer period of each sampler that must be slowed to spare the driver."""
    shares = {name: costs.get(name, 0) / period for name, period in periods.items()}
    slowed: dict[str, float] = {}
    while sum(shares.values()) > MAX_DRIVER_SHARE:
        candidates = [
            name
            for name, share in shares.items()
            if share > NEGLIGIBLE_SHARE
            and name not in table.NEVER_SLOWED
            and slowed.get(name, periods[name]) < SLOWEST_PERIOD_SECONDS
        ]
        if not candidates:
            break
        name = max(candidates, key=shares.__getitem__)
        slowed[name] = min(2 * slowed.get(name, periods[name]), SLOWEST_PERIOD_SECONDS)
        shares[name] = costs[name] / slowed[name]
    return slowed
