"""Follows each process from its first reading to its last, across restarts, and records its end."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gpustat_svc._base.errors import EventCode
from gpustat_svc.agent.events.messages import (
    MAX_PROCESSES,
    is_same_process,
    new_event,
    process_entry,
    set_duration,
)
from gpustat_svc.agent.events.open_events import OpenEvent, OpenEvents, Topic
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.store.store import CHECKPOINT_INTERVAL_SECONDS, StateStore
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_TIMED_OUT, Gpu, Process

# A process that crashes can be gone before its XID arrives, so it is remembered for this long.
RECENT_SECONDS = 5.0
# A server that was killed may have seen a process as young as this without having stored it.
MAX_UNSTORED_SECONDS = 2 * CHECKPOINT_INTERVAL_SECONDS
_RUNNING = "process"

_Key = tuple[int, str]  # A PID, and a MIG device's UUID or "".


@dataclass(slots=True)
class _Running:
    """A process that was on a GPU when that last listed its processes."""

    process: Process
    first_seen_at: float
    last_seen_at: float
    peak_bytes: int = 0
    is_stored: bool = False

    def at_its_peak(self) -> Process:
        return process_entry(self.process, self.peak_bytes)


class ProcessRecorder:
    """Stores PROCESS_ENDED. `is_whole` returns whether none of a GPU's MIG devices is hidden.

    Each job's open event has the time at which it was last seen, and for how long it had been seen.
    A desktop's programs have none, so that a server without jobs writes nothing.
    """

    def __init__(
        self, store: StateStore, open_events: OpenEvents, is_whole: Callable[[Gpu], bool]
    ) -> None:
        self._store = store
        self._open = open_events
        self._is_whole = is_whole
        self._running: dict[str, dict[_Key, _Running]] = {}  # By the GPU's UUID.
        self._recently_ended: dict[str, deque[tuple[float, Process]]] = {}
        self._resumed: set[str] = set()  # The GPUs whose stored processes have been looked at.

    def on_gpu(self, uuid: str, at: float) -> list[Process]:
        """Return a GPU's processes, largest first, and then those that left just before a time."""
        running = sorted(self._running.get(uuid, {}).values(), key=lambda each: -each.peak_bytes)
        ended = reversed(self._recently_ended.get(uuid, ()))
        recent = (process for ended_at, process in ended if at - ended_at <= RECENT_SECONDS)
        return [*(each.at_its_peak() for each in running), *recent]

    def stored_idle_times(self) -> Iterator[tuple[str, int, float, float]]:
        """Yield the GPU and PID of each process that was idle, since when, and until when."""
        for topic, (event, is_of_this_boot, _) in self._open.named(_RUNNING).items():
            for process in event.processes if is_of_this_boot else ():
                if 0 < (since := process.idle_since_time.seconds) <= event.event_time.seconds:
                    yield topic.device, process.pid, since, event.event_time.seconds

    def record(self, ledger: Ledger, now: float) -> None:
        for gpu in (gpu for gpu in ledger.gpus if gpu.uuid):
            self._record_gpu(gpu, now)
        for account in (a for a in ledger.accounts if a.gpu.uuid in self._resumed):
            for job in filter(account.is_job, account.processes):
                self._save(account.gpu.uuid, self._running[account.gpu.uuid][_key(job)])

    def save_all(self, recorded_at: float, unchanged_until: float) -> None:
        """Store the jobs a last time. Polls have found no change between these two times."""
        for uuid, running in self._running.items():
            for each in (each for each in running.values() if each.is_stored):
                if each.last_seen_at == recorded_at:
                    each.last_seen_at = unchanged_until
                self._save(uuid, each)

    def _record_gpu(self, gpu: Gpu, now: float) -> None:
        running, listed = self._running.setdefault(gpu.uuid, {}), set()
        for process in gpu.processes:
            listed.add(key := _key(process))
            if not (known := running.get(key)):
                known = running[key] = _Running(copy.copy(process), now, now)
            elif process != known.process:
                _update(known.process, process)
            known.peak_bytes, known.last_seen_at = max(known.peak_bytes, process.used_bytes), now
        ended = running.keys() - listed
        must_resume = self._open.is_loaded and gpu.uuid not in self._resumed
        if (ended or must_resume) and all(missing.field != "processes" for missing in gpu.missing):
            if must_resume and (ended or not _are_start_times_late(gpu)):
                self._resume(gpu, running)
            for key in sorted(ended):
                each = running.pop(key)
                recent = self._recently_ended.setdefault(gpu.uuid, deque(maxlen=MAX_PROCESSES))
                recent.append((now, each.at_its_peak()))
                self._record_end(gpu, each.at_its_peak(), now - each.first_seen_at)

    def _resume(self, gpu: Gpu, running: dict[_Key, _Running]) -> None:
        """Go on with the processes that an earlier server has stored, and end those that left."""
        self._resumed.add(gpu.uuid)
        unstored = dict(running)
        for topic, stored in self._open.named(_RUNNING).items():
            if topic.device != gpu.uuid or len(stored.event.processes) != 1:
                continue
            process, seconds = (
                stored.event.processes[0],
                stored.event.duration.ToNanoseconds() / 1e9,
            )
            known = running.get(_key(process))
            if known and stored.is_of_this_boot and is_same_process(known.process, process):
                last_seen_at = self._monotonic(stored.event.event_time.ToNanoseconds())
                known.first_seen_at = min(known.first_seen_at, last_seen_at) - seconds
                known.peak_bytes = max(known.peak_bytes, process.used_bytes)
                unstored.pop(_key(process), None)
            elif self._would_be_listed(gpu, stored):
                self._open.delete(topic)
                self._record_end(gpu, process_entry(process, process.used_bytes), seconds)
        for known in unstored.values():
            started_at = self._monotonic(known.process.start_time.seconds * 10**9)
            if 0 < known.first_seen_at - started_at <= MAX_UNSTORED_SECONDS:
                known.first_seen_at = started_at

    def _would_be_listed(self, gpu: Gpu, stored: OpenEvent) -> bool:
        """Return False for a stored process that perhaps only another server can see."""
        mig_uuid = stored.event.processes[0].mig_uuid
        if not (self._is_whole(gpu) or any(d.uuid == mig_uuid for d in gpu.mig_devices)):
            return False
        is_elsewhere = stored.is_of_this_boot and not stored.is_of_this_namespace
        return not (is_elsewhere and self._store.locks.held_by_others())

    def _record_end(self, gpu: Gpu, process: Process, seconds: float) -> None:
        message = f"Process {process.pid} ended."
        event = new_event(gpu, pb.EVENT_KIND_PROCESS, EventCode.PROCESS_ENDED, message)
        event.mig_uuid = process.mig_uuid
        event.processes.append(process)
        set_duration(event, seconds)
        self._store.add_event(event)
        for name in (_RUNNING, EventCode.IDLE_TOO_LONG):
            self._open.delete(process_topic(gpu.uuid, name, process))

    def _save(self, uuid: str, running: _Running) -> None:
        running.is_stored = True
        topic = process_topic(uuid, _RUNNING, running.process)
        self._open.put_later(topic, partial(self._open_event, running))

    def _open_event(self, running: _Running) -> pb.Event:
        event, clock = pb.Event(processes=[running.at_its_peak()]), self._store.clock
        event.processes[0].idle_since_time.seconds = running.process.idle_since_time.seconds
        age = clock.monotonic() - running.last_seen_at
        event.event_time.FromNanoseconds(clock.time_ns() - round(age * 1e9))
        set_duration(event, running.last_seen_at - running.first_seen_at)
        return event

    def _monotonic(self, time_ns: int) -> float:
        clock = self._store.clock
        return clock.monotonic() - (clock.time_ns() - time_ns) / 1e9


def process_topic(gpu_uuid: str, name: str, process: Process) -> Topic:
    return Topic(gpu_uuid, name, f"{process.pid} {process.mig_uuid}".strip())


def _key(process: Process) -> _Key:
    return process.pid, process.mig_uuid


def _update(known: Process, seen: Process) -> None:
    if seen.name or not known.name:
        known.CopyFrom(seen)
    else:  # An exiting process has no name.
        known.idle_since_time.CopyFrom(seen.idle_since_time)


def _are_start_times_late(gpu: Gpu) -> bool:
    late = (entry.field for entry in gpu.missing if entry.reason == MISSING_REASON_TIMED_OUT)
    return "processes.start_time" in late
