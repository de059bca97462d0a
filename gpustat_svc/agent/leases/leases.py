"""The queue of requests for leases, and the decisions on them.

Every decision is made on samples that are newer than its cause. A request is granted only by a
reading that sampled all that its fit depends on, and that began after it arrived and after the room
was freed. A waiter that seems to fit in any other reading has its devices sampled again first.

A released lease stays charged until its devices have been sampled, because its holder may have
allocated the memory just before, and kept it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, filterfalse
from typing import NamedTuple

from gpustat_svc._base.errors import Code, EventCode, ServiceError, VerdictCode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.leases import other_servers, reclaims
from gpustat_svc.agent.leases.account import Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.fit import Constraints, Fit, reasons
from gpustat_svc.agent.leases.grace import GracePeriod
from gpustat_svc.agent.leases.granted import GrantedLeases
from gpustat_svc.agent.leases.holder_use import Breach
from gpustat_svc.agent.leases.lease_request import LeaseRequest, LeaseState, ResponseSlot
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.leases.other_servers import OtherServers
from gpustat_svc.agent.leases.scheduling_pass import SchedulingPass
from gpustat_svc.agent.leases.unleased_use import LeaseHistory
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.store.locks import DirectoryLocks
from gpustat_svc.model.findings import as_error
from gpustat_svc.v1.capacity_pb2 import Verdict, Waiting
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Snapshot

MAX_LISTED_WAITERS = 20
# The first FRONT_OF_QUEUE waiters are sent their position this often. To keep a long queue cheap,
# the period of each later waiter grows with its position.
POSITION_PERIOD_SECONDS = 1.0
FRONT_OF_QUEUE = 50
_IN_FORCE = (LeaseState.HELD, LeaseState.LINGERING)
_IN_QUEUE = (LeaseState.QUEUED, LeaseState.CONFIRMING)


class LeaseChange(NamedTuple):
    """A lease that was granted, reclaimed or released."""

    code: EventCode
    request: LeaseRequest


class Leases:
    """Grants, queues and refuses lease requests. Times are on the monotonic clock.

    Leases are not stored. For `grace` seconds after a start or a stall, only reclaims of earlier
    leases are granted, so that their holders can get them back. `request_samples` asks for a
    reading of all that a fit depends on, on the GPUs with the given UUIDs or else on all.
    """

    def __init__(
        self,
        grace: float,
        request_samples: Callable[..., None],
        clock: Clock,
        locks: DirectoryLocks | None = None,
    ) -> None:
        # Room has been freed that the latest reading began too early to show.
        self.is_behind = False
        self._request_samples = request_samples
        self._clock = clock
        self.grace = GracePeriod(grace, clock.monotonic, request_samples)
        self.others = OtherServers(locks or DirectoryLocks(), grace, clock, self._on_others_changed)
        self._history = LeaseHistory()
        self._pending: dict[str, LeaseRequest] = {}  # By lease ID, in the order of arrival.
        self._granted = GrantedLeases(clock, request_samples, self._on_release)
        self._open_call_count = 0
        self._is_closed = False
        self._freed_at = -math.inf  # When room was last freed in a way that no sample shows.
        # These are by UUID. One is kept while its device cannot be read.
        self._capacities: dict[str, int] = {}
        self._positions_due_at = -math.inf
        # `apply` sets these three for the latest reading.
        self._changes: list[LeaseChange | Breach] = []
        self._pass: SchedulingPass
        self._freshness: Freshness

    @property
    def call_count(self) -> int:
        """The number of open HoldLease calls, and of lingering leases."""
        return self._open_call_count + self._granted.lingering_count

    @property
    def has_queue(self) -> bool:
        return bool(self._pending)

    @property
    def held(self) -> list[LeaseRequest] | None:
        """The leases that are in force, or None once the server has begun to end them all."""
        granted = self._granted.by_id.values()
        return None if self._is_closed else [r for r in granted if r.state in _IN_FORCE]

    @property
    def uids(self) -> set[int]:
        """The users of the leases' owners."""
        return {r.reservation.uid for r in self._requests() if r.reservation.uid is not None}

    def name_users(self, names: Mapping[int, str]) -> None:
        for lease in (request.reservation for request in self._requests() if names):
            lease.user = lease.user if lease.uid is None else names.get(lease.uid, lease.user)

    def has_call(self, lease_id: str) -> bool:
        """Return whether a lease counts in `call_count`."""
        lease = self._granted.by_id.get(lease_id)
        return lease is not None and lease.state in _IN_FORCE

    def note_owner(self, request: LeaseRequest) -> None:
        """Apply the result of a lookup that has ended only after its call began to hold or wait."""
        # The call may have been refused, or another may have taken its place.
        if (current := self._find(request.id)) and current.responses is request.responses:
            current.take_owner(request)
            current.awaits_owner = False
            self._request_samples()
            self._granted.send_grant(current)

    def note_room_freed(self) -> None:
        """Keep the reading in progress from granting what a pod, a cordon or a waiter has left."""
        self._freed_at, self.is_behind = self._clock.monotonic(), True

    @contextmanager
    def hold(self, request: LeaseRequest) -> Iterator[ResponseSlot]:
        """Keep a request waiting, and then its lease held, for as long as the block runs."""
        self.grace.check_for_stall()
        responses = request.responses
        earlier = self._find(request.id)
        if error := self._granted.admit(request, earlier):
            responses.end(error)
        elif earlier and request.only_if_held and self._is_of_no_use(earlier):
            error = ServiceError(Code.LEASE_LOST, "A device of the lease can no longer take work.")
            responses.end(error)
            earlier.responses.end(error)
            self._granted.release(earlier)
        elif earlier:
            self._granted.take_over(earlier, request)
            request = earlier
        elif request.only_if_held:
            responses.end(ServiceError(Code.LEASE_LOST, "The lease is no longer held."))
        else:
            request.arrived_at = request.state_since = self._clock.monotonic()
            request.start_time_ns = self._clock.time_ns()
            self._pending[request.id] = request
            if request.reclaims and not request.is_in_doubt:
                # The reclaim may have to wait for the driver, and other servers must wait with it.
                request.lock_keys = frozenset(map(other_servers.key_of_uuid, request.reclaims))
                self.others.lock(request.lock_keys)
            self._request_samples()
        self._open_call_count += 1
        try:
            yield responses
        finally:
            self._open_call_count -= 1
            if request.responses is responses:  # Otherwise another call has taken it over.
                self._end_call(request)

    def find_fit(self, demand: ParsedDemand) -> Fit:
        """Return how a demand would fare behind the whole queue, by the latest reading."""
        return self._pass.find_fit(demand, Reservation(demand.size))

    def close(self, reason: ServiceError) -> None:
        """End every call."""
        self._is_closed = True
        self.others.close()
        for request in self._requests():
            request.responses.end(reason)
        # Otherwise waiters would be granted memory that its holders will reclaim after the restart.
        self._pending.clear()

    def apply(
        self, ledger: Ledger, header: Snapshot, freshness: Freshness
    ) -> list[LeaseChange | Breach]:
        """Charge the leases to a reading's accounts, serve the queue, and list it in the header."""
        self.grace.check_for_stall()
        self.others.check()
        self._changes, self._freshness, now = [], freshness, self._clock.monotonic()
        self.is_behind = self._freed_at > freshness.started_at
        granted = self._granted.by_id.values()
        for request in [r for r in granted if r.state is LeaseState.RELEASED]:
            self._settle_release(request, ledger, now)
        for request in granted:
            ledger.add_lease(request.reservation, request.uuids, request.gpu_uuids)
        for account in filter(self.others.has_leased, ledger.accounts):
            account.add_lease(Reservation(None, other_servers.HOLDER), account.devices[0].uuid)
        for uuid, account in ledger.by_uuid.items():
            if size := account.capacity_bytes or self._capacities.get(uuid) or account.usable_bytes:
                self._capacities[uuid] = size
        header.recovering = freshness.started_at < self.grace.ends_at
        # A grant in this pass changes no process, so the result holds for the whole pass.
        unleased_use = cache(partial(self._history.unleased_use, now=now))
        constraints = Constraints(header.recovering, self._capacities, unleased_use)
        self._pass = SchedulingPass(ledger, constraints)
        if granted or self._pending:
            twice = {a.devices[0].uuid for a in ledger.accounts if self.others.has_leased_too(a)}
            self._changes += self._granted.update_news(ledger, header.error, twice)
        if self._pending:
            self._serve(header.error)
        self.others.keep_only(frozenset().union(*(r.lock_keys for r in self._requests())))
        self._list_waiters(header)
        return self._changes

    def _requests(self) -> Iterator[LeaseRequest]:
        return chain(self._pending.values(), self._granted.by_id.values())

    def _find(self, lease_id: str) -> LeaseRequest | None:
        return self._granted.by_id.get(lease_id) or self._pending.get(lease_id)

    def _on_others_changed(self) -> None:
        self.note_room_freed()
        self._request_samples()

    def _is_of_no_use(self, request: LeaseRequest) -> bool:
        """Return whether a grant whose job has not started has a device that takes no work now."""
        accounts = (self._pass.ledger.by_uuid.get(uuid) for uuid in request.uuids)
        return not request.linger and any(not account or account.closed_by for account in accounts)

    def _on_release(self, request: LeaseRequest) -> None:
        self.is_behind = True
        self._request_samples(_gpus_of(request.uuids, self._pass.ledger))

    def _end_call(self, request: LeaseRequest) -> None:
        if request.state is LeaseState.HELD:
            self._granted.end_call(request)
        elif self._pending.get(request.id) is request:
            del self._pending[request.id]
            if request.state in _IN_QUEUE:  # The next poll shows that it has left.
                self.note_room_freed()

    def _settle_release(self, request: LeaseRequest, ledger: Ledger, now: float) -> None:
        """Stop charging a released lease, if this reading has sampled its devices since."""
        gpus = _gpus_of(request.uuids, ledger)
        if not self._was_sampled_since(request.state_since, gpus):
            self.is_behind = True
            self._request_samples(gpus)
            return
        del self._granted.by_id[request.id]
        self._changes.append(LeaseChange(EventCode.LEASE_RELEASED, request))
        for uuid in ledger.by_uuid.keys() & request.uuids:
            self._history.note_release(ledger.by_uuid[uuid], now)

    def _was_sampled_since(self, cause_at: float, gpu_uuids: Iterable[str]) -> bool:
        freshness = self._freshness
        return cause_at <= freshness.started_at and all(map(freshness.can_decide_fit, gpu_uuids))

    def _serve(self, outage: Finding) -> None:
        """Serve the grace period's reclaims, the take-overs, the queue, and the other arrivals."""
        ledger, now = self._pass.ledger, self._freshness.started_at
        queue = [request for request in self._pending.values() if request.state in _IN_QUEUE]
        arrivals = [r for r in self._pending.values() if r.state not in _IN_QUEUE]
        arrivals = [r for r in arrivals if r.arrived_at <= now and self._can_be_judged(r, outage)]
        in_doubt = [request for request in arrivals if request.is_in_doubt]
        arrivals = [request for request in arrivals if not request.is_in_doubt]
        for request in filter(self._is_reclaim_in_grace, arrivals):
            self._restore(request)
        awaited = {uuid for r in self._pending.values() if not r.is_in_doubt for uuid in r.reclaims}
        for request in in_doubt:
            self._decide_take_over(request, awaited)
        length = self._serve_queue(queue, outage, now)
        # An arrival may be refused, so it waits for new samples of every GPU. A reclaim that could
        # not be decided by those is tried at each poll, as a waiter is.
        is_complete = all(self._freshness.can_decide_fit(gpu.uuid) for gpu in ledger.gpus)
        for request in filterfalse(self._is_reclaim_in_grace, arrivals):
            if not (is_complete or (request.reclaims and request.state is LeaseState.RETRYING)):
                continue
            if (fit := self._try_to_place(request, outage)) and request.state is LeaseState.QUEUED:
                length += 1
                self._send_position(request, length, fit, now)

    def _can_be_judged(self, request: LeaseRequest, outage: Finding) -> bool:
        """Return False for a reclaim whose devices cannot be identified yet. It is retried."""
        ledger = self._pass.ledger
        is_unknown = not ledger.by_uuid.keys() >= set(request.reclaims) and ledger.may_lack_devices
        if request.reclaims and (outage.code or is_unknown):
            self._put_off(request, as_error(outage) if outage.code else _not_read_yet())
            return False
        return True

    def _serve_queue(self, queue: Sequence[LeaseRequest], outage: Finding, now: float) -> int:
        """Serve the waiters in order, and return how many are left."""
        if positions_due := now >= self._positions_due_at:
            self._positions_due_at = now + POSITION_PERIOD_SECONDS
        position = 0
        for request in queue:
            position += 1
            period = POSITION_PERIOD_SECONDS * max(1, position / FRONT_OF_QUEUE)
            send_position = positions_due and now >= request.position_sent_at + period
            if request.wait and not (
                send_position or self._pass.has_open_candidate(request.demand)
            ):
                request.enter(LeaseState.QUEUED, now)
            elif not (fit := self._try_to_place(request, outage)):
                position -= 1
            elif send_position and request.state is LeaseState.QUEUED:
                self._send_position(request, position, fit, now)
        return position

    def _try_to_place(self, request: LeaseRequest, outage: Finding) -> Fit | None:
        """Grant or refuse a request and return None, or return how it fares while it must wait."""
        fit, now = self._pass.find_fit(request.demand, request.reservation), self._clock.monotonic()
        keys = _keys_of(fit.uuids, self._pass.ledger)
        is_locked = bool(keys) and self.others.lock(keys) <= self._freshness.started_at
        if is_locked and self._is_confirmed(request, fit):
            # A reclaim keeps the order of its devices, because that sets its CUDA ordinals.
            is_same = set(fit.uuids) == set(request.reclaims)
            self._grant(request, request.reclaims if is_same else fit.uuids)
            return None
        if fit.uuids:
            request.enter(LeaseState.CONFIRMING, now)
            # The best devices may differ each time, so all that were chosen are sampled.
            request.to_confirm |= _gpus_of(fit.uuids, self._pass.ledger)
            request.lock_keys |= keys
            self._request_samples(request.to_confirm)
            self._pass.hold_back(self._pass.ledger.by_uuid[uuid] for uuid in fit.uuids)
        elif error := self._refusal(request, fit, outage):
            self._refuse(request, error)
            return None
        elif request.wait:
            request.enter(LeaseState.QUEUED, now)
            self._pass.hold_back(fit.to_hold_back)
        else:
            request.enter(LeaseState.RETRYING, now)
            if not request.reclaims:
                self._request_samples()
        return fit

    def _is_confirmed(self, request: LeaseRequest, fit: Fit) -> bool:
        """Return whether the samples on which a request fits are newer than the room for it."""
        cause_at = self._freed_at
        if request.state is LeaseState.CONFIRMING:
            # Room that was freed after it seemed to fit is not the room that it fits in.
            cause_at = min(cause_at, request.state_since)
        return self._was_sampled_since(cause_at, _gpus_of(fit.uuids, self._pass.ledger))

    def _is_reclaim_in_grace(self, request: LeaseRequest) -> bool:
        return bool(request.reclaims) and request.arrived_at < self.grace.ends_at

    def _refusal(self, request: LeaseRequest, fit: Fit, outage: Finding) -> ServiceError | None:
        """Return the error for a request that does not fit, or None to try it again later."""
        if outage.code:  # Those who are already queued keep their places through an outage.
            return None if request.wait and request.state in _IN_QUEUE else as_error(outage)
        if fit.possible_count < request.demand.device_count and not request.reclaims:
            count = f"It has {fit.possible_count} that the demand could ever use."
            message = f"This node cannot offer {request.demand}. {count} {reasons(fit.hopeless)}"
            return ServiceError(Code.NEVER_FITS, message.strip())
        # A caller who has just released a lease expects its memory back, and so gets a second try.
        if request.wait or (self.is_behind and request.state is LeaseState.ARRIVED):
            return None
        codes = {verdict.code for verdict in fit.verdicts}
        if not request.reclaims:
            code = Code.RECOVERING if VerdictCode.RECOVERING in codes else Code.NO_ROOM
            return ServiceError(
                code, f"There is no room for {request.demand}. {reasons(fit.verdicts)}"
            )
        is_early = codes & {VerdictCode.NO_READING, VerdictCode.RECOVERING}
        if is_early or reclaims.awaits_lookup(request, self._pass.ledger):
            return None
        missing = reclaims.missing_device(request, self._pass.ledger)
        return reclaims.lease_lost(missing or reasons(fit.verdicts))

    def _restore(self, request: LeaseRequest) -> None:
        """Grant a reclaim of the grace period, even on an unhealthy device, unless it cannot be."""
        if obstacle := reclaims.obstacle_to_holder(request, self._pass.ledger):
            return self._refuse(request, reclaims.lease_lost(obstacle))
        if self.others.lock(_keys_of(request.reclaims, self._pass.ledger)) == math.inf:
            return request.enter(LeaseState.RETRYING, self._clock.monotonic())
        return self._grant(request, request.reclaims)

    def _decide_take_over(self, request: LeaseRequest, awaited: Set[str]) -> None:
        """Judge a take-over that is in doubt. Holders are reclaiming the `awaited` devices."""
        ledger, started_at = self._pass.ledger, self._freshness.started_at
        if missing := reclaims.missing_device(request, ledger):
            return self._refuse(request, reclaims.lease_lost(missing))
        if started_at < self.grace.ends_at:
            message = "Earlier holders may reclaim their leases first."
            return self._put_off(request, ServiceError(Code.RECOVERING, message))
        if not awaited.isdisjoint(request.reclaims):
            return self._put_off(request, _not_read_yet())
        accounts = [ledger.by_uuid[uuid] for uuid in request.reclaims]
        is_unread = any(account.closed_by == VerdictCode.NO_READING for account in accounts)
        gpus = _gpus_of(request.reclaims, ledger)
        if not self._was_sampled_since(max(request.arrived_at, self._freed_at), gpus):
            self._request_samples(gpus)
        elif not (is_unread or reclaims.awaits_lookup(request, ledger)):
            if obstacle := reclaims.obstacle_to_take_over(request, ledger):
                return self._refuse(request, reclaims.lease_lost(obstacle))
            request.lock_keys = _keys_of(request.reclaims, ledger)
            if self.others.lock(request.lock_keys) <= started_at:
                return self._grant(request, request.reclaims)
        self._pass.hold_back(accounts)
        return self._put_off(request, _not_read_yet())

    def _put_off(self, request: LeaseRequest, why: ServiceError) -> None:
        """Leave a reclaim to a later reading. The caller of a take-over is told why."""
        request.enter(LeaseState.RETRYING, self._clock.monotonic())
        if request.take_over:
            waiting = Waiting(verdicts=[Verdict(code=why.code, message=str(why))])
            request.responses.put(HoldLeaseResponse(waiting=waiting))

    def _grant(self, request: LeaseRequest, uuids: Sequence[str]) -> None:
        ledger = self._pass.ledger
        self._granted.add(self._pending.pop(request.id), uuids, ledger)
        request.lock_keys = _keys_of(uuids, ledger)
        code = EventCode.LEASE_RECLAIMED if request.reclaims else EventCode.LEASE_GRANTED
        self._changes.append(LeaseChange(code, request))
        for account in map(ledger.by_uuid.__getitem__, uuids):
            self._history.note_grant(account, request.granted_at, is_reclaim=bool(request.reclaims))
        self._pass.add_lease(request.reservation, uuids, request.gpu_uuids)

    def _refuse(self, request: LeaseRequest, error: ServiceError) -> None:
        del self._pending[request.id]
        request.responses.end(error)

    def _send_position(self, request: LeaseRequest, position: int, fit: Fit, now: float) -> None:
        request.position_sent_at = now
        waiting = Waiting(position=position, verdicts=fit.verdicts)
        request.responses.put(HoldLeaseResponse(waiting=waiting))

    def _list_waiters(self, header: Snapshot) -> None:
        del header.waiters[:]
        queue = [r for r in self._pending.values() if r.wait and r.state in _IN_QUEUE]
        header.waiter_count = len(queue)
        for request in queue[:MAX_LISTED_WAITERS]:
            holder, (size, count, *_rest) = request.reservation.holder, request.demand
            waiter = header.waiters.add(holder=holder, gpu_count=count, memory_bytes=size)
            waiter.start_time.FromNanoseconds(request.start_time_ns)


def _not_read_yet() -> ServiceError:
    return ServiceError(Code.NO_READING, "It is not yet known what is on the lease's devices.")


def _keys_of(uuids: Iterable[str], ledger: Ledger) -> frozenset[int]:
    return frozenset(other_servers.key_of(ledger.by_uuid[uuid]) for uuid in uuids)


def _gpus_of(uuids: Iterable[str], ledger: Ledger) -> frozenset[str]:
    """Return the UUIDs of the GPUs that these devices are, or are part of."""
    return frozenset(ledger.by_uuid[uuid].gpu.uuid for uuid in uuids if uuid in ledger.by_uuid)
