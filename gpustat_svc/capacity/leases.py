"""The holders of leases, and the queue for them.

Nothing is decided between readings. A claim is judged by a reading that began after it arrived,
and a released lease stays charged until one that began after the release: its holder may have
taken the memory just before it let go.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import filterfalse, islice

from gpustat_svc.capacity.account import Reservation
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.fit import Fit, reservations_fit
from gpustat_svc.capacity.lease_request import LeaseRequest, ResponseSlot
from gpustat_svc.capacity.ledger import Ledger
from gpustat_svc.capacity.scheduling_pass import SchedulingPass
from gpustat_svc.errors import Code, ConditionCode, ServiceError, VerdictCode
from gpustat_svc.text import quoted
from gpustat_svc.v1.capacity_pb2 import Lease, Waiting
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Condition, Snapshot

SHOWN_WAITERS = 20
# The first so many waiters hear once a period. The rest hear less often, the further back they are.
REPORT_PERIOD = 1.0
PROMPTLY_TOLD = 50

_GONE = Condition(
    code=ConditionCode.DEVICE_GONE, message="A device of this lease no longer exists."
)


class Leases:
    """Times are on the monotonic clock."""

    def __init__(
        self,
        grace: float,
        request_reading: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._request_reading = request_reading
        self._clock = clock
        self._grace = grace
        self._grace_ends = math.inf
        # By id, oldest first.
        self._held: dict[str, LeaseRequest] = {}
        self._queue: dict[str, LeaseRequest] = {}
        self._arrivals: dict[str, LeaseRequest] = {}  # Neither granted, refused nor queued yet.
        self.call_count = 0
        self.releasing = False  # The latest reading still charged a lease that has been released.
        self._sizes: dict[str, int] = {}
        self._faults: Mapping[str, Sequence[Condition]] = {}
        self._next_report = -math.inf
        self._scheduling: SchedulingPass | None = None

    @property
    def has_queue(self) -> bool:
        return bool(self._queue or self._arrivals)

    def start_grace_period(self) -> None:
        """Earlier holders can call from now on, so their grace period begins."""
        self._grace_ends = self._clock() + self._grace

    @contextmanager
    def hold(self, request: LeaseRequest) -> Iterator[ResponseSlot]:
        """The claim waits, or holds its lease, for as long as this lasts."""
        responses = request.responses
        if earlier := self._find(request.id):
            earlier.responses.end(Code.LEASE_TAKEN_OVER, "Another call has reclaimed this lease.")
            request = earlier
            request.responses, request.released = responses, None
            if request.uuids:
                self._tell_grant(request)
        else:
            request.arrived = self._clock()
            self._arrivals[request.id] = request
            self._request_reading()
        self.call_count += 1
        try:
            yield responses
        finally:
            self.call_count -= 1
            if request.responses is responses and request.uuids:
                request.released, self.releasing = self._clock(), True
                self._request_reading()
            elif request.responses is responses and self._find(request.id) is request:
                self._dismiss(request)
                self._request_reading()

    def find_fit(self, demand: ParsedDemand) -> Fit:
        """As the latest reading and the queue stand."""
        assert self._scheduling
        return self._scheduling.find_fit(demand, Reservation(demand.size))

    def close(self, reason: ServiceError) -> None:
        """End every call. The queue is emptied, or waiters would get what holders will reclaim."""
        for request in [*self._arrivals.values(), *self._queue.values(), *self._held.values()]:
            request.responses.end(reason.code, str(reason))
        self._arrivals.clear()
        self._queue.clear()

    def apply(self, ledger: Ledger, header: Snapshot, began: float) -> None:
        """Charge the leases to a reading's accounts, serve the queue, and list who still waits."""
        self._held = {
            id_: request
            for id_, request in self._held.items()
            if request.released is None or request.released > began
        }
        self.releasing = any(request.released is not None for request in self._held.values())
        for request in self._held.values():
            for uuid in request.uuids:
                if account := ledger.by_uuid.get(uuid):
                    account.add(request.reservation, uuid)
        for uuid, account in ledger.by_uuid.items():
            if size := account.room_when_empty or self._sizes.get(uuid) or account.usable:
                self._sizes[uuid] = size
        self._note_faults(ledger, header)
        self._scheduling = SchedulingPass(ledger, self._sizes, recovering=began < self._grace_ends)
        if self.has_queue:
            self._serve(self._scheduling, header, began)
        self._list_waiters(header)

    def _serve(self, scheduling: SchedulingPass, header: Snapshot, began: float) -> None:
        arrivals = [request for request in self._arrivals.values() if request.arrived <= began]
        # While their devices cannot be identified, reclaims wait, and keep any privilege.
        if header.error.code:
            arrivals = [request for request in arrivals if not request.reclaims]
        elif scheduling.ledger.may_lack_devices:
            known = scheduling.ledger.by_uuid.keys()
            arrivals = [request for request in arrivals if known >= set(request.reclaims)]
        for request in filter(self._is_privileged, arrivals):
            self._restore(request, scheduling)
        self._serve_queue(scheduling, header, began)
        for request in filterfalse(self._is_privileged, arrivals):
            fit = self._judge(request, scheduling, header)
            if fit and request.wait:
                self._queue[request.id] = self._arrivals.pop(request.id)
                self._tell_place(request, len(self._queue), fit, began)

    def _serve_queue(self, scheduling: SchedulingPass, header: Snapshot, began: float) -> None:
        if reporting := began >= self._next_report:
            self._next_report = began + REPORT_PERIOD
        position = 1
        for request in list(self._queue.values()):
            if scheduling.all_held_back and not reporting:
                return
            period = REPORT_PERIOD * max(1, position / PROMPTLY_TOLD)
            tell = reporting and began >= request.told + period
            if tell or scheduling.is_open_to(request.demand):
                if not (fit := self._judge(request, scheduling, header)):
                    continue
                if tell:
                    self._tell_place(request, position, fit, began)
            position += 1

    def _judge(
        self, request: LeaseRequest, scheduling: SchedulingPass, header: Snapshot
    ) -> Fit | None:
        """Grant it or refuse it. Otherwise it stays, and this is why."""
        fit = scheduling.find_fit(request.demand, request.reservation)
        if fit.uuids:
            same = set(fit.uuids) == set(request.reclaims)  # Then their order must hold too.
            self._grant(request, request.reclaims if same else fit.uuids, scheduling)
            return None
        if refusal := self._refusal(request, fit, header):
            self._refuse(request, *refusal)
            return None
        request.judged = True
        if request.wait:
            scheduling.hold_back(fit)
        return fit

    def _is_privileged(self, request: LeaseRequest) -> bool:
        return bool(request.reclaims) and request.arrived < self._grace_ends

    def _refusal(
        self, request: LeaseRequest, fit: Fit, header: Snapshot
    ) -> tuple[Code, str] | None:
        """Why a claim that does not fit should not stay for the next reading."""
        if error := header.error.code:
            stays = request.wait and request.judged
            return None if stays else (Code(error), f"{header.error.message} {header.error.fix}")
        if not fit.possible and not request.reclaims:
            count = f"The demand may use only {len(fit.verdicts)} of its devices."
            return (
                Code.NEVER_FITS,
                f"This node cannot offer {request.demand}. {fit.reasons or count}",
            )
        # A caller who has just released a lease expects to get its memory.
        if request.wait or (self.releasing and not request.judged):
            return None
        codes = {verdict.code for verdict in fit.verdicts}
        if request.reclaims:
            reasons = fit.reasons or "A device of it no longer exists."
            undecided = codes & {VerdictCode.NO_READING, VerdictCode.RECOVERING}
            return (
                None
                if undecided
                else (Code.LEASE_LOST, f"The lease cannot be had again. {reasons}")
            )
        code = Code.RECOVERING if VerdictCode.RECOVERING in codes else Code.NO_ROOM
        return code, f"There is no room for {request.demand}. {fit.reasons}"

    def _restore(self, request: LeaseRequest, scheduling: SchedulingPass) -> None:
        """A reclaim in the grace period is granted even on a device that has fallen ill."""
        for uuid in request.reclaims:
            account = scheduling.ledger.by_uuid.get(uuid) if uuid else None
            if not account or (account.is_mig and len(request.reclaims) > 1):
                self._refuse(request, Code.LEASE_LOST, f"{quoted(uuid)} is no visible device.")
                return
            if not reservations_fit(request.reservation, account):
                self._refuse(request, Code.LEASE_LOST, f"Other leases leave no room on {uuid}.")
                return
        self._grant(request, request.reclaims, scheduling)

    def _grant(
        self, request: LeaseRequest, uuids: Sequence[str], scheduling: SchedulingPass
    ) -> None:
        request.uuids = tuple(uuids)
        self._dismiss(request)
        self._held[request.id] = request
        scheduling.charge(request.reservation, uuids)
        self._tell_grant(request)

    def _refuse(self, request: LeaseRequest, code: Code, message: str) -> None:
        self._dismiss(request)
        request.responses.end(code, message)

    def _find(self, id_: str) -> LeaseRequest | None:
        return self._held.get(id_) or self._queue.get(id_) or self._arrivals.get(id_)

    def _dismiss(self, request: LeaseRequest) -> None:
        self._arrivals.pop(request.id, None)
        self._queue.pop(request.id, None)

    def _tell_place(self, request: LeaseRequest, position: int, fit: Fit, now: float) -> None:
        request.told = now
        request.responses.tell(
            HoldLeaseResponse(waiting=Waiting(position=position, verdicts=fit.verdicts))
        )

    def _tell_grant(self, request: LeaseRequest) -> None:
        lease = Lease(
            id=request.id, uuids=request.uuids, attributed=request.reservation.owner is not None
        )
        for uuid in request.uuids:
            lease.faults.extend(f for f in self._faults.get(uuid, [_GONE]) if f not in lease.faults)
        request.responses.tell(HoldLeaseResponse(granted=lease))

    def _note_faults(self, ledger: Ledger, header: Snapshot) -> None:
        if not (self._held or self.has_queue):
            return
        error = header.error
        outage = [Condition(code=error.code, message=error.message)] if error.code else []
        faults = {uuid: [*outage, *a.gpu.health.conditions] for uuid, a in ledger.by_uuid.items()}
        before, self._faults = self._faults, faults
        if faults != before:
            for request in self._held.values():
                self._tell_grant(request)

    def _list_waiters(self, header: Snapshot) -> None:
        del header.waiters[:]
        header.waiter_count = len(self._queue)
        for request in islice(self._queue.values(), SHOWN_WAITERS):
            waiter = header.waiters.add(
                holder=request.reservation.holder,
                gpu_count=request.demand.device_count,
                memory_bytes=request.demand.size,
            )
            waiter.start_time.FromNanoseconds(request.start_time_ns)
