"""Finds the devices on which a demand fits, and the reason why it does not fit on each other."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.capacity.account import Account, Reservation
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.ledger import Candidate, Ledger
from gpustat_svc.errors import VerdictCode
from gpustat_svc.model.devices import is_late, is_mig_parent
from gpustat_svc.text import format_mib, short_list
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.capacity_pb2 import Verdict

MAX_REASONS = 8  # An error message gives the reasons for at most this many devices.


class Constraints(NamedTuple):
    """What can keep a demand off a device, besides the state of its account."""

    held_back: Collection[Account]  # These are kept for waiters that are ahead in the queue.
    recovering: bool  # The grace period after a start is not over.
    capacities: Mapping[str, int]  # The last known `Account.capacity_bytes`, by UUID.


class Fit(NamedTuple):
    """The result of trying to place one demand."""

    uuids: Sequence[str]  # The chosen devices, best first. Empty unless the whole demand fits.
    verdicts: Sequence[Verdict]
    possible: bool  # The demand would fit if every device were empty and healthy.
    to_hold_back: Collection[Account]  # What the request keeps from later ones while it waits.

    @property
    def reasons(self) -> str:
        return " ".join(v.message for v in self.verdicts[:MAX_REASONS] if not v.fits)


def find_fit(
    demand: ParsedDemand, reservation: Reservation, ledger: Ledger, constraints: Constraints
) -> Fit:
    """Judge each candidate, and choose the best. This changes no account."""
    verdicts, ranks, to_hold_back, possible_count = [], {}, [], 0
    for candidate in ledger.candidates(demand):
        uuid, account, _passes_filter = candidate
        available = account.available_bytes
        code, reason = _obstacle(demand, reservation, candidate, constraints)
        verdicts.append(verdict := Verdict(uuid=uuid, fits=not code, available_bytes=available))
        if code:
            gpu = f"GPU {account.gpu.index}"
            name = f"{uuid[:12]} on {gpu}" if account.is_mig else gpu
            verdict.code, verdict.message = code, f"{name} {reason}."
        else:
            degraded = account.gpu.health.state == pb.HEALTH_STATE_DEGRADED
            ranks[uuid] = (degraded, -(available or 0) if demand.spread else available or 0)
        if _could_ever_fit(demand, candidate, constraints):
            possible_count += 1
            if _is_worth_holding_back(demand, code, account):
                to_hold_back.append(account)
    count = demand.device_count
    uuids = sorted(ranks, key=ranks.__getitem__)[:count] if len(ranks) >= count else []
    # A demand that has to wait for a repair holds nothing back, or good devices would stand idle.
    if len(to_hold_back) < count:
        to_hold_back = []
    return Fit(uuids, verdicts, possible_count >= count, to_hold_back)


def fits_beside_leases(reservation: Reservation, account: Account) -> bool:
    """Return whether a lease fits if used memory is ignored.

    This is the test for a reclaim after a restart, because the used memory may be the holder's own.
    """
    if account.leased_whole or reservation.size is None:
        return not account.leases
    usable = account.usable_bytes
    return usable is None or account.leased_bytes + reservation.size <= usable


def _obstacle(
    demand: ParsedDemand, reservation: Reservation, candidate: Candidate, constraints: Constraints
) -> tuple[VerdictCode | None, str]:
    """Return why a demand does not fit on a device: a code, and words to follow its name.

    The code is None if the demand fits. Of several obstacles, the most lasting is returned.
    """
    uuid, account, passes_filter = candidate
    if account.closed_by:
        return account.closed_by, _why_closed(account, demand)
    if demand.size is not None:
        if account.usable_bytes is None:
            lasting = _never_reports_memory(account)
            code = VerdictCode.MEMORY_UNKNOWN if lasting else VerdictCode.NO_READING
            return code, "does not report its memory size"
        if demand.size > (capacity := constraints.capacities.get(uuid, account.usable_bytes)):
            return VerdictCode.TOO_SMALL, f"holds only {format_mib(capacity)}"
    if not passes_filter:
        return VerdictCode.FILTERED, "does not pass the filter"
    if account.leased_whole:
        return VerdictCode.BUSY, "is leased whole"
    if demand.size is None or account.exclusive:
        if occupant := account.occupant(reservation):
            mode = "in exclusive mode and " if account.exclusive else ""
            return VerdictCode.BUSY, f"is {mode}in use by {occupant}"
        if not account.occupants_known:
            return VerdictCode.USE_UNKNOWN, "may be in use: its processes or pods cannot be listed"
    if demand.size is not None and not account.has_room_for(reservation):
        return VerdictCode.BUSY, f"has only {format_mib(account.available_bytes or 0)} available"
    if constraints.recovering:
        return VerdictCode.RECOVERING, "is kept for earlier holders after the server's start"
    if account in constraints.held_back:
        return VerdictCode.QUEUED, "is kept for an earlier waiter"
    return None, ""


def _why_closed(account: Account, demand: ParsedDemand) -> str:
    if account.closed_by == VerdictCode.UNHEALTHY:
        return f"is unhealthy ({short_list(c.code for c in account.gpu.health.conditions)})"
    if account.closed_by == VerdictCode.NO_READING:
        return "cannot be read just now" if is_late(account.gpu) else "fails its health checks"
    if account.closed_by == VerdictCode.PROHIBITED:
        return "has the compute mode Prohibited"
    if not account.gpu.mig_devices:
        return "is in MIG mode, and has no MIG devices"
    limit = "serve only demands for one device" if demand.allow_mig else "need --allow-mig"
    return f"is divided into MIG devices, which {limit}"


def _could_ever_fit(demand: ParsedDemand, candidate: Candidate, constraints: Constraints) -> bool:
    """Return whether the demand would fit on the device if that were empty and healthy."""
    account, gpu, query = candidate.account, candidate.account.gpu, demand.query
    if not account.is_mig and is_mig_parent(gpu):
        return False
    if (demand.size is None or account.exclusive) and _never_reports(gpu, "processes"):
        return False
    if query.max_utilization_percent is not None and _never_reports(gpu, "utilization.gpu_percent"):
        return False
    needed_bytes = max(demand.size or 0, query.min_free_bytes or 0)
    if (capacity := constraints.capacities.get(candidate.uuid)) is not None:
        return capacity >= needed_bytes
    # The size is unknown. If the GPU is also lost, the chance that it is large enough is too slim.
    if account.closed_by == VerdictCode.UNHEALTHY:
        return bool(candidate.uuid) and not needed_bytes
    return not (needed_bytes and _never_reports_memory(account))


def _is_worth_holding_back(
    demand: ParsedDemand, code: VerdictCode | None, account: Account
) -> bool:
    """Return whether the device would take the demand once its current users have left."""
    if code in (VerdictCode.UNHEALTHY, VerdictCode.PROHIBITED):
        return False
    if code == VerdictCode.NO_READING:  # Failing health checks may last, but lateness will not.
        return account.closed_by != VerdictCode.NO_READING or is_late(account.gpu)
    if demand.query.healthy_only and account.gpu.health.state == pb.HEALTH_STATE_DEGRADED:
        return False
    if code in (VerdictCode.BUSY, VerdictCode.FILTERED, VerdictCode.USE_UNKNOWN):
        return bool(account.occupant())
    return True


def _never_reports_memory(account: Account) -> bool:
    return _never_reports(account.gpu, "mig_devices.memory" if account.is_mig else "memory")


def _never_reports(gpu: pb.Gpu, path: str) -> bool:
    """Return whether a field, or a message that contains it, is unsupported or denied."""
    return any(
        missing.reason in (pb.MISSING_REASON_UNSUPPORTED, pb.MISSING_REASON_DENIED)
        and f"{path}.".startswith(f"{missing.field}.")
        for missing in gpu.missing
    )
