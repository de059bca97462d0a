"""One HoldLease call: what it asks for, and the line to its caller."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from gpustat_svc.capacity.account import Reservation
from gpustat_svc.capacity.demand import ParsedDemand, parse_demand
from gpustat_svc.errors import Code, ServiceError, bad_request
from gpustat_svc.sharing.attribution.owners import owners_of
from gpustat_svc.telemetry.query import Query
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Workload

# These go into every snapshot. It is the length of Kubernetes' longest names.
MAX_NAME_LENGTH = 253
ANONYMOUS = "anonymous"


class ResponseSlot:
    """Holds the latest news that the caller has not had. The same news is not sent twice."""

    def __init__(self) -> None:
        self._latest = self._sent = b""
        self._ending: ServiceError | None = None
        self._news = asyncio.Event()

    async def next(self) -> bytes:
        """A serialized HoldLeaseResponse. Raises ServiceError once the line is ended."""
        while not self._ending and self._latest == self._sent:
            self._news.clear()
            await self._news.wait()
        if self._ending:
            raise self._ending
        self._sent = self._latest
        return self._sent

    def tell(self, response: HoldLeaseResponse) -> None:
        if (news := response.SerializeToString()) != self._latest:
            self._latest = news
            self._news.set()

    def end(self, code: Code, message: str) -> None:
        self._ending = ServiceError(code, message)
        self._news.set()


@dataclass(eq=False)
class LeaseRequest:
    """Times are on the monotonic clock, but for `start_time_ns`."""

    demand: ParsedDemand
    reservation: Reservation
    wait: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    reclaims: tuple[str, ...] = ()  # The devices that it had before.
    uuids: tuple[str, ...] = ()  # The devices that it has.
    responses: ResponseSlot = field(default_factory=ResponseSlot)
    arrived: float = 0.0
    start_time_ns: int = field(default_factory=time.time_ns)
    judged: bool = False  # At least once.
    told: float = 0.0  # When it last heard of its place in the queue.
    released: float | None = None


def parse_lease_request(request: HoldLeaseRequest) -> LeaseRequest:
    """A process that is named as the owner has yet to be verified."""
    demand = parse_demand(request.demand)
    reservation = Reservation(demand.size, _short(request.holder, "holder") or ANONYMOUS)
    if request.HasField("process") and request.process.pid <= 0:
        raise bad_request(f"process.pid is {request.process.pid}; it must be above zero.")
    if request.HasField("workload"):
        reservation.workload = _workload(request.workload)
        reservation.owner = owners_of(reservation.workload)[0]
    if not request.HasField("reclaim"):
        return LeaseRequest(demand, reservation, request.wait)
    lease_id, uuids = _short(request.reclaim.id, "reclaim.id"), tuple(request.reclaim.uuids)
    if not lease_id or not len(uuids) == len(set(uuids)) == demand.device_count:
        raise bad_request("reclaim needs the lease's id, and as many UUIDs as demand.gpu_count.")
    demand = demand._replace(query=Query(devices=uuids), allow_mig=uuids[0].startswith("MIG-"))
    return LeaseRequest(demand, reservation, id=lease_id, reclaims=uuids)


def _workload(given: Workload) -> Workload:
    # Built anew, so that no unknown field of a request finds its way into snapshots.
    fields = {f.name: _short(value, f"workload.{f.name}") for f, value in given.ListFields()}
    workload = Workload(**fields)
    if bool(workload.pod_namespace) != bool(workload.pod_name) or not fields:
        raise bad_request("workload needs a pod_uid, pod_namespace with pod_name, or slurm_job_id.")
    return workload


def _short(text: str, name: str) -> str:
    if len(text) > MAX_NAME_LENGTH:
        raise bad_request(f"{name} has {len(text)} characters; the limit is {MAX_NAME_LENGTH}.")
    return text
