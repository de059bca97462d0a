"""Records the grants and ends of leases, and their overruns and intruders."""

import hashlib
import logging
from collections.abc import Sequence

from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import format_mib
from gpustat_svc.agent.events.messages import (
    MAX_PROCESSES,
    is_same_process,
    new_event,
    process_entry,
    set_duration,
)
from gpustat_svc.agent.events.open_events import OpenEvents, Topic
from gpustat_svc.agent.leases.holder_use import Breach
from gpustat_svc.agent.leases.lease_request import LeaseRequest
from gpustat_svc.agent.leases.leases import LeaseChange
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.store.event_table import RETENTION_NS, SECOND_NS
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1 import events_pb2 as pb

_VERBS = {
    EventCode.LEASE_GRANTED: "got",
    EventCode.LEASE_RECLAIMED: "reclaimed",
    EventCode.LEASE_RELEASED: "released",
}
# The names of a lease's open events.
OVERRUN, INTRUDED, IDLE_SINCE, IDLE_REPORTED = _NAMES = (
    "lease overrun",
    "lease intruded",
    "lease idle since",
    "lease idle reported",
)
# This often, the open events of leases that are long over are deleted.
_CLEANING_PERIOD_SECONDS = 3600

log = logging.getLogger(__name__)


class LeaseRecorder:
    """Stores the events of leases. A reclaimed lease goes on where it was.

    `max_gap` is the time without readings after which a lease is no longer known to have been idle.
    """

    def __init__(self, store: StateStore, open_events: OpenEvents, max_gap: float) -> None:
        self._store = store
        self._open = open_events
        self._max_gap = max_gap
        self._clean_at = 0.0

    def record(
        self, changes: Sequence[LeaseChange | Breach], ledger: Ledger, held: Sequence[LeaseRequest]
    ) -> None:
        for change in changes:
            if isinstance(change, Breach):
                self._record_breach(change, ledger)
            else:
                self._record_change(change, ledger)
                if change.code == EventCode.LEASE_RECLAIMED:
                    self._resume(change.request, ledger)
        if changes and self._store.clock.monotonic() >= self._clean_at:
            self._clean(held)

    def save_idle_times(self, leases: Sequence[LeaseRequest], seen_ns: int) -> None:
        for lease in leases:
            for uuid, since in lease.reservation.idle_since.items():
                event = pb.Event()
                event.event_time.seconds = seen_ns // SECOND_NS
                set_duration(event, event.event_time.seconds - since)
                self._open.put(lease_topic(uuid, IDLE_SINCE, lease.id), event)

    def _record_breach(self, breach: Breach, ledger: Ledger) -> None:
        warning, gpu = breach.warning, ledger.by_uuid[breach.uuid].gpu
        name = OVERRUN if warning.code == EventCode.LEASE_OVERRUN else INTRUDED
        topic = lease_topic(breach.uuid, name, breach.lease_id)
        if name == OVERRUN and self._open.get(topic):
            return
        log.warning("%s", warning.message)
        event = new_event(gpu, pb.EVENT_KIND_LEASE, warning.code, warning.message, warning.remedy)
        event.mig_uuid = "" if breach.uuid == gpu.uuid else breach.uuid
        for process in breach.processes[:MAX_PROCESSES]:
            event.processes.append(process_entry(process, process.used_bytes))
        self._store.add_event(event)
        if breach.lease_id:
            self._open.put(topic, event)

    def _record_change(self, change: LeaseChange, ledger: Ledger) -> None:
        code, request = change
        message = f"{request.reservation.holder} {_VERBS[code]} a lease for {size_of(request)}"
        if code == EventCode.LEASE_RELEASED and request.has_run_out:
            holder = request.reservation.holder
            message = f"The linger ran out on a lease of {holder} for {size_of(request)}"
        log.info("%s on %s.", message, ", ".join(request.uuids))
        for uuid in request.uuids:
            if account := ledger.by_uuid.get(uuid):
                event = new_event(account.gpu, pb.EVENT_KIND_LEASE, code, f"{message}.")
                event.mig_uuid = "" if uuid == account.gpu.uuid else uuid
                if code == EventCode.LEASE_RELEASED:
                    set_duration(event, request.state_since - request.granted_at)
                self._store.add_event(event)

    def _resume(self, lease: LeaseRequest, ledger: Ledger) -> None:
        """Give a reclaimed lease the intruders and the idle time that it had."""
        now = self._store.clock.time_ns() / 1e9
        for use in lease.uses:
            if intrusion := self._open.get(lease_topic(use.uuid, INTRUDED, lease.id)):
                present = ledger.by_uuid[use.uuid].processes
                known = intrusion.processes
                pids = {p.pid for p in present if any(is_same_process(p, k) for k in known)}
                use.resume_intrusion(pids, intrusion.event_time.seconds)
            if idle := self._open.get(topic := lease_topic(use.uuid, IDLE_SINCE, lease.id)):
                self._open.delete(topic)
                if 0 <= now - idle.event_time.seconds <= self._max_gap:
                    since = idle.event_time.seconds - idle.duration.seconds
                    use.resume_idleness(lease.reservation, since, int(now))

    def _clean(self, held: Sequence[LeaseRequest]) -> None:
        """Delete the old open events. A release does not, since a reclaim can still undo it."""
        clock = self._store.clock
        self._clean_at = clock.monotonic() + _CLEANING_PERIOD_SECONDS
        in_use = {_subject(lease.id) for lease in held}
        for name in _NAMES:
            for topic, (event, is_of_this_boot, _) in self._open.named(name).items():
                age_ns = clock.time_ns() - event.event_time.ToNanoseconds()
                if topic.subject not in in_use and (age_ns > RETENTION_NS or not is_of_this_boot):
                    self._open.delete(topic)


def lease_topic(uuid: str, name: str, lease_id: str) -> Topic:
    return Topic(uuid, name, _subject(lease_id))


def _subject(lease_id: str) -> str:
    # Whoever knows a lease's ID can take it over, so that is not stored.
    return hashlib.sha256(lease_id.encode()).hexdigest()[:32]


def size_of(lease: LeaseRequest) -> str:
    size = lease.reservation.size
    return "the whole device" if size is None else format_mib(size)
