"""Records IDLE_TOO_LONG, once in the life of each process or lease that holds a GPU unused."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from gpustat_svc._base.errors import EventCode
from gpustat_svc.agent.events.leases import IDLE_REPORTED, lease_topic, size_of
from gpustat_svc.agent.events.messages import MAX_PROCESSES, new_event, process_entry, set_duration
from gpustat_svc.agent.events.open_events import OpenEvents, Topic
from gpustat_svc.agent.events.processes import process_topic
from gpustat_svc.agent.leases.account import MPS_SERVER_NAME, Account
from gpustat_svc.agent.leases.holder_use import Jobs
from gpustat_svc.agent.leases.idle_rule import is_display_server
from gpustat_svc.agent.leases.lease_request import LeaseRequest
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process

_PROCESS_REMEDY = "Ask its user to end it if it is no longer needed, so that its memory is freed."
_LEASE_REMEDY = "Ask its holder to release it if it is no longer needed."

log = logging.getLogger(__name__)


class _Placed(NamedTuple):
    """A process on one of its devices."""

    account: Account
    process: Process

    @property
    def topic(self) -> Topic:
        return process_topic(self.account.gpu.uuid, EventCode.IDLE_TOO_LONG, self.process)


class IdleRecorder:
    """Stores one event for what has been idle on all its devices for `limit` seconds.

    A lease's event stands for its processes too. `max_gap` is as for `LeaseRecorder`.
    """

    def __init__(
        self, store: StateStore, open_events: OpenEvents, limit: float, max_gap: float
    ) -> None:
        self._store = store
        self._open = open_events
        self._limit = limit
        self._max_gap = max_gap
        self._checked_at = math.inf  # These two are Unix times.
        self._gap_ended_at = -math.inf

    def record(self, ledger: Ledger, leases: Sequence[LeaseRequest]) -> None:
        now = self._store.clock.time_ns() / 1e9
        if now - self._checked_at > self._max_gap:  # The server has stalled, or the clock jumped.
            self._gap_ended_at = now
        self._checked_at = now
        due_since = now - self._limit
        if not self._limit or self._gap_ended_at > due_since:
            return
        for lease in leases:
            if (since := _idle_since(lease, ledger)) <= due_since:
                self._record_lease(lease, ledger, now - since)
        by_pid: defaultdict[int, list[_Placed]] = defaultdict(list)
        for account in ledger.accounts:
            for process in account.processes:
                by_pid[process.pid].append(_Placed(account, process))
        for places in by_pid.values():
            since = max(place.process.idle_since_time.seconds or math.inf for place in places)
            if since <= due_since and self._is_news(places, leases, ledger):
                self._record_process(places, now - since)

    def _is_news(
        self, places: Sequence[_Placed], leases: Sequence[LeaseRequest], ledger: Ledger
    ) -> bool:
        if any(self._open.get(place.topic) for place in places) or not any(map(_is_work, places)):
            return False
        return not any(
            _stands_for(lease, place, ledger)
            for lease in leases
            for place in places
            if lease.reservation in place.account.leases
        )

    def _record_process(self, places: Sequence[_Placed], seconds: float) -> None:
        account, process = max(places, key=lambda place: place.process.used_bytes)
        subject = f"Process {process.pid}"
        event = self._event(account.gpu, subject, len(places), _PROCESS_REMEDY, seconds)
        event.mig_uuid = process.mig_uuid
        event.processes.append(process_entry(process, process.used_bytes))
        self._add(event, [place.topic for place in places])

    def _record_lease(self, lease: LeaseRequest, ledger: Ledger, seconds: float) -> None:
        if self._open.get(topic := lease_topic(lease.uuids[0], IDLE_REPORTED, lease.id)):
            return
        accounts = [ledger.by_uuid[uuid] for uuid in lease.uuids]
        jobs = (_Placed(account, job) for account in accounts for job in Jobs(account).all)
        own = [place for place in jobs if _stands_for(lease, place, ledger)]
        if own and all(self._open.get(place.topic) for place in own):
            return
        gpu, subject = (
            accounts[0].gpu,
            f"A lease of {lease.reservation.holder} for {size_of(lease)}",
        )
        event = self._event(gpu, subject, len(accounts), _LEASE_REMEDY, seconds)
        event.mig_uuid = "" if lease.uuids[0] == gpu.uuid else lease.uuids[0]
        # The event is of the first device, and a caller who sees that may not see the others.
        listed = [process for account, process in own if account is accounts[0]][:MAX_PROCESSES]
        event.processes.extend(process_entry(process, process.used_bytes) for process in listed)
        self._add(event, [topic, *(place.topic for place in own)])

    def _event(self, gpu: Gpu, subject: str, count: int, remedy: str, seconds: float) -> pb.Event:
        # With the limit in place of the exact time, two servers' events are seen to be the same.
        limit = timedelta(seconds=math.ceil(self._limit))
        devices = f" on {count} devices" if count > 1 else ""
        message = f"{subject} has been idle{devices} for at least {limit}."
        event = new_event(gpu, pb.EVENT_KIND_IDLE, EventCode.IDLE_TOO_LONG, message, remedy)
        set_duration(event, seconds)
        return event

    def _add(self, event: pb.Event, topics: Sequence[Topic]) -> None:
        log.warning("GPU %d (%s): %s", event.index, event.uuid, event.message)
        self._store.add_event(event)
        for topic in topics:
            self._open.put(topic, pb.Event(event_time=event.event_time))


def _idle_since(lease: LeaseRequest, ledger: Ledger) -> float:
    """Return the Unix time since which a lease is known to be idle everywhere, or infinity."""
    known = lease.reservation.idle_since
    return max(known.get(u, math.inf) if u in ledger.by_uuid else math.inf for u in lease.uuids)


def _is_work(place: _Placed) -> bool:
    account, process = place
    is_service = is_display_server(process) or process.name.startswith(MPS_SERVER_NAME)
    return account.is_job(process) and not is_service


def _stands_for(lease: LeaseRequest, place: _Placed, ledger: Ledger) -> bool:
    """Return whether a process is a lease's own, or may be that of an idle one."""
    account, process = place
    if lease.reservation.owner in account.owners_of(process):
        return True
    if lease.reservation.size is None:
        return not process.intruder
    is_idle = _idle_since(lease, ledger) < math.inf
    return is_idle and process not in Jobs(account).split(lease.reservation)[1]
