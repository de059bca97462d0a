"""Records each XID, with the processes that it may concern."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from gpustat_svc._base.errors import EventCode
from gpustat_svc.agent.driver.source import DriverEventKind
from gpustat_svc.agent.events.messages import MAX_PROCESSES, new_event
from gpustat_svc.agent.events.processes import ProcessRecorder
from gpustat_svc.agent.health.history import HealthVerdict, News
from gpustat_svc.agent.health.kernel_messages import LineWithProcess
from gpustat_svc.agent.health.verdicts import WAIT_FOR_WORDS_SECONDS
from gpustat_svc.agent.health.xids import HARMLESS_XIDS, NVLINK_XIDS
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING, Severity
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process

# This is a little longer than the time between two reads of a log file.
WAIT_FOR_LINE_SECONDS = 0.4

log = logging.getLogger(__name__)


class _Reports(NamedTuple):
    """An XID that is not stored yet."""

    news: list[News]  # Its first report, and the repeats.
    processes: list[Process]  # Those on the GPU at the first report.
    timer: asyncio.TimerHandle


class XidRecorder:
    """Stores the XIDs of each verdict. `is_whole` is as for `ProcessRecorder`.

    Only the kernel log names an XID's process. So one that NVML reports first waits briefly for its
    line. The GPU's health does not wait.
    """

    def __init__(
        self, store: StateStore, processes: ProcessRecorder, is_whole: Callable[[Gpu], bool]
    ) -> None:
        self._store = store
        self._processes = processes
        self._is_whole = is_whole
        self._waiting: dict[tuple[str, str], _Reports] = {}  # By the GPU's UUID and the code.

    def record(self, verdict: HealthVerdict) -> None:
        """Store the XIDs that a verdict has counted, and why it has ended any faults."""
        for news in verdict.news:
            self._add(news)
        for news in verdict.repeats:
            reports = self._waiting.get(_key(news))
            if reports and len(reports.news) < MAX_PROCESSES:
                reports.news.append(news)
        for key, reports in list(self._waiting.items()):
            last = reports.news[-1].event
            if not verdict.has_log or last.log_line or last.xid is None:
                self._store_xid(key)
        for gpu, message in verdict.endings:
            event = new_event(gpu, pb.EVENT_KIND_HEALTH, EventCode.FAULTS_CLEARED, message)
            self._store.add_event(event)

    def flush(self) -> None:
        for key in list(self._waiting):
            self._store_xid(key)

    def _add(self, news: News) -> None:
        gpu, reported, processes = news.gpu, news.event, []
        if gpu and not reported.is_backlog:
            log.warning("GPU %d (%s): %s", gpu.index, gpu.uuid, news.words.message)
            processes = self._processes.on_gpu(gpu.uuid, reported.at)
        elif not reported.is_backlog:
            log.warning("%s", news.words.message)
        if (key := _key(news)) in self._waiting:
            self._store_xid(key)
        # The line of an NVLink's XID also decides its severity, and so is worth a longer wait.
        seconds = WAIT_FOR_WORDS_SECONDS if reported.xid in NVLINK_XIDS else WAIT_FOR_LINE_SECONDS
        timer = asyncio.get_running_loop().call_later(seconds, self._store_without_line, key)
        self._waiting[key] = _Reports([news], processes, timer)

    def _store_without_line(self, key: tuple[str, str]) -> None:
        self._store_xid(key)
        self._store.sync_now()  # Followers have waited long enough.

    def _store_xid(self, key: tuple[str, str]) -> None:
        news, seen, timer = self._waiting.pop(key)
        timer.cancel()
        # A line's words can say whether the XID is fatal, which NVML's report of it cannot.
        worded = max(news, key=lambda each: (each.is_fatal, each.event.is_fatal is not None))
        gpu, words = news[0].gpu, worded.words
        event = new_event(gpu, pb.EVENT_KIND_XID, words.code, words.message, words.remedy)
        event.severity = _severity(worded)
        event.event_time.FromNanoseconds(news[0].event.time_ns)
        named = (self._named_process(each, seen) for each in news)
        processes: dict[tuple[int, str], Process] = {}
        for process in (*filter(None, named), *seen):
            processes.setdefault((process.pid, process.mig_uuid), process)
        event.processes.extend(list(processes.values())[:MAX_PROCESSES])
        self._store.add_event(event)

    def _named_process(self, news: News, seen: list[Process]) -> Process | None:
        """Return the process that a line names, unless it may be of a hidden MIG device."""
        gpu, line = news.gpu, news.event.log_line
        if not (gpu and isinstance(line, LineWithProcess)):
            return None
        process = Process(pid=line.pid, name=line.name or None)
        if known := next((each for each in seen if each.pid == line.pid), None):
            process.MergeFrom(known)
            return process
        process.mig_uuid = _mig_uuid(gpu, line.mig_instance)
        return process if process.mig_uuid or self._is_whole(gpu) else None


def _key(news: News) -> tuple[str, str]:
    return news.gpu.uuid if news.gpu else "", news.words.code


def _severity(news: News) -> Severity.ValueType:
    if news.is_fatal:
        return SEVERITY_ERROR
    event = news.event
    is_excused = event.is_fatal is False or event.xid is None or event.xid in HARMLESS_XIDS
    return SEVERITY_INFO if is_excused or event.kind is DriverEventKind.SXID else SEVERITY_WARNING


def _mig_uuid(gpu: Gpu, instance: tuple[int, int | None] | None) -> str:
    """Return the MIG device that a line's instance IDs are certain to mean, or ""."""
    for device in gpu.mig_devices if instance else ():
        ids = mig_instance_ids(device)
        # With a profile like 1c.3g.20gb, the GPU instance has other devices too.
        is_alone = device.profile and "c." not in device.profile
        if instance == ids or (is_alone and instance == (ids[0], None)):
            return device.uuid
    return ""
