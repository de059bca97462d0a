"""Tells the use of a device that will end with its leases from the use that will not.

A waiter holds devices back only while leases alone stand in its way. Use that cannot be traced is
taken to be a lease's if it began while the device was leased. A mistake then costs a wait until
those leases end, whereas the opposite mistake could starve the waiter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.agent.leases.account import Account
from gpustat_svc.v1.snapshot_pb2 import Process

# A program often releases its lease a moment before it exits and frees its memory.
EXIT_SECONDS = 5.0


class UnleasedUse(NamedTuple):
    """What would be left on a device if all its leases ended."""

    processes: list[Process]
    unlisted_bytes: int  # These two are parts of the `Account` properties of the same names.
    host_bytes: int
    is_now: bool = False  # The device has no lease that could end, so this is its present use.


@dataclass
class _LeasedPeriod:
    """A period in which a device was leased without a break, and its use before that period."""

    earlier_pids: frozenset[int] = frozenset()
    earlier_unlisted_bytes: int = 0
    earlier_host_bytes: int = 0
    last_release_at: float = -math.inf


class LeaseHistory:
    """Remembers what each device was used for before it was leased."""

    def __init__(self) -> None:
        self._periods: dict[str, _LeasedPeriod] = {}  # By the UUID of the account's first device.

    def note_grant(self, account: Account, now: float, *, is_reclaim: bool) -> None:
        """Take note of a lease that is about to be added to an account."""
        if not self._period(account, now):
            pids = frozenset(process.pid for process in account.processes)
            # A holder that reclaims its lease after a server restart may already have processes on
            # the device. So after a reclaim, no process or memory counts as older than the lease.
            period = _LeasedPeriod(pids, account.unlisted_bytes, account.host_bytes)
            self._periods[account.devices[0].uuid] = _LeasedPeriod() if is_reclaim else period

    def note_release(self, account: Account, now: float) -> None:
        if period := self._periods.get(account.devices[0].uuid):
            period.last_release_at = now

    def unleased_use(self, account: Account, now: float) -> UnleasedUse:
        if not (period := self._period(account, now)):
            return UnleasedUse(
                account.processes, account.unlisted_bytes, account.host_bytes, is_now=True
            )
        owners = {lease.owner for lease in account.leases}
        can_trace = None not in owners and now - period.last_release_at >= EXIT_SECONDS
        processes = [
            process
            for process in account.processes
            if owners.isdisjoint(own := account.owners_of(process))
            and (process.pid in period.earlier_pids or (can_trace and own))
        ]
        return UnleasedUse(
            processes,
            min(account.unlisted_bytes, period.earlier_unlisted_bytes),
            min(account.host_bytes, period.earlier_host_bytes),
        )

    def _period(self, account: Account, now: float) -> _LeasedPeriod | None:
        period = self._periods.get(account.devices[0].uuid)
        is_over = period and not account.leases and now - period.last_release_at >= EXIT_SECONDS
        return None if is_over else period
