"""One pass through the queue, in which earlier waiters hold devices back from later ones."""

from collections.abc import Iterable, Sequence

from gpustat_svc.agent.leases.account import Account, Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.fit import Constraints, Fit, find_fit
from gpustat_svc.agent.leases.ledger import Ledger


class SchedulingPass:
    """The state of one reading's accounts while requests are placed on them, one after another."""

    def __init__(self, ledger: Ledger, constraints: Constraints) -> None:
        self.ledger = ledger
        # The accounts that can take work and that no waiter holds back.
        self.open_accounts = {account for account in ledger.accounts if not account.closed_by}
        self._constraints = constraints
        # Equal demands share one result until an account changes, which keeps long queues cheap.
        self._fits: dict[tuple[ParsedDemand, Reservation | None], Fit] = {}

    def has_open_candidate(self, demand: ParsedDemand) -> bool:
        """Return whether a demand could get or hold back a device. If not, it can be skipped."""
        return bool(self.open_accounts) and any(
            account in self.open_accounts and (demand.size or 0) <= (account.usable_bytes or 0)
            for _uuid, account, _passes_filter in self.ledger.candidates(demand)
        )

    def find_fit(self, demand: ParsedDemand, reservation: Reservation) -> Fit:
        # A requester whose pod or processes are already on a device is not in its own way there.
        # For any other requester, the result depends on the demand alone.
        is_tenant = reservation.workload or (
            reservation.owner and any(a.is_used_by(reservation.owner) for a in self.ledger.accounts)
        )
        key = (demand, reservation if is_tenant else None)
        if key not in self._fits:
            self._fits[key] = find_fit(demand, reservation, self.ledger, self._constraints)
        return self._fits[key]

    def add_lease(
        self, reservation: Reservation, uuids: Sequence[str], gpu_uuids: Sequence[str]
    ) -> None:
        self.ledger.add_lease(reservation, uuids, gpu_uuids)
        self._fits.clear()

    def hold_back(self, accounts: Iterable[Account]) -> None:
        """Keep the devices that a waiter is waiting for from all later requests of this pass."""
        for account in accounts:
            if not account.held_back:
                account.held_back = True
                self.open_accounts.discard(account)
                self._fits.clear()
