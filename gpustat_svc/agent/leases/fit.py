"""Finds the devices on which a demand fits, and the reason why it does not fit on each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc._base.errors import VerdictCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.agent.leases.account import Account, Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.ledger import Candidate, Ledger
from gpustat_svc.agent.leases.placement import choose
from gpustat_svc.agent.leases.unleased_use import UnleasedUse
from gpustat_svc.model.devices import has_failed, is_late, is_mig_parent
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.capacity_pb2 import Verdict

MAX_REASONS = 8  # An error message gives the reasons for at most this many devices.


class Constraints(NamedTuple):
    """What a demand is judged by, besides the state of each account."""

    recovering: bool  # The grace period is not over.
    capacities: Mapping[str, int]  # The last known `Account.capacity_bytes`, by UUID.
    unleased_use: Callable[[Account], UnleasedUse]


class Fit(NamedTuple):
    """The result of trying to place one demand."""

    uuids: Sequence[str]  # The chosen devices, best first. Empty unless the whole demand fits.
    verdicts: Sequence[Verdict]
    # The verdicts of the devices that would not do even if they were empty and healthy.
    hopeless: Sequence[Verdict]
    to_hold_back: Collection[Account]  # What the request keeps from later ones while it waits.

    @property
    def possible_count(self) -> int:
        return len(self.verdicts) - len(self.hopeless)


def reasons(verdicts: Sequence[Verdict]) -> str:
    """Return the first few reasons why devices do not fit, as sentences."""
    messages = [verdict.message for verdict in verdicts if not verdict.fits]
    more = [f"{len(messages) - MAX_REASONS} more do not fit either."] * (
        len(messages) > MAX_REASONS
    )
    return " ".join(messages[:MAX_REASONS] + more)


def find_fit(
    demand: ParsedDemand, reservation: Reservation, ledger: Ledger, constraints: Constraints
) -> Fit:
    """Judge each candidate, and choose the best. This changes no account."""
    verdicts, fitting, hopeless, possible = [], [], [], []
    for candidate in ledger.candidates(demand):
        uuid, account, _passes_filter = candidate
        index, available = account.gpu.index, account.available_bytes
        code, reason = _obstacle(demand, reservation, candidate, constraints)
        verdict = Verdict(uuid=uuid, index=index, fits=not code, available_bytes=available)
        verdicts.append(verdict)
        if code:
            name = f"{uuid[:12]} on GPU {index}" if account.is_mig else f"GPU {index}"
            verdict.code, verdict.message = code, f"{name} {reason}."
        else:
            fitting.append(candidate)
        if _could_ever_fit(demand, candidate, constraints):
            possible.append((candidate, code))
        else:
            hopeless.append(verdict)
    if uuids := choose(demand, fitting):
        return Fit(uuids, verdicts, hopeless, ())
    to_hold_back = [
        candidate.account
        for candidate, code in possible
        if _only_leases_in_the_way(demand, reservation, candidate, code, constraints)
    ]
    # If the demand must also wait for a repair or for somebody's unleased program, which can take
    # days, it holds nothing back.
    return Fit(
        (), verdicts, hopeless, to_hold_back if len(to_hold_back) >= demand.device_count else ()
    )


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
    if _is_other_model(account.gpu, demand):
        return VerdictCode.FILTERED, f"is another model ({account.gpu.name})"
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
        return VerdictCode.BUSY, f"is leased whole ({account.occupant()})"
    if demand.size is None or account.exclusive:
        if occupant := account.occupant(reservation):
            mode = "in exclusive mode and " if account.exclusive else ""
            return VerdictCode.BUSY, f"is {mode}in use by {occupant}"
        if not account.occupants_known:
            return (
                VerdictCode.USE_UNKNOWN,
                "may be in use: its processes, memory or pods are not all known",
            )
    if demand.size is not None and not account.has_room_for(reservation):
        words = f"has only {format_mib(account.available_bytes or 0)} available"
        largest = account.largest_user()
        return VerdictCode.BUSY, f"{words}, and its largest user is {largest}" if largest else words
    if constraints.recovering:
        return VerdictCode.RECOVERING, "is kept for earlier holders to reclaim"
    if account.held_back:
        return VerdictCode.QUEUED, "is kept for an earlier waiter"
    return None, ""


def _why_closed(account: Account, demand: ParsedDemand) -> str:
    if account.closed_by == VerdictCode.UNHEALTHY:
        return f"is unhealthy ({short_list(c.code for c in account.gpu.health.conditions)})"
    if account.closed_by == VerdictCode.NO_READING:
        if account.gpu.health.state != pb.HEALTH_STATE_UNKNOWN:
            return "does not report its compute mode"
        if is_late(account.gpu):
            return "cannot be read just now"
        return (
            f"fails its health checks ({short_list(c.code for c in account.gpu.health.conditions)})"
        )
    if account.closed_by == VerdictCode.PROHIBITED:
        return "has the compute mode Prohibited"
    if not account.gpu.mig_devices:
        return "is in MIG mode, and has no MIG devices"
    limit = "serve only demands for one device" if demand.allow_mig else "need demand.allow_mig"
    return f"is divided into MIG devices, which {limit}"


def _could_ever_fit(demand: ParsedDemand, candidate: Candidate, constraints: Constraints) -> bool:
    """Return whether the demand would fit on the device if that were empty and healthy."""
    account, gpu, query = candidate.account, candidate.account.gpu, demand.query
    if _is_other_model(gpu, demand) or (not account.is_mig and is_mig_parent(gpu)):
        return False
    if (demand.size is None or account.exclusive) and _never_reports(gpu, "processes"):
        return False
    if query.max_utilization_percent is not None and _never_reports(gpu, "utilization.gpu_percent"):
        return False
    # The filter goes by the driver's figure, even where leases come from the host's memory.
    if query.min_free_bytes and _never_reports(gpu, _memory_path(account)):
        return False
    needed_bytes = max(demand.size or 0, query.min_free_bytes or 0)
    if (capacity := constraints.capacities.get(candidate.uuid)) is not None:
        return capacity >= needed_bytes
    # The size is unknown. If the GPU is also lost, the chance that it is large enough is too slim.
    if account.closed_by == VerdictCode.UNHEALTHY:
        return bool(candidate.uuid) and not needed_bytes
    return not (needed_bytes and _never_reports_memory(account))


def _only_leases_in_the_way(
    demand: ParsedDemand,
    reservation: Reservation,
    candidate: Candidate,
    code: VerdictCode | None,
    constraints: Constraints,
) -> bool:
    """Return whether a device that could take the demand will do so once its leases have ended."""
    account = candidate.account
    if code == VerdictCode.NO_READING:  # Failing health checks may last, but lateness will not.
        return account.closed_by != VerdictCode.NO_READING or is_late(account.gpu)
    if code in (None, VerdictCode.QUEUED, VerdictCode.RECOVERING):
        return True
    if code not in (VerdictCode.BUSY, VerdictCode.FILTERED):
        return False
    query, is_degraded = demand.query, account.gpu.health.state == pb.HEALTH_STATE_DEGRADED
    if query.healthy_only and is_degraded:
        return False
    processes, unlisted_bytes, host_bytes, is_now = constraints.unleased_use(account)
    may_be_too_busy = code == VerdictCode.FILTERED and query.max_utilization_percent is not None
    if may_be_too_busy and (not account.leases or any(map(account.is_job, processes))):
        return False
    if (demand.size is None or account.exclusive) and (
        not account.occupants_known
        or account.occupant_among(processes, unlisted_bytes, reservation, is_now=is_now)
    ):
        return False
    others = (p.used_bytes for p in processes if reservation.owner not in account.owners_of(p))
    room = (account.usable_bytes or 0) - sum(others) - unlisted_bytes - host_bytes
    free = room - account.memory.evictable  # The filter's free memory excludes file cache.
    return (demand.size or 0) <= max(0, room) and (query.min_free_bytes or 0) <= max(0, free)


def _is_other_model(gpu: pb.Gpu, demand: ParsedDemand) -> bool:
    return bool(demand.query.model and gpu.name) and demand.query.model not in gpu.name.lower()


def _memory_path(account: Account) -> str:
    return "mig_devices.memory" if account.is_mig else "memory"


def _never_reports_memory(account: Account) -> bool:
    """Return whether neither the driver nor the host will ever give a device's memory size."""
    if has_failed(account.gpu, "unified_memory", even_if_disabled=False):
        return False
    return _never_reports(account.gpu, _memory_path(account))


def _never_reports(gpu: pb.Gpu, path: str) -> bool:
    """Return whether a field, or a message that contains it, is missing for good."""
    return any(
        missing.reason not in (pb.MISSING_REASON_FAILED, pb.MISSING_REASON_TIMED_OUT)
        and f"{path}.".startswith(f"{missing.field}.")
        for missing in gpu.missing
    )
