"""The reasons to refuse the reclaim of a lease that the server does not know, as after a restart.

Used memory may be the lease's own job's, so it counts only if it is known to be somebody else's.
"""

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc._base.text import format_mib, quoted
from gpustat_svc.agent.leases.account import Account
from gpustat_svc.agent.leases.fit import fits_beside_leases
from gpustat_svc.agent.leases.holder_use import Jobs
from gpustat_svc.agent.leases.lease_request import LeaseRequest
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.v1.gpu_stats_pb2 import OWNER_SOURCE_DEFAULT
from gpustat_svc.v1.snapshot_pb2 import Process


def lease_lost(reason: str) -> ServiceError:
    return ServiceError(Code.LEASE_LOST, f"The lease cannot be reclaimed. {reason}")


def missing_device(request: LeaseRequest, ledger: Ledger) -> str:
    """Return a sentence about a device that the lease cannot have had here, or ""."""
    for uuid in request.reclaims:
        account = ledger.by_uuid.get(uuid) if uuid else None
        if not account or (account.is_mig and len(request.reclaims) > 1):
            causes = "The lease is from another node, or the device is gone or hidden."
            return f"This server has no device {quoted(uuid)}. {causes}"
    return ""


def obstacle_to_holder(request: LeaseRequest, ledger: Ledger) -> str:
    """Return why a holder cannot have its lease back in the grace period, or ""."""
    if missing := missing_device(request, ledger):
        return missing
    for uuid in request.reclaims:
        if not fits_beside_leases(request.reservation, ledger.by_uuid[uuid]):
            return f"Other leases leave no room on {uuid}."
    return ""


def obstacle_to_take_over(request: LeaseRequest, ledger: Ledger) -> str:
    """Return why a lease that may have ended long ago cannot be taken over, or ""."""
    if not request.linger:
        return "It has no holder and no linger, so it has ended."
    obstacles = (_obstacle_on(uuid, request, ledger.by_uuid[uuid]) for uuid in request.reclaims)
    return obstacle_to_holder(request, ledger) or next(filter(None, obstacles), "")


def awaits_lookup(request: LeaseRequest, ledger: Ledger) -> bool:
    """Return whether a lookup may yet show whose job is on the devices of a reclaim."""
    accounts = filter(None, map(ledger.by_uuid.get, request.reclaims))
    attributions = (a.attribution_of(process) for a in accounts for process in a.processes)
    return request.awaits_owner or any(found.is_pending for found in attributions)


def _obstacle_on(uuid: str, request: LeaseRequest, account: Account) -> str:
    size, own_owner = request.reservation.size, request.reservation.owner
    other_owners = {lease.owner for lease in account.leases} - {own_owner}
    unleased = [p for p in account.processes if other_owners.isdisjoint(account.owners_of(p))]
    strangers = _strangers(unleased, request, account)
    may_be_running = any(account.is_job(p) for p in unleased if p not in strangers)
    may_be_hidden = not account.processes and not account.is_unused
    if account.closed_by and not (may_be_running or may_be_hidden):
        return f"{uuid} can take no work ({account.closed_by}), and the lease has no job there."
    if size is None or account.exclusive:
        is_in_use = any(map(account.is_job, strangers))
        return f"Somebody else's job is on {uuid}." if is_in_use else ""
    taken = account.leased_bytes + account.host_bytes + sum(p.used_bytes for p in strangers)
    for lease in (lease for lease in account.leases if lease.owner in other_owners):
        taken += max(0, (account.use_of(lease) or 0) - (lease.size or 0))
    if account.usable_bytes is not None and taken + size > account.usable_bytes:
        return f"Others have {format_mib(taken)} of {uuid}, which leaves too little."
    return ""


def _strangers(processes: list[Process], request: LeaseRequest, account: Account) -> list[Process]:
    """Return those of some processes that cannot be the job of a lease."""
    lease = request.reservation
    own, others = Jobs(account).split(lease)
    if request.owner_source == OWNER_SOURCE_DEFAULT:
        others = []  # The job was started by an earlier holder, so it is not this caller's child.
    too_large = [p for p in processes if lease.size and p.used_bytes > lease.size and p not in own]
    return [process for process in processes if process in others or process in too_large]
