"""One HoldLease call: its checked request, and the responses that go back to its caller."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from gpustat_svc._base.errors import ServiceError, bad_request
from gpustat_svc.agent.leases.account import Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand, parse_demand
from gpustat_svc.agent.leases.holder_use import HolderUse
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.tenants.attribution.owners import owners_of
from gpustat_svc.v1.gpu_stats_pb2 import (
    OWNER_SOURCE_UNSPECIFIED,
    HoldLeaseRequest,
    HoldLeaseResponse,
)
from gpustat_svc.v1.snapshot_pb2 import Workload, Xid

# Names go into every snapshot, so they are limited, to the length of Kubernetes' longest names.
MAX_NAME_LENGTH = 253
ANONYMOUS = "anonymous"
MAX_LINGER_SECONDS = 3600
MAX_GENERATION = 2**62  # This leaves room to count on in an int64.


class ResponseSlot:
    """Holds the next response of one call. A newer one replaces it, and none is sent twice."""

    def __init__(self) -> None:
        self._latest = self._sent = b""
        self._end_reason: ServiceError | None = None
        self._changed = asyncio.Event()

    async def next(self) -> bytes:
        """Wait for a serialized HoldLeaseResponse. Raises ServiceError once the call has ended."""
        while not self._end_reason and self._latest == self._sent:
            self._changed.clear()
            await self._changed.wait()
        if self._end_reason:
            # Many calls can share one reason, whose traceback would grow if it were raised itself.
            raise ServiceError(self._end_reason.code, str(self._end_reason))
        self._sent = self._latest
        return self._sent

    def put(self, response: HoldLeaseResponse) -> None:
        if (serialized := response.SerializeToString()) != self._latest:
            self._latest = serialized
            self._changed.set()

    def end(self, reason: ServiceError) -> None:
        self._end_reason = reason
        self._changed.set()


class LeaseState(Enum):
    """Where a request stands. It may skip states, and before HELD be refused or withdrawn.

    ARRIVED ──► RETRYING ──► QUEUED ◄──► CONFIRMING ──► HELD ◄──► LINGERING ──► RELEASED
    """

    ARRIVED = auto()  # No reading has judged it yet.
    RETRYING = auto()  # It is not in the queue, but the next reading judges it again.
    QUEUED = auto()
    CONFIRMING = auto()  # It is in the queue and seems to fit, so its devices are sampled again.
    HELD = auto()
    LINGERING = auto()  # Its call has ended, and it waits for a reclaim.
    # It is over, but until its devices have been sampled, it is charged and can be reclaimed.
    RELEASED = auto()


@dataclass(eq=False)
class LeaseRequest:
    """What one HoldLease call asks for, and its state. Times in `*_at` are monotonic."""

    demand: ParsedDemand
    reservation: Reservation
    wait: bool = False
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    reclaims: tuple[str, ...] = ()  # For a reclaim, the UUIDs of the devices that the lease had.
    only_if_held: bool = False
    generation: int = 1  # It is 0 for a reclaim that is yet to get a new one.
    take_over: bool = False
    # It is a take-over of a lease that the server does not know, and that no holder has reclaimed.
    is_in_doubt: bool = False
    owner_source: int = OWNER_SOURCE_UNSPECIFIED
    linger: float = 0.0
    linger_timer: asyncio.TimerHandle | None = None
    is_last_call: bool = False  # Its holder has called only to end its lingering.
    has_run_out: bool = False  # Nobody reclaimed it while it lingered.
    awaits_owner: bool = False  # The lookup of its owner has not ended.
    state: LeaseState = LeaseState.ARRIVED
    state_since: float = 0.0
    uuids: tuple[str, ...] = ()  # Once it is granted, the UUIDs of its devices.
    gpu_uuids: tuple[str, ...] = ()  # For each of those, the GPU that it is or is part of.
    uses: Sequence[HolderUse] = ()
    to_confirm: frozenset[str] = frozenset()  # The GPUs on which it has seemed to fit.
    lock_keys: frozenset[int] = frozenset()  # The devices that it keeps from other servers.
    responses: ResponseSlot = field(default_factory=ResponseSlot)
    start_time_ns: int = 0
    arrived_at: float = 0.0
    position_sent_at: float = 0.0
    granted_at: float = 0.0
    # The XIDs that its GPUs had at the grant. They were some earlier user's.
    earlier_xids: Sequence[Xid] = ()

    def enter(self, state: LeaseState, now: float) -> None:
        if state is not self.state:
            self.state, self.state_since, self.to_confirm = state, now, frozenset()
            self.lock_keys = self.lock_keys if self.uuids or self.reclaims else frozenset()
            self.reservation.linger_end_time = None
            if self.linger_timer:
                self.linger_timer.cancel()

    def take_owner(self, reclaim: "LeaseRequest") -> None:
        """Give the lease the owner of a reclaim, if that is known and has as good a source."""
        own, other = self.reservation, reclaim.reservation
        if not other.owner or reclaim.owner_source > self.owner_source:
            return
        self.owner_source = reclaim.owner_source
        if other.owner != own.owner:
            own.owner, own.workload, own.uid = other.owner, other.workload, other.uid
            for use in self.uses:
                use.accepted_pids = None


def parse_lease_request(request: HoldLeaseRequest) -> LeaseRequest:
    """Return a checked request. An owning process is verified later, because that needs /proc."""
    demand = parse_demand(request.demand)
    reservation = Reservation(demand.size, _checked_name(request.holder, "holder") or ANONYMOUS)
    if request.HasField("process") and request.process.pid <= 0:
        raise bad_request(f"process.pid is {request.process.pid}; it must be above zero.")
    if request.HasField("workload"):
        reservation.workload = _checked_workload(request.workload)
        reservation.owner = owners_of(reservation.workload)[0]
    if not 0 <= (linger := request.linger.ToNanoseconds() / 1e9) <= MAX_LINGER_SECONDS:
        raise bad_request(f"linger is {linger:.10g}s; it must be from 0s to {MAX_LINGER_SECONDS}s.")
    if not request.HasField("reclaim"):
        for name in ("only_if_held", "take_over"):
            if getattr(request, name):
                raise bad_request(f"{name} needs reclaim.")
        return LeaseRequest(
            demand, reservation, request.wait, linger=linger, owner_source=request.owner_source
        )
    if not 0 <= (generation := request.reclaim.generation) <= MAX_GENERATION:
        raise bad_request(f"reclaim.generation is {generation}, which no lease has had.")
    lease_id, uuids = _checked_name(request.reclaim.id, "reclaim.id"), tuple(request.reclaim.uuids)
    if not lease_id or not len(uuids) == len(set(uuids)) == demand.device_count:
        raise bad_request("reclaim needs the lease's id, and as many UUIDs as demand.gpu_count.")
    demand = demand._replace(query=Query(devices=uuids), allow_mig=uuids[0].startswith("MIG-"))
    return LeaseRequest(
        demand,
        reservation,
        id=lease_id,
        reclaims=uuids,
        only_if_held=request.only_if_held,
        generation=0 if request.take_over else generation,
        take_over=request.take_over,
        is_in_doubt=request.take_over,
        owner_source=request.owner_source,
        linger=linger,
    )


def _checked_workload(given: Workload) -> Workload:
    # The message is rebuilt, so that a request's unknown fields do not get into snapshots.
    fields = {f.name: _checked_name(value, f"workload.{f.name}") for f, value in given.ListFields()}
    workload = Workload(**fields)
    if bool(workload.pod_namespace) != bool(workload.pod_name) or not fields:
        raise bad_request("workload needs a pod_uid, pod_namespace with pod_name, or slurm_job_id.")
    return workload


def _checked_name(text: str, name: str) -> str:
    if len(text) > MAX_NAME_LENGTH:
        raise bad_request(f"{name} has {len(text)} characters; the limit is {MAX_NAME_LENGTH}.")
    return text
