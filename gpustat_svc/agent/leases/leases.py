"""The held leases, and the queue of requests that wait for one.

Every decision is made on a reading. A request is judged only by a reading that started after it
arrived. A released lease stays charged until a reading that started after the release, because its
holder may have allocated the memory just before, and kept it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import filterfalse, islice
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import Code, EventCode, ServiceError, VerdictCode
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.conditions import DEVICE_GONE
from gpustat_svc.agent.leases.account import Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.fit import Constraints, Fit, fits_beside_leases, reasons
from gpustat_svc.agent.leases.grace import GracePeriod
from gpustat_svc.agent.leases.lease_request import LeaseRequest, ResponseSlot
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.leases.scheduling_pass import SchedulingPass
from gpustat_svc.agent.leases.unleased_use import LeaseHistory
from gpustat_svc.model.findings import as_error
from gpustat_svc.v1.capacity_pb2 import Lease, Waiting
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Condition, Snapshot, Xid

MAX_LISTED_WAITERS = 20
# The first FRONT_OF_QUEUE waiters are sent their position this often. To keep a long queue cheap,
# the period of each later waiter grows with its position.
POSITION_PERIOD_SECONDS = 1.0
FRONT_OF_QUEUE = 50


class LeaseChange(NamedTuple):
    """A lease that was granted, reclaimed or released."""

    code: EventCode
    request: LeaseRequest


class Leases:
    """Grants, queues and refuses lease requests. Times are on the monotonic clock.

    Leases are not stored. For `grace` seconds after a start or a stall, only reclaims of earlier
    leases are granted, so that their holders can get them back.
    """

    def __init__(
        self,
        grace: float,
        request_reading: Callable[[], None],
        clock: Clock,
    ) -> None:
        self.call_count = 0  # The number of open HoldLease calls.
        self.releasing = False  # Some released lease is still charged to its accounts.
        self._request_reading = request_reading
        self._clock = clock
        self.grace = GracePeriod(grace, clock.monotonic, request_reading)
        self._history = LeaseHistory()
        # A request is in one of these three. Each is keyed by lease ID, with the oldest first.
        self._arrivals: dict[str, LeaseRequest] = {}  # Not yet granted, refused or queued.
        self._queue: dict[str, LeaseRequest] = {}
        self._held: dict[str, LeaseRequest] = {}
        # These three are by device UUID. A capacity is kept while its device cannot be read.
        self._capacities: dict[str, int] = {}
        self._faults: Mapping[str, Sequence[Condition]] = {}
        self._xids: Mapping[str, Sequence[Xid]] = {}
        self._changes: list[LeaseChange] = []  # Those of the current call of `apply`.
        self._positions_due_at = -math.inf
        self._pass: SchedulingPass  # The pass of the latest reading. `apply` sets it.

    @property
    def has_queue(self) -> bool:
        return bool(self._queue or self._arrivals)

    def has_call(self, lease_id: str) -> bool:
        """Return whether a lease is held by a call that is still open."""
        return lease_id in self._held and self._held[lease_id].released_at is None

    @contextmanager
    def hold(self, request: LeaseRequest) -> Iterator[ResponseSlot]:
        """Keep a request waiting, and then its lease held, for as long as the block runs."""
        self.grace.check_for_stall()
        responses = request.responses
        if earlier := self._find(request.id):
            # The holder has reconnected before the server noticed that its old call was broken.
            message = "Another call has reclaimed this lease."
            earlier.responses.end(ServiceError(Code.LEASE_TAKEN_OVER, message))
            request = earlier
            request.responses, request.released_at = responses, None
            if request.uuids:
                self._send_grant(request)
        elif request.only_if_held:
            responses.end(ServiceError(Code.LEASE_LOST, "The lease is no longer held."))
        else:
            request.arrived_at = self._clock.monotonic()
            request.start_time_ns = self._clock.time_ns()
            self._arrivals[request.id] = request
            self._request_reading()
        self.call_count += 1
        try:
            yield responses
        finally:
            self.call_count -= 1
            taken_over = request.responses is not responses
            if not taken_over and request.uuids:
                request.released_at, self.releasing = self._clock.monotonic(), True
                self._request_reading()
            elif not taken_over and self._find(request.id) is request:
                self._dequeue(request)
                self._request_reading()

    def find_fit(self, demand: ParsedDemand) -> Fit:
        """Return how a demand would fare behind the whole queue, by the latest reading."""
        return self._pass.find_fit(demand, Reservation(demand.size))

    def close(self, reason: ServiceError) -> None:
        """End every call."""
        for request in [*self._arrivals.values(), *self._queue.values(), *self._held.values()]:
            request.responses.end(reason)
        # Otherwise waiters would be granted memory that its holders will reclaim after the restart.
        self._arrivals.clear()
        self._queue.clear()

    def apply(self, ledger: Ledger, header: Snapshot, started_at: float) -> list[LeaseChange]:
        """Charge the leases to a reading's accounts, serve the queue, and list it in the header."""
        self.grace.check_for_stall()
        self._changes, now = [], self._clock.monotonic()
        for request in list(self._held.values()):
            if request.released_at is not None and request.released_at <= started_at:
                del self._held[request.id]
                self._changes.append(LeaseChange(EventCode.LEASE_RELEASED, request))
                for uuid in ledger.by_uuid.keys() & request.uuids:
                    self._history.note_release(ledger.by_uuid[uuid], now)
        self.releasing = any(request.released_at is not None for request in self._held.values())
        for request in self._held.values():
            for uuid in request.uuids:
                if account := ledger.by_uuid.get(uuid):
                    account.add_lease(request.reservation, uuid)
        for uuid, account in ledger.by_uuid.items():
            if size := account.capacity_bytes or self._capacities.get(uuid) or account.usable_bytes:
                self._capacities[uuid] = size
        header.recovering = started_at < self.grace.ends_at
        # A grant in this pass changes no process, so the result holds for the whole pass.
        unleased_use = cache(partial(self._history.unleased_use, now=now))
        constraints = Constraints(header.recovering, self._capacities, unleased_use)
        self._pass = SchedulingPass(ledger, constraints)
        if self._held or self.has_queue:
            self._update_faults(ledger, header.error)
        if self.has_queue:
            self._serve(header.error, started_at)
        self._list_waiters(header)
        return self._changes

    def _serve(self, outage: Finding, now: float) -> None:
        """Serve the reclaims of the grace period, then the queue, and then the other arrivals."""
        arrivals = [request for request in self._arrivals.values() if request.arrived_at <= now]
        # A reclaim whose devices cannot be identified yet is left for a later reading.
        if outage.code:
            arrivals = [request for request in arrivals if not request.reclaims]
        elif self._pass.ledger.may_lack_devices:
            known = self._pass.ledger.by_uuid.keys()
            arrivals = [request for request in arrivals if known >= set(request.reclaims)]
        for request in filter(self._is_reclaim_in_grace, arrivals):
            self._restore(request)
        self._serve_queue(outage, now)
        for request in filterfalse(self._is_reclaim_in_grace, arrivals):
            if (fit := self._try_to_place(request, outage)) and request.wait:
                self._queue[request.id] = self._arrivals.pop(request.id)
                self._send_position(request, len(self._queue), fit, now)

    def _serve_queue(self, outage: Finding, now: float) -> None:
        if positions_due := now >= self._positions_due_at:
            self._positions_due_at = now + POSITION_PERIOD_SECONDS
        position = 1
        for request in list(self._queue.values()):
            if not self._pass.open_accounts and not positions_due:
                return
            period = POSITION_PERIOD_SECONDS * max(1, position / FRONT_OF_QUEUE)
            send_position = positions_due and now >= request.position_sent_at + period
            if send_position or self._pass.has_open_candidate(request.demand):
                if not (fit := self._try_to_place(request, outage)):
                    continue
                if send_position:
                    self._send_position(request, position, fit, now)
            position += 1

    def _try_to_place(self, request: LeaseRequest, outage: Finding) -> Fit | None:
        """Grant or refuse a request and return None, or return the reasons why it must wait."""
        fit = self._pass.find_fit(request.demand, request.reservation)
        if fit.uuids:
            # A reclaim keeps the order of its devices, because that sets its CUDA ordinals.
            is_same = set(fit.uuids) == set(request.reclaims)
            self._grant(request, request.reclaims if is_same else fit.uuids)
        elif error := self._refusal(request, fit, outage):
            self._refuse(request, error)
        else:
            request.tried = True
            if request.wait:
                self._pass.hold_back(fit)
            return fit
        return None

    def _is_reclaim_in_grace(self, request: LeaseRequest) -> bool:
        return bool(request.reclaims) and request.arrived_at < self.grace.ends_at

    def _refusal(self, request: LeaseRequest, fit: Fit, outage: Finding) -> ServiceError | None:
        """Return the error for a request that does not fit, or None to try it again later."""
        if outage.code:  # Those who are already queued keep their places through an outage.
            return None if request.wait and request.tried else as_error(outage)
        if fit.possible_count < request.demand.device_count and not request.reclaims:
            count = f"It has {fit.possible_count} that the demand could ever use."
            message = f"This node cannot offer {request.demand}. {count} {reasons(fit.hopeless)}"
            return ServiceError(Code.NEVER_FITS, message.strip())
        # A caller who has just released a lease expects its memory back, and so gets a second try.
        if request.wait or (self.releasing and not request.tried):
            return None
        codes = {verdict.code for verdict in fit.verdicts}
        if not request.reclaims:
            code = Code.RECOVERING if VerdictCode.RECOVERING in codes else Code.NO_ROOM
            return ServiceError(
                code, f"There is no room for {request.demand}. {reasons(fit.verdicts)}"
            )
        if codes & {VerdictCode.NO_READING, VerdictCode.RECOVERING}:
            return None
        why = reasons(fit.verdicts) or "One of its devices no longer exists."
        return ServiceError(Code.LEASE_LOST, f"The lease cannot be reclaimed. {why}")

    def _restore(self, request: LeaseRequest) -> None:
        """Grant a reclaim of the grace period, even on an unhealthy device, unless it cannot be."""
        for uuid in request.reclaims:
            account = self._pass.ledger.by_uuid.get(uuid) if uuid else None
            if not account or (account.is_mig and len(request.reclaims) > 1):
                message = f"{quoted(uuid)} is not a visible device."
            elif not fits_beside_leases(request.reservation, account):
                message = f"Other leases leave no room on {uuid}."
            else:
                continue
            return self._refuse(request, ServiceError(Code.LEASE_LOST, message))
        return self._grant(request, request.reclaims)

    def _grant(self, request: LeaseRequest, uuids: Sequence[str]) -> None:
        request.uuids, request.granted_at = tuple(uuids), self._clock.monotonic()
        request.earlier_xids = self._xids_on(uuids)
        code = EventCode.LEASE_RECLAIMED if request.reclaims else EventCode.LEASE_GRANTED
        self._changes.append(LeaseChange(code, request))
        self._dequeue(request)
        self._held[request.id] = request
        request.reservation.start_time = Timestamp()
        request.reservation.start_time.FromNanoseconds(self._clock.time_ns())
        for account in map(self._pass.ledger.by_uuid.__getitem__, uuids):
            self._history.note_grant(account, request.granted_at, is_reclaim=bool(request.reclaims))
        self._pass.add_lease(request.reservation, uuids)
        self._send_grant(request)

    def _refuse(self, request: LeaseRequest, error: ServiceError) -> None:
        self._dequeue(request)
        request.responses.end(error)

    def _find(self, lease_id: str) -> LeaseRequest | None:
        return self._held.get(lease_id) or self._queue.get(lease_id) or self._arrivals.get(lease_id)

    def _dequeue(self, request: LeaseRequest) -> None:
        self._arrivals.pop(request.id, None)
        self._queue.pop(request.id, None)

    def _send_position(self, request: LeaseRequest, position: int, fit: Fit, now: float) -> None:
        request.position_sent_at = now
        waiting = Waiting(position=position, verdicts=fit.verdicts)
        request.responses.put(HoldLeaseResponse(waiting=waiting))

    def _send_grant(self, request: LeaseRequest) -> None:
        attributed = request.reservation.owner is not None
        lease = Lease(id=request.id, uuids=request.uuids, attributed=attributed)
        for uuid in request.uuids:
            faults = self._faults.get(uuid, [DEVICE_GONE])
            lease.faults.extend(fault for fault in faults if fault not in lease.faults)
        lease.xids.extend(x for x in self._xids_on(request.uuids) if x not in request.earlier_xids)
        request.responses.put(HoldLeaseResponse(granted=lease))

    def _xids_on(self, uuids: Sequence[str]) -> list[Xid]:
        return [xid for uuid in uuids for xid in self._xids.get(uuid, ())]

    def _update_faults(self, ledger: Ledger, outage: Finding) -> None:
        """Record each device's faults and XIDs, and send the grants again if any have changed."""
        shared = [Condition(code=outage.code, message=outage.message)] if outage.code else []
        faults = {uuid: [*shared, *a.gpu.health.conditions] for uuid, a in ledger.by_uuid.items()}
        xids = {uuid: list(a.gpu.health.recent_xids) for uuid, a in ledger.by_uuid.items()}
        before, self._faults, self._xids = (self._faults, self._xids), faults, xids
        if (faults, xids) != before:
            for request in self._held.values():
                self._send_grant(request)

    def _list_waiters(self, header: Snapshot) -> None:
        del header.waiters[:]
        header.waiter_count = len(self._queue)
        for request in islice(self._queue.values(), MAX_LISTED_WAITERS):
            holder, (size, count, *_rest) = request.reservation.holder, request.demand
            waiter = header.waiters.add(holder=holder, gpu_count=count, memory_bytes=size)
            waiter.start_time.FromNanoseconds(request.start_time_ns)
