"""One pass through the queue, in which earlier waiters hold devices back from later ones."""

from collections.abc import Mapping, Sequence

from gpustat_svc.capacity.account import Account, Reservation
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.fit import Constraints, Fit, find_fit
from gpustat_svc.capacity.ledger import Ledger


class SchedulingPass:
    """Equal needs share a judgement while nothing changes."""

    def __init__(self, ledger: Ledger, sizes: Mapping[str, int], *, recovering: bool) -> None:
        self.ledger = ledger
        self._held_back: set[Account] = set()
        self._constraints = Constraints(self._held_back, recovering, sizes)
        self._open = {account for account in ledger.accounts if not account.closed_by}
        self._fits: dict[tuple[ParsedDemand, Reservation | None], Fit] = {}

    @property
    def all_held_back(self) -> bool:
        return not self._open

    def is_open_to(self, demand: ParsedDemand) -> bool:
        """If not, it can neither get a device nor hold back another, and need not be judged."""
        return any(
            account in self._open and (demand.size or 0) <= (account.usable or 0)
            for _uuid, account, _passes in self.ledger.candidates(demand)
        )

    def find_fit(self, demand: ParsedDemand, reservation: Reservation) -> Fit:
        personal = reservation.workload or self.ledger.is_used_by(reservation.owner)
        key = (demand, reservation if personal else None)
        if key not in self._fits:
            self._fits[key] = find_fit(demand, reservation, self.ledger, self._constraints)
        return self._fits[key]

    def charge(self, reservation: Reservation, uuids: Sequence[str]) -> None:
        for uuid in uuids:
            self.ledger.by_uuid[uuid].add(reservation, uuid)
        self._fits.clear()

    def hold_back(self, fit: Fit) -> None:
        if not self._held_back.issuperset(fit.wanted):
            self._held_back.update(fit.wanted)
            self._open.difference_update(fit.wanted)
            self._fits.clear()
