"""Judges a need against a ledger: where it fits, and why not elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.capacity.account import Account, Reservation
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.ledger import Candidate, Ledger
from gpustat_svc.errors import VerdictCode
from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.text import format_mib, short_list
from gpustat_svc.v1.capacity_pb2 import Verdict
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_DEGRADED,
    MISSING_REASON_DENIED,
    MISSING_REASON_UNSUPPORTED,
    Gpu,
)


class Constraints(NamedTuple):
    """What stands in a need's way, besides the accounts themselves."""

    held_back: Collection[Account] = ()  # For those who are ahead in the queue.
    recovering: bool = False
    # What each device could hold if it were empty, as last seen.
    sizes: Mapping[str, int] = {}


class Fit(NamedTuple):
    uuids: Sequence[str]  # The best first. Empty unless all of the need fits.
    verdicts: Sequence[Verdict]
    possible: bool  # It would fit if the node were empty and well.
    wanted: Collection[Account]  # What it should hold back while it waits.

    @property
    def reasons(self) -> str:
        return " ".join(verdict.message for verdict in self.verdicts[:8] if not verdict.fits)


def find_fit(
    demand: ParsedDemand, reservation: Reservation, ledger: Ledger, constraints: Constraints
) -> Fit:
    verdicts, fitting, wanted, possible_count = [], [], [], 0
    for candidate in ledger.candidates(demand):
        account = candidate.account
        code, why = _refusal(demand, reservation, candidate, constraints)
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
            fitting.append(((degraded, -room if demand.spread else room), candidate.uuid))
        if _could_ever_serve(demand, candidate, constraints):
            possible_count += 1
            if _helps_to_hold_back(demand, code, account):
                wanted.append(account)
    count = demand.device_count
    fitting.sort(key=lambda ranked: ranked[0])
    uuids = [uuid for _rank, uuid in fitting[:count]] if len(fitting) >= count else []
    # One that must wait for a repair anyway would only leave the other devices idle.
    return Fit(uuids, verdicts, possible_count >= count, wanted if len(wanted) >= count else ())


def reservations_fit(reservation: Reservation, account: Account) -> bool:
    """For a reclaim after a restart, whose holder may be at work: only the leases must add up."""
    if account.taken_whole or reservation.size is None:
        return not account.leased
    return account.usable is None or account.promised + reservation.size <= account.usable


def _refusal(
    demand: ParsedDemand, reservation: Reservation, candidate: Candidate, constraints: Constraints
) -> tuple[str, str]:
    """A code and a predicate, or two empty strings. What lasts longest comes first."""
    account = candidate.account
    if account.closed_by:
        return account.closed_by, _why_closed(account, demand)
    if demand.size is not None:
        if account.usable is None:
            code = (
                VerdictCode.MEMORY_UNKNOWN
                if _never_tells_memory(account)
                else VerdictCode.NO_READING
            )
            return code, "does not tell how much memory it has"
        if demand.size > (size := constraints.sizes.get(candidate.uuid, account.usable)):
            return VerdictCode.TOO_SMALL, f"holds only {format_mib(size)}"
    if not candidate.passes:
        return VerdictCode.FILTERED, "does not pass the filter"
    if account.taken_whole:
        return VerdictCode.BUSY, "is leased whole"
    if demand.size is None or account.exclusive:
        if occupant := account.occupant(reservation):
            return (
                VerdictCode.BUSY,
                f"is {'in exclusive mode and ' * account.exclusive}in use by {occupant}",
            )
        if not account.occupants_known:
            return VerdictCode.USE_UNKNOWN, "may be in use: its processes or pods cannot be listed"
    if demand.size is not None and not account.has_room_for(reservation):
        return VerdictCode.BUSY, f"has only {format_mib(account.available or 0)} available"
    if constraints.recovering:
        return (
            VerdictCode.RECOVERING,
            "is kept for earlier holders, since the server has just started",
        )
    if account in constraints.held_back:
        return VerdictCode.QUEUED, "is kept for an earlier waiter"
    return "", ""


def _why_closed(account: Account, demand: ParsedDemand) -> str:
    if account.closed_by == VerdictCode.MIG_ENABLED:
        if not account.gpu.mig_devices:
            return "is in MIG mode, and has no MIG devices"
        limit = "serve only demands for one device" if demand.allow_mig else "need --allow-mig"
        return f"is divided into MIG devices, which {limit}"
    return {
        VerdictCode.UNHEALTHY: f"is unhealthy ({short_list(c.code for c in account.gpu.health.conditions)})",
        VerdictCode.NO_READING: "cannot be read just now",
        VerdictCode.PROHIBITED: "has the compute mode Prohibited",
    }[VerdictCode(account.closed_by)]


def _could_ever_serve(demand: ParsedDemand, candidate: Candidate, constraints: Constraints) -> bool:
    """If it were empty and well. A lost GPU of unknown size is no reason to wait."""
    account, gpu = candidate.account, candidate.account.gpu
    if not account.is_mig and is_mig_parent(gpu):
        return False
    if (demand.size is None or account.exclusive) and _never_tells(gpu, "processes"):
        return False
    if demand.query.max_utilization_percent is not None and _never_tells(
        gpu, "utilization.gpu_percent"
    ):
        return False
    least = max(demand.size or 0, demand.query.min_free_bytes or 0)
    if (size := constraints.sizes.get(candidate.uuid)) is not None:
        return size >= least
    if account.closed_by == VerdictCode.UNHEALTHY:
        return bool(candidate.uuid) and not least
    return not (least and _never_tells_memory(account))


def _helps_to_hold_back(demand: ParsedDemand, code: str, account: Account) -> bool:
    """Only where the waiter could be let in by others' leaving."""
    if code in (VerdictCode.UNHEALTHY, VerdictCode.PROHIBITED):
        return False
    if demand.query.healthy_only and account.gpu.health.state == HEALTH_STATE_DEGRADED:
        return False
    return code not in (VerdictCode.BUSY, VerdictCode.FILTERED, VerdictCode.USE_UNKNOWN) or bool(
        account.occupant()
    )


def _never_tells_memory(account: Account) -> bool:
    return _never_tells(account.gpu, "mig_devices.memory" if account.is_mig else "memory")


def _never_tells(gpu: Gpu, path: str) -> bool:
    """A missing field stands for those below it too."""
    return any(
        missing.reason in (MISSING_REASON_UNSUPPORTED, MISSING_REASON_DENIED)
        and f"{path}.".startswith(f"{missing.field}.")
        for missing in gpu.missing
    )


def _name(candidate: Candidate) -> str:
    gpu = f"GPU {candidate.account.gpu.index}"
    return f"{candidate.uuid[:12]} on {gpu}" if candidate.account.is_mig else gpu
