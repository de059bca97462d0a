"""What holders are told about their devices: faults, XIDs, overruns and intruders."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc._base.errors import EventCode
from gpustat_svc.agent.conditions import DEVICE_GONE, MIG_ENABLED
from gpustat_svc.agent.leases.account import Account
from gpustat_svc.agent.leases.holder_use import Breach, Jobs
from gpustat_svc.agent.leases.lease_request import LeaseRequest, LeaseState
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.v1.capacity_pb2 import Lease
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Condition, Xid

# Each holder on a device is sent that device's warnings, so their number is limited.
MAX_WARNINGS_PER_DEVICE = 8


class DeviceNews(NamedTuple):
    """The state of all devices at one reading, by UUID."""

    faults: Mapping[str, Sequence[Condition]] = {}
    xids: Mapping[str, Sequence[Xid]] = {}
    warnings: Mapping[str, Sequence[Condition]] = {}

    @classmethod
    def of(cls, ledger: Ledger, outage: Finding, breaches: Iterable[Breach]) -> "DeviceNews":
        shared = [Condition(code=outage.code, message=outage.message)] if outage.code else []
        warnings: defaultdict[str, list[Condition]] = defaultdict(list)
        for breach in sorted(breaches, key=lambda b: -sum(p.used_bytes for p in b.processes)):
            for device in ledger.by_uuid[breach.uuid].devices:
                if len(warnings[device.uuid]) < MAX_WARNINGS_PER_DEVICE:
                    warnings[device.uuid].append(breach.warning)
        return cls(
            {uuid: [*shared, *_faults(account)] for uuid, account in ledger.by_uuid.items()},
            {uuid: list(a.gpu.health.recent_xids) for uuid, a in ledger.by_uuid.items()},
            warnings,
        )

    def xids_on(self, uuids: Sequence[str]) -> list[Xid]:
        return [xid for uuid in uuids for xid in self.xids.get(uuid, ())]

    def grant_of(self, request: LeaseRequest) -> Lease:
        attributed = request.reservation.owner is not None
        lease = Lease(id=request.id, uuids=request.uuids, attributed=attributed)
        lease.generation = request.generation
        for uuid in request.uuids:
            faults = self.faults.get(uuid, [DEVICE_GONE])
            lease.faults.extend(fault for fault in faults if fault not in lease.faults)
            lease.warnings.extend(self.warnings.get(uuid, ()))
        lease.xids.extend(x for x in self.xids_on(request.uuids) if x not in request.earlier_xids)
        return lease


def review_holders(leases: Collection[LeaseRequest], ledger: Ledger, now: int) -> list[Breach]:
    """Mark the idle leases and the intruders in a reading, and return all its breaches."""
    jobs: dict[Account, Jobs] = {}
    breaches: list[Breach] = []
    for request in (request for request in leases if request.state is not LeaseState.RELEASED):
        for use in request.uses:
            if account := ledger.by_uuid.get(use.uuid):
                on_device = jobs.get(account) or jobs.setdefault(account, Jobs(account))
                found = use.review(request.reservation, on_device, now)
                breaches += (breach._replace(lease_id=request.id) for breach in found)
    return breaches


def leased_twice(uuid: str, ledger: Ledger, *, is_new: bool) -> Breach:
    """Return the breach for a leased device that another server has leased out too."""
    warning = Condition(
        code=EventCode.LEASE_INTRUDED,
        message=f"Another server has leased out GPU {ledger.by_uuid[uuid].gpu.index} too.",
        remedy="Move one of the jobs. Do not delete the state directory while a server uses it.",
    )
    return Breach(uuid, warning, (), is_new)


def _faults(account: Account) -> list[Condition]:
    is_divided = not account.is_mig and is_mig_parent(account.gpu)
    return [*account.gpu.health.conditions, *[MIG_ENABLED] * is_divided]
