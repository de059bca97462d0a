"""Judges a need against a ledger: where it fits, and why not elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.capacity.account import Account, Promise
from gpustat_svc.capacity.ledger import Candidate, Ledger
from gpustat_svc.capacity.need import Need
from gpustat_svc.text import in_mib, some_of
from gpustat_svc.v1.capacity_pb2 import Verdict
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_DEGRADED

# No amount of waiting helps with these.
_LASTING = ("TOO_SMALL", "MEMORY_UNKNOWN", "MIG_ENABLED")
# Nor does holding others back help with these.
_OUT_OF_SERVICE = ("UNHEALTHY", "PROHIBITED")


class Hindrances(NamedTuple):
    """What stands in a need's way, besides the accounts themselves."""

    held_back: Collection[Account] = ()  # For those who are ahead in the queue.
    recovering: bool = False
    # What each device could hold when it was last read, for those that cannot be now.
    sizes: Mapping[str, int] = {}


class Fit(NamedTuple):
    uuids: Sequence[str]  # The best first. Empty unless all of the need fits.
    verdicts: Sequence[Verdict]
    possible: bool  # It would fit if the node were empty and well.
    wanted: Collection[Account]  # What it should hold back while it waits.

    @property
    def reasons(self) -> str:
        return " ".join(verdict.message for verdict in self.verdicts[:8] if not verdict.fits)


def find_fit(need: Need, promise: Promise, ledger: Ledger, hindrances: Hindrances) -> Fit:
    verdicts, fitting, wanted, possible_count = [], [], [], 0
    for candidate in ledger.candidates(need):
        account = candidate.account
        code, why = _refusal(need, promise, candidate, hindrances)
        available = account.available
        message = f"{_name(candidate)} {why}." if code else ""
        verdicts.append(
            Verdict(
                uuid=candidate.uuid,
                fits=not code,
                available_bytes=available,
                code=code,
                message=message,
            )
        )
        degraded = account.gpu.health.state == HEALTH_STATE_DEGRADED
        if not code:
            room = available or 0
            fitting.append(((degraded, -room if need.spread else room), candidate.uuid))
        if code in _LASTING or not _is_large_enough(need, candidate, hindrances):
            continue
        possible_count += 1
        if code not in _OUT_OF_SERVICE and not (degraded and need.query.healthy_only):
            wanted.append(account)
    count = need.device_count
    fitting.sort(key=lambda ranked: ranked[0])
    uuids = [uuid for _rank, uuid in fitting[:count]] if len(fitting) >= count else []
    # One that must wait for a repair anyway would only leave the other devices idle.
    return Fit(uuids, verdicts, possible_count >= count, wanted if len(wanted) >= count else ())


def promises_fit(promise: Promise, account: Account) -> bool:
    """For a reclaim after a restart, whose holder may be at work: only the leases must add up."""
    if account.taken_whole or promise.size is None:
        return not account.leased
    return account.usable is None or account.promised + promise.size <= account.usable


def _refusal(
    need: Need, promise: Promise, candidate: Candidate, hindrances: Hindrances
) -> tuple[str, str]:
    """A code and a predicate, or two empty strings. What lasts longest comes first."""
    account = candidate.account
    if account.closed_by:
        return account.closed_by, _why_closed(account, need)
    if need.size is not None:
        if account.usable is None:
            # One that could be read before has only missed this reading.
            code = "NO_READING" if candidate.uuid in hindrances.sizes else "MEMORY_UNKNOWN"
            return code, "does not tell how much memory it has"
        if need.size > account.usable:
            return "TOO_SMALL", f"holds only {in_mib(account.usable)}"
    if not candidate.passes:
        return "FILTERED", "does not pass the filter"
    if account.taken_whole:
        return "BUSY", "is leased whole"
    if need.size is None or account.exclusive:
        if occupant := account.occupant(promise):
            return "BUSY", f"is {'in exclusive mode and ' * account.exclusive}in use by {occupant}"
        if not account.occupants_known:
            return "USE_UNKNOWN", "may be in use: its processes or pods cannot be listed"
    if need.size is not None and not account.has_room_for(promise):
        return "BUSY", f"has only {in_mib(account.available or 0)} available"
    if hindrances.recovering:
        return "RECOVERING", "is kept for earlier holders, since the server has just started"
    if account in hindrances.held_back:
        return "QUEUED", "is kept for an earlier waiter"
    return "", ""


def _why_closed(account: Account, need: Need) -> str:
    if account.closed_by == "MIG_ENABLED":
        if not account.gpu.mig_devices:
            return "is in MIG mode, and has no MIG devices"
        limit = "serve only demands for one device" if need.allow_mig else "were not allowed"
        return f"is divided into MIG devices, which {limit}"
    return {
        "UNHEALTHY": f"is unhealthy ({some_of(c.code for c in account.gpu.health.conditions)})",
        "NO_READING": "cannot be read just now",
        "PROHIBITED": "has the compute mode Prohibited",
    }[account.closed_by]


def _is_large_enough(need: Need, candidate: Candidate, hindrances: Hindrances) -> bool:
    """Whatever else ails it. A lost GPU of unknown size is no reason to wait."""
    account = candidate.account
    if account.gpu.mig_devices and not account.is_mig:
        return False
    if (size := hindrances.sizes.get(candidate.uuid)) is None:
        no_size_needed = need.size is None and need.query.min_free_bytes is None
        return account.closed_by == "NO_READING" or (no_size_needed and bool(candidate.uuid))
    return size >= max(need.size or 0, need.query.min_free_bytes or 0)


def _name(candidate: Candidate) -> str:
    gpu = f"GPU {candidate.account.gpu.index}"
    return f"{candidate.uuid[:12]} on {gpu}" if candidate.account.is_mig else gpu
