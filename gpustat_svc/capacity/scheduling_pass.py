"""One pass through the queue, in which earlier waiters hold devices back from later ones."""

from collections.abc import Mapping, Sequence

from gpustat_svc.capacity.account import Account, Promise
from gpustat_svc.capacity.demand import Need
from gpustat_svc.capacity.fit import Fit, Hindrances, find_fit
from gpustat_svc.capacity.ledger import Ledger


class Round:
    """Equal needs share a judgement while nothing changes."""

    def __init__(self, ledger: Ledger, sizes: Mapping[str, int], *, recovering: bool) -> None:
        self.ledger = ledger
        self._held_back: set[Account] = set()
        self._hindrances = Hindrances(self._held_back, recovering, sizes)
        self._open = {account for account in ledger.accounts if not account.closed_by}
        self._fits: dict[tuple[Need, Promise | None], Fit] = {}

    @property
    def all_held_back(self) -> bool:
        return not self._open

    def is_open_to(self, need: Need) -> bool:
        """If not, it can neither get a device nor hold back another, and need not be judged."""
        return any(
            account in self._open and (need.size or 0) <= (account.usable or 0)
            for _uuid, account, _passes in self.ledger.candidates(need)
        )

    def find_fit(self, need: Need, promise: Promise) -> Fit:
        personal = promise.workload or self.ledger.is_used_by(promise.owner)
        key = (need, promise if personal else None)
        if key not in self._fits:
            self._fits[key] = find_fit(need, promise, self.ledger, self._hindrances)
        return self._fits[key]

    def charge(self, promise: Promise, uuids: Sequence[str]) -> None:
        for uuid in uuids:
            self.ledger.by_uuid[uuid].add(promise, uuid)
        self._fits.clear()

    def hold_back(self, fit: Fit) -> None:
        if not self._held_back.issuperset(fit.wanted):
            self._held_back.update(fit.wanted)
            self._open.difference_update(fit.wanted)
            self._fits.clear()
