"""Turns what the pipeline sees into events for the state store."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import format_mib
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health.history import HealthVerdict
from gpustat_svc.agent.leases.holder_use import Breach
from gpustat_svc.agent.leases.leases import LeaseChange
from gpustat_svc.agent.snapshots.publication import HEALTHY, HealthSummary, Publication
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.model.devices import is_late
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import Condition, Gpu, HealthState, Process

MAX_PROCESSES = 64

_LEASE_VERBS = {
    EventCode.LEASE_GRANTED: "got",
    EventCode.LEASE_RECLAIMED: "reclaimed",
    EventCode.LEASE_RELEASED: "released",
}

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Running:
    """A process that was on a GPU when that last listed its processes."""

    process: Process
    first_seen_at: float
    peak_bytes: int = 0

    def at_its_peak(self) -> Process:
        seen = self.process
        process = Process(pid=seen.pid, mig_uuid=seen.mig_uuid, used_bytes=self.peak_bytes or None)
        if seen.HasField("name"):
            process.name, process.user = seen.name, seen.user
        if seen.HasField("workload"):
            process.workload.CopyFrom(seen.workload)
        return process


class EventRecorder:
    """A listener of the pipeline that stores each change once."""

    def __init__(self, store: StateStore, clock: Clock) -> None:
        self.node_messages: set[str] = set()  # All that it has said of the node's faults.
        self._clock = clock
        self._store = store
        self._error_code = ""
        self._outage_began_at = 0.0
        self._summaries: dict[int, HealthSummary] = {}
        self._node_faults: dict[str, str] = {}  # The message of each, by its code.
        # By the GPU's UUID, and then by PID and MIG UUID.
        self._running: dict[str, dict[tuple[int, str], _Running]] = {}

    def record(self, publication: Publication) -> None:
        if publication.error_code != self._error_code:
            self._record_outage(publication)
        if publication.header.conditions or self._node_faults:
            self._record_node_faults(publication.header.conditions)
        # In an outage every GPU's health is unknown, and one event about the outage says enough.
        for gpu in () if publication.error_code else publication.gpus:
            if gpu.uuid:
                self._record_health(gpu, publication.health_summaries[gpu.index])
                self._record_processes(gpu, publication.started_at)

    def record_verdict(self, verdict: HealthVerdict) -> None:
        """Store the XIDs that a verdict has counted, and why it has ended any faults."""
        for news in verdict.news:
            self._record_xid(*news)
        for gpu, message in verdict.endings:
            event = _event(gpu, pb.EVENT_KIND_HEALTH, EventCode.FAULTS_CLEARED, message)
            self._store.add_event(event)

    def _record_xid(self, gpu: Gpu | None, reported: DriverEvent, words: Condition) -> None:
        event = _event(gpu, pb.EVENT_KIND_XID, words.code, words.message)
        event.remedy = words.remedy
        event.event_time.FromNanoseconds(reported.time_ns)
        if gpu and not reported.is_backlog:
            log.warning("GPU %d (%s): %s", gpu.index, gpu.uuid, words.message)
            running = sorted(self._running.get(gpu.uuid, {}).values(), key=lambda r: -r.peak_bytes)
            event.processes.extend(each.at_its_peak() for each in running[:MAX_PROCESSES])
        elif not reported.is_backlog:
            log.warning("%s", words.message)
        self._store.add_event(event)

    def record_leases(self, changes: Sequence[LeaseChange | Breach], gpus: Sequence[Gpu]) -> None:
        if not changes:
            return
        parents = {gpu.uuid: gpu for gpu in gpus}
        parents |= {device.uuid: gpu for gpu in gpus for device in gpu.mig_devices}
        for change in changes:
            if isinstance(change, Breach):
                self._record_breach(change, parents[change.uuid])
            else:
                self._record_lease(change, parents)

    def _record_breach(self, breach: Breach, gpu: Gpu) -> None:
        warning = breach.warning
        log.warning("%s", warning.message)
        event = _event(gpu, pb.EVENT_KIND_LEASE, warning.code, warning.message)
        event.remedy, event.mig_uuid = (
            warning.remedy,
            "" if breach.uuid == gpu.uuid else breach.uuid,
        )
        for process in breach.processes[:MAX_PROCESSES]:
            event.processes.append(_Running(process, 0, process.used_bytes).at_its_peak())
        self._store.add_event(event)

    def _record_lease(self, change: LeaseChange, parents: Mapping[str, Gpu]) -> None:
        code, request = change
        holder, size = request.reservation.holder, request.reservation.size
        what = "the whole device" if size is None else format_mib(size)
        message = f"{holder} {_LEASE_VERBS[code]} a lease for {what}"
        if code == EventCode.LEASE_RELEASED and request.has_run_out:
            message = f"The linger ran out on a lease of {holder} for {what}"
        log.info("%s on %s.", message, ", ".join(request.uuids))
        for uuid in request.uuids:
            if gpu := parents.get(uuid):
                event = _event(gpu, pb.EVENT_KIND_LEASE, code, f"{message}.")
                event.mig_uuid = "" if uuid == gpu.uuid else uuid
                if code == EventCode.LEASE_RELEASED:
                    _set_duration(event, request.state_since - request.granted_at)
                self._store.add_event(event)

    def _record_outage(self, publication: Publication) -> None:
        error, now = publication.header.error, self._clock.monotonic()
        event = pb.Event(kind=pb.EVENT_KIND_OUTAGE, code=error.code, message=error.message)
        event.remedy = error.fix
        if not error.code:
            event.code, event.message = EventCode.DRIVER_RECOVERED, "The driver can be read again."
            _set_duration(event, now - self._outage_began_at)
        elif not self._error_code:
            self._outage_began_at = now
        self._error_code = error.code
        self._store.add_event(event)

    def _record_health(self, gpu: Gpu, summary: HealthSummary) -> None:
        if summary == self._summaries.get(gpu.index, HEALTHY) or is_late(gpu):
            return
        self._summaries[gpu.index] = summary
        state = HealthState.Name(gpu.health.state).removeprefix("HEALTH_STATE_")
        causes = "".join(f" {c.code}: {c.message}" for c in gpu.health.conditions)
        message = f"The GPU's health is {state}.{causes}"
        event = _event(gpu, pb.EVENT_KIND_HEALTH, state, message)
        event.remedy = " ".join(dict.fromkeys(c.remedy for c in gpu.health.conditions))
        self._store.add_event(event)

    def _record_node_faults(self, faults: Sequence[Condition]) -> None:
        before, self._node_faults = self._node_faults, {f.code: f.message for f in faults}
        for fault in (fault for fault in faults if fault.message != before.get(fault.code)):
            self._record_of_node(fault.code, f"The node has a fault. {fault.message}", fault.remedy)
        for code in (code for code in before if code not in self._node_faults):
            self._record_of_node(EventCode.FAULTS_CLEARED, f"The node no longer has {code}.")

    def _record_of_node(self, code: str, message: str, remedy: str = "") -> None:
        self.node_messages.add(message)
        event = pb.Event(kind=pb.EVENT_KIND_HEALTH, code=code, message=message, remedy=remedy)
        self._store.add_event(event)

    def _record_processes(self, gpu: Gpu, now: float) -> None:
        running, listed = self._running.setdefault(gpu.uuid, {}), set()
        for process in gpu.processes:
            listed.add(key := (process.pid, process.mig_uuid))
            if not (known := running.get(key)):
                known = running[key] = _Running(copy.copy(process), now)
            elif process.name and process != known.process:  # An exiting process has no name.
                known.process = copy.copy(process)
            known.peak_bytes = max(known.peak_bytes, process.used_bytes)
        ended = running.keys() - listed
        if ended and all(missing.field != "processes" for missing in gpu.missing):
            for key in sorted(ended):
                self._record_end(gpu, running.pop(key), now)

    def _record_end(self, gpu: Gpu, ended: _Running, now: float) -> None:
        process = ended.at_its_peak()
        message = f"Process {process.pid} ended."
        event = _event(gpu, pb.EVENT_KIND_PROCESS, EventCode.PROCESS_ENDED, message)
        event.mig_uuid = process.mig_uuid
        event.processes.append(process)
        _set_duration(event, now - ended.first_seen_at)
        self._store.add_event(event)


def _event(gpu: Gpu | None, kind: pb.EventKind.ValueType, code: str, message: str) -> pb.Event:
    if not gpu:
        return pb.Event(kind=kind, code=code, message=message)
    return pb.Event(kind=kind, code=code, message=message, uuid=gpu.uuid, index=gpu.index)


def _set_duration(event: pb.Event, seconds: float) -> None:
    event.duration.FromMilliseconds(round(seconds * 1000))
