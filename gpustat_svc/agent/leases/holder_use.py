"""Compares what holders do with what they have leased, to find overruns, intruders and idle leases.

A process is only called an intruder, and a lease only idle, where attribution shows that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.agent.leases.account import MPS_SERVER_NAME, Account, Reservation
from gpustat_svc.agent.tenants.attribution.idleness import MAX_UNSEEN_SECONDS
from gpustat_svc.agent.tenants.attribution.owners import Owner
from gpustat_svc.v1.snapshot_pb2 import Condition, Process

# The warning about an overrun gets a new figure when the use has grown by this factor.
GROWTH_FOR_NEW_WARNING = 1.1
_OVERRUN_REMEDY = "Its holder should lease more, or use less. Other jobs may run out of memory."
_INTRUDED_REMEDY = "Ask its user to take a lease, for example with `gpustat-svc run`."


class Breach(NamedTuple):
    """An overrun or an intrusion on one device."""

    uuid: str
    warning: Condition
    processes: Sequence[Process]
    is_new: bool  # It has not been an event yet.
    lease_id: str = ""  # This is empty if the breach is not of one lease.


@dataclass
class HolderUse:
    """What is remembered of one lease on one device. Times are Unix times."""

    uuid: str
    # The PIDs that are no intruders: those from before the grant, and those that were the owner's.
    # After a change of owner it is None, which accepts all of the next reading.
    accepted_pids: set[int] | None = None
    _reported_pids: set[int] = field(default_factory=set)
    _warned_bytes: int = 0
    _warning: Condition | None = None  # The last one about an overrun.
    _intruded_at: int = 0
    _idle_since: int | None = None
    _unknown_since: int | None = None

    def begin(self, lease: Reservation, account: Account, now: int) -> None:
        """Take note of the device as it is at the grant."""
        self.accepted_pids = {process.pid for process in account.processes}
        if account.is_unused:
            lease.idle_since[self.uuid] = self._idle_since = now

    def resume_intrusion(self, pids: set[int], began: int) -> None:
        """Take note of the intruders that had been reported before a reclaim."""
        self.accepted_pids = (self.accepted_pids or set()) - pids
        self._reported_pids, self._intruded_at = pids, began

    def resume_idleness(self, lease: Reservation, since: int, now: int) -> None:
        """Go on with the idle time from before a reclaim, unless a review finds it to be over."""
        self._idle_since, self._unknown_since = since, now
        if self.uuid in lease.idle_since:
            lease.idle_since[self.uuid] = since

    def review(self, lease: Reservation, jobs: "Jobs", now: int) -> Iterator[Breach]:
        """Mark a lease as idle and its intruders as such, and yield its breaches."""
        own, others = jobs.split(lease)
        if lease.size is None:
            self._update_idleness(lease, jobs.all, not jobs.all and jobs.is_unused, now)
            yield from self._intrusion(lease, jobs, others, now)
        else:
            is_empty = len(others) == len(jobs.all) and (bool(others) or jobs.is_unused)
            are_all_known = len(own) + len(others) == len(jobs.all)
            self._update_idleness(lease, own if are_all_known else jobs.all, is_empty, now)
            if own and not jobs.account.exclusive:
                yield from self._overrun(lease, jobs.account, own, now)
        if own and lease.uid is None and len(users := {process.user for process in own}) == 1:
            lease.user = users.pop() or lease.user

    def _update_idleness(
        self, lease: Reservation, processes: Sequence[Process], is_empty: bool, now: int
    ) -> None:
        if is_empty or (processes and all(p.HasField("idle_since_time") for p in processes)):
            is_stale = now - (self._unknown_since or now) > MAX_UNSEEN_SECONDS
            since = now if self._idle_since is None or is_stale else self._idle_since
            since = max([since, *(process.idle_since_time.seconds for process in processes)])
            lease.idle_since[self.uuid] = self._idle_since = since
            self._unknown_since = None
            return
        lease.idle_since.pop(self.uuid, None)
        self._unknown_since = self._unknown_since or now
        if any(process.sm_percent for process in processes):
            self._idle_since = None

    def _overrun(
        self, lease: Reservation, account: Account, own: Sequence[Process], now: int
    ) -> Iterator[Breach]:
        assert lease.size
        if (used := account.use_of(lease) or 0) <= lease.size:
            return
        earlier = self._warning
        if not self._warning or used > GROWTH_FOR_NEW_WARNING * self._warned_bytes:
            sizes = f"has leased {format_mib(lease.size)} and used {format_mib(used)}"
            message = f"{lease.holder} {sizes} on GPU {account.gpu.index}."
            began = earlier.start_time.seconds if earlier else now
            self._warning = _warning(EventCode.LEASE_OVERRUN, message, _OVERRUN_REMEDY, began)
            self._warned_bytes = used
        yield Breach(self.uuid, self._warning, own, is_new=not earlier)

    def _intrusion(
        self, lease: Reservation, jobs: "Jobs", others: Sequence[Process], now: int
    ) -> Iterator[Breach]:
        account = jobs.account
        if not account.processes and not account.occupants_known:
            return
        present = {process.pid for process in account.processes}
        if self.accepted_pids is None:
            self.accepted_pids = present
        # A process stays the holder's if its parent exits, although that changes its ancestors.
        own = {p.pid for p in account.processes if lease.owner in account.owners_of(p)}
        self.accepted_pids = self.accepted_pids & present | own
        self._reported_pids &= present
        # A busy browser keeps a GPU from being idle, but a whole lease allows the desktop.
        strangers = (p for p in others if not account.is_desktop_program(p))
        if not (intruders := [p for p in strangers if p.pid not in self.accepted_pids]):
            return
        self._intruded_at = self._intruded_at if self._reported_pids else now
        is_new = not self._reported_pids.issuperset(p.pid for p in intruders)
        self._reported_pids.update(p.pid for p in intruders)
        for process in intruders:
            process.intruder = True
        names = short_list(map(_describe, intruders))
        message = f"GPU {account.gpu.index} is leased whole by {lease.holder}, but used by {names}."
        warning = _warning(EventCode.LEASE_INTRUDED, message, _INTRUDED_REMEDY, self._intruded_at)
        yield Breach(self.uuid, warning, intruders, is_new)


class Jobs:
    """The processes of one account that are no part of a desktop, at one reading."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self.all = list(filter(account.is_job, account.processes))
        self.is_unused = account.is_unused
        self._by_owner: dict[Owner | None, tuple[list[Process], list[Process]]] = {}

    def split(self, lease: Reservation) -> tuple[list[Process], list[Process]]:
        """Return the processes of a lease's owner, and the jobs that are known to be others'."""
        if lease.owner not in self._by_owner:
            own = [p for p in self.all if lease.owner in self.account.owners_of(p)]
            self._by_owner[lease.owner] = own, [p for p in self.all if self._is_others(p, lease)]
        return self._by_owner[lease.owner]

    def _is_others(self, process: Process, lease: Reservation) -> bool:
        found = self.account.attribution_of(process)
        # The server of MPS works for its clients, whoever has started it.
        if (
            not lease.owner
            or lease.owner in found.owners
            or process.name.startswith(MPS_SERVER_NAME)
        ):
            return False
        if lease.owner[0] != "process":
            return found.certain
        # Within a pod or Slurm job, work is often started by a daemon, as `srun` does it.
        is_same_workload = lease.workload is not None and lease.workload == found.workload
        return not is_same_workload and any(owner[0] == "process" for owner in found.owners)


def _describe(process: Process) -> str:
    if not process.name:
        return f"PID {process.pid}"
    return f"{process.name} (PID {process.pid}, user {process.user})"


def _warning(code: EventCode, message: str, remedy: str, began: int) -> Condition:
    warning = Condition(code=code, message=message, remedy=remedy)
    warning.start_time.seconds = began
    return warning
