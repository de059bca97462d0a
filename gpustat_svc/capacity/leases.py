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

from gpustat_svc.capacity.account import Promise
from gpustat_svc.capacity.demand import Need
from gpustat_svc.capacity.fit import Fit, promises_fit
from gpustat_svc.capacity.lease_request import Claim, Line
from gpustat_svc.capacity.ledger import Ledger
from gpustat_svc.capacity.scheduling_pass import Round
from gpustat_svc.errors import RefusalError
from gpustat_svc.text import quoted
from gpustat_svc.v1.capacity_pb2 import Lease, Waiting
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Condition, Snapshot

SHOWN_WAITERS = 20
# The first so many waiters hear once a period. The rest hear less often, the further back they are.
REPORT_PERIOD = 1.0
PROMPTLY_TOLD = 50

_GONE = Condition(code="DEVICE_GONE", message="A device of this lease no longer exists.")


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
        self._held: dict[str, Claim] = {}
        self._queue: dict[str, Claim] = {}
        self._arrivals: dict[str, Claim] = {}  # Neither granted, refused nor queued yet.
        self.call_count = 0
        self.releasing = False  # The latest reading still charged a lease that has been released.
        self._sizes: dict[str, int] = {}
        self._faults: Mapping[str, Sequence[Condition]] = {}
        self._next_report = -math.inf
        self._round: Round | None = None

    @property
    def has_queue(self) -> bool:
        return bool(self._queue or self._arrivals)

    def open(self) -> None:
        """Earlier holders can call from now on, so their grace period begins."""
        self._grace_ends = self._clock() + self._grace

    @contextmanager
    def hold(self, claim: Claim) -> Iterator[Line]:
        """The claim waits, or holds its lease, for as long as this lasts."""
        line = claim.line
        if earlier := self._find(claim.id):
            earlier.line.end("LEASE_TAKEN_OVER", "Another call has reclaimed this lease.")
            claim = earlier
            claim.line, claim.released = line, None
            if claim.uuids:
                self._tell_grant(claim)
        else:
            claim.arrived = self._clock()
            self._arrivals[claim.id] = claim
            self._request_reading()
        self.call_count += 1
        try:
            yield line
        finally:
            self.call_count -= 1
            if claim.line is line and claim.uuids:
                claim.released, self.releasing = self._clock(), True
                self._request_reading()
            elif claim.line is line and self._find(claim.id) is claim:
                self._dismiss(claim)
                self._request_reading()

    def find_fit(self, need: Need) -> Fit:
        """As the latest reading and the queue stand."""
        assert self._round
        return self._round.find_fit(need, Promise(need.size))

    def close(self, reason: RefusalError) -> None:
        """End every call. The queue is emptied, or waiters would get what holders will reclaim."""
        for claim in [*self._arrivals.values(), *self._queue.values(), *self._held.values()]:
            claim.line.end(reason.code, str(reason))
        self._arrivals.clear()
        self._queue.clear()

    def settle(self, ledger: Ledger, header: Snapshot, began: float) -> None:
        """Charge the leases to a reading's accounts, serve the queue, and list who still waits."""
        self._held = {
            id_: claim
            for id_, claim in self._held.items()
            if claim.released is None or claim.released > began
        }
        self.releasing = any(claim.released is not None for claim in self._held.values())
        for claim in self._held.values():
            for uuid in claim.uuids:
                if account := ledger.by_uuid.get(uuid):
                    account.add(claim.promise, uuid)
        for uuid, account in ledger.by_uuid.items():
            if size := account.room_when_empty or self._sizes.get(uuid) or account.usable:
                self._sizes[uuid] = size
        self._note_faults(ledger, header)
        self._round = Round(ledger, self._sizes, recovering=began < self._grace_ends)
        if self.has_queue:
            self._serve(self._round, header, began)
        self._list_waiters(header)

    def _serve(self, this_round: Round, header: Snapshot, began: float) -> None:
        arrivals = [claim for claim in self._arrivals.values() if claim.arrived <= began]
        # While their devices cannot be identified, reclaims wait, and keep any privilege.
        if header.error.code:
            arrivals = [claim for claim in arrivals if not claim.reclaims]
        elif this_round.ledger.may_lack_devices:
            known = this_round.ledger.by_uuid.keys()
            arrivals = [claim for claim in arrivals if known >= set(claim.reclaims)]
        for claim in filter(self._is_privileged, arrivals):
            self._restore(claim, this_round)
        self._serve_queue(this_round, header, began)
        for claim in filterfalse(self._is_privileged, arrivals):
            fit = self._judge(claim, this_round, header)
            if fit and claim.wait:
                self._queue[claim.id] = self._arrivals.pop(claim.id)
                self._tell_place(claim, len(self._queue), fit, began)

    def _serve_queue(self, this_round: Round, header: Snapshot, began: float) -> None:
        if reporting := began >= self._next_report:
            self._next_report = began + REPORT_PERIOD
        position = 1
        for claim in list(self._queue.values()):
            if this_round.all_held_back and not reporting:
                return
            period = REPORT_PERIOD * max(1, position / PROMPTLY_TOLD)
            tell = reporting and began >= claim.told + period
            if tell or this_round.is_open_to(claim.need):
                if not (fit := self._judge(claim, this_round, header)):
                    continue
                if tell:
                    self._tell_place(claim, position, fit, began)
            position += 1

    def _judge(self, claim: Claim, this_round: Round, header: Snapshot) -> Fit | None:
        """Grant it or refuse it. Otherwise it stays, and this is why."""
        fit = this_round.find_fit(claim.need, claim.promise)
        if fit.uuids:
            same = set(fit.uuids) == set(claim.reclaims)  # Then their order must hold too.
            self._grant(claim, claim.reclaims if same else fit.uuids, this_round)
            return None
        if refusal := self._refusal(claim, fit, header):
            self._refuse(claim, *refusal)
            return None
        claim.judged = True
        if claim.wait:
            this_round.hold_back(fit)
        return fit

    def _is_privileged(self, claim: Claim) -> bool:
        return bool(claim.reclaims) and claim.arrived < self._grace_ends

    def _refusal(self, claim: Claim, fit: Fit, header: Snapshot) -> tuple[str, str] | None:
        """Why a claim that does not fit should not stay for the next reading."""
        if error := header.error.code:
            stays = claim.wait and claim.judged
            return None if stays else (error, f"{header.error.message} {header.error.fix}")
        if not fit.possible and not claim.reclaims:
            count = f"The demand may use only {len(fit.verdicts)} of its devices."
            return "NEVER_FITS", f"This node cannot offer {claim.need}. {fit.reasons or count}"
        # A caller who has just released a lease expects to get its memory.
        if claim.wait or (self.releasing and not claim.judged):
            return None
        codes = {verdict.code for verdict in fit.verdicts}
        if claim.reclaims:
            reasons = fit.reasons or "A device of it no longer exists."
            undecided = codes & {"NO_READING", "RECOVERING"}
            return (
                None if undecided else ("LEASE_LOST", f"The lease cannot be had again. {reasons}")
            )
        code = "RECOVERING" if "RECOVERING" in codes else "NO_ROOM"
        return code, f"There is no room for {claim.need}. {fit.reasons}"

    def _restore(self, claim: Claim, this_round: Round) -> None:
        """A reclaim in the grace period is granted even on a device that has fallen ill."""
        for uuid in claim.reclaims:
            account = this_round.ledger.by_uuid.get(uuid) if uuid else None
            if not account or (account.is_mig and len(claim.reclaims) > 1):
                self._refuse(claim, "LEASE_LOST", f"{quoted(uuid)} is no visible device.")
                return
            if not promises_fit(claim.promise, account):
                self._refuse(claim, "LEASE_LOST", f"Other leases leave no room on {uuid}.")
                return
        self._grant(claim, claim.reclaims, this_round)

    def _grant(self, claim: Claim, uuids: Sequence[str], this_round: Round) -> None:
        claim.uuids = tuple(uuids)
        self._dismiss(claim)
        self._held[claim.id] = claim
        this_round.charge(claim.promise, uuids)
        self._tell_grant(claim)

    def _refuse(self, claim: Claim, code: str, message: str) -> None:
        self._dismiss(claim)
        claim.line.end(code, message)

    def _find(self, id_: str) -> Claim | None:
        return self._held.get(id_) or self._queue.get(id_) or self._arrivals.get(id_)

    def _dismiss(self, claim: Claim) -> None:
        self._arrivals.pop(claim.id, None)
        self._queue.pop(claim.id, None)

    def _tell_place(self, claim: Claim, position: int, fit: Fit, now: float) -> None:
        claim.told = now
        claim.line.tell(
            HoldLeaseResponse(waiting=Waiting(position=position, verdicts=fit.verdicts))
        )

    def _tell_grant(self, claim: Claim) -> None:
        lease = Lease(id=claim.id, uuids=claim.uuids, attributed=claim.promise.owner is not None)
        for uuid in claim.uuids:
            lease.faults.extend(f for f in self._faults.get(uuid, [_GONE]) if f not in lease.faults)
        claim.line.tell(HoldLeaseResponse(granted=lease))

    def _note_faults(self, ledger: Ledger, header: Snapshot) -> None:
        if not (self._held or self.has_queue):
            return
        error = header.error
        outage = [Condition(code=error.code, message=error.message)] if error.code else []
        faults = {uuid: [*outage, *a.gpu.health.conditions] for uuid, a in ledger.by_uuid.items()}
        before, self._faults = self._faults, faults
        if faults != before:
            for claim in self._held.values():
                self._tell_grant(claim)

    def _list_waiters(self, header: Snapshot) -> None:
        del header.waiters[:]
        header.waiter_count = len(self._queue)
        for claim in islice(self._queue.values(), SHOWN_WAITERS):
            waiter = header.waiters.add(
                holder=claim.promise.holder,
                gpu_count=claim.need.device_count,
                memory_bytes=claim.need.size,
            )
            waiter.start_time.FromNanoseconds(claim.start_time_ns)
