"""The pipeline's health step. It gathers the evidence for verdicts.py, and acts on the verdict."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import anyio

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc._base.text import valid_unicode
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health import report, verdicts, wording, xids
from gpustat_svc.agent.health.allocation import Allocation, PciState, read_bus
from gpustat_svc.agent.health.history import (
    Evidence,
    HealthVerdict,
    News,
    NodeHistory,
    NodeReading,
    Policy,
)
from gpustat_svc.agent.health.inbox import NODE, Inbox
from gpustat_svc.agent.health.kernel_log import KernelLog
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.health.known_gpus import KnownGpuWriter
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.records import node_key
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.config_pb2 import HealthMonitoring
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_UNKNOWN, Condition, Gpu, Health, Snapshot

# How long the first reading waits for the stored faults and the kernel log's old lines.
STARTUP_TIMEOUT_SECONDS = 2.0
# While some GPU is absent, the PCI bus is read this often, and a reading waits this long for that.
BUS_PERIOD_SECONDS, BUS_TIMEOUT_SECONDS = 60.0, 1.0


class NodeHealth:
    """Judges the node and its visible GPUs. `changed` is set when that is due between readings."""

    def __init__(
        self,
        settings: NodeSettings,
        hostname: str,
        environment: Mapping[str, str],
        store: StateStore,
        clock: Clock,
        on_verdict: Callable[[HealthVerdict], None],
    ) -> None:
        self.changed = asyncio.Event()
        self._settings = settings
        self._store = store
        self._clock = clock
        self._on_verdict = on_verdict
        store.subscribe(self.changed.set)
        boot_id = proc.trusted_boot_id(settings.host_root)
        is_default = set(settings.fatal_xids) == set(xids.FATAL_XIDS)
        fatal_xids = xids.FATAL_IN_CATALOGUE if is_default else settings.fatal_xids
        self.policy = Policy(hostname, boot_id, fatal_xids, is_default, settings.expect_gpus)
        self._history = NodeHistory()
        self._inbox = Inbox(store, boot_id, clock)
        path = settings.kernel_log
        may_read = path and not (settings.read_only and path.is_fifo())
        self._kernel_log = (
            KernelLog(path, settings.host_root, clock, self._on_log_events)
            if path and may_read
            else None
        )
        self._reading: NodeReading  # That of the latest reading.
        self._known_gpus = KnownGpuWriter(self.policy, store, self._inbox, clock)
        self._bus_thread = JobThread("PCI bus")
        self._bus_job: asyncio.Future[dict[str, PciState]] | None = None
        self._bus_due_at = -math.inf
        self._allocation = Allocation(environment, boot_id, {})
        self._timer: asyncio.TimerHandle | None = None
        self._started_ns = clock.time_ns()
        self._is_started = False

    async def run(self) -> None:
        if self._kernel_log:
            await self._store.sync(STARTUP_TIMEOUT_SECONDS)  # The inbox needs the stored cursors.
            await self._kernel_log.run()

    def on_driver_event(self, event: DriverEvent) -> None:
        self._inbox.add([event])
        self.changed.set()

    async def wait_until_started(self) -> None:
        """Wait briefly for the stored faults and the log's old lines, the first time only."""
        if not self._is_started:
            with anyio.move_on_after(STARTUP_TIMEOUT_SECONDS):
                await self._store.sync(STARTUP_TIMEOUT_SECONDS)
                if self._kernel_log:
                    await self._kernel_log.ready.wait()
            self._is_started = True

    async def judge(
        self, gpus: Sequence[Gpu], header: Snapshot, reading: NodeReading | None = None
    ) -> None:
        """Set the health of the GPUs and the node. `reading` is given with each new reading.

        A new fault is stored first, so that one which a caller has seen outlasts a crash.
        """
        self._reading = reading or self._reading
        self._known_gpus.update(gpus, self._reading.gpus)
        # Since an earlier boot, another card may have been put at an unreadable GPU's address.
        judged = [*gpus, *self.unreadable_gpus(gpus, header, self.policy.boot_id)]
        await self._read_bus_if_needed()
        events, old_news = self._take_events(judged)
        evidence = Evidence(
            self._clock.monotonic(),
            self._clock.time_ns(),
            judged,
            self._reading,
            reading is not None,
            events,
            self._store.records,
            self._store.loaded_at,
            self._why_faults_are_unknown(),
            bool(self._kernel_log and not self._kernel_log.finding),
            self._allocation,
        )
        verdict = verdicts.judge(self.policy, self._history, evidence)
        verdict.news[:0] = old_news
        self._store.apply(verdict.changes)
        self._on_verdict(verdict)
        self._judge_again_at(verdict.changes_at)
        await self._store.save_new_records()
        for gpu, health in zip(gpus, verdict.health, strict=False):
            gpu.health.CopyFrom(health)
        del header.conditions[:]
        header.conditions.extend(verdict.node_conditions)

    def unreadable_gpus(
        self, gpus: Sequence[Gpu], header: Snapshot, boot_id: str | None = None
    ) -> list[Gpu]:
        """Return the GPUs that this host had before, but that the driver cannot identify now.

        A GPU that is simply absent may be another container's, so it counts only if it is known to
        have failed. If any GPU is hidden from this server or denied to it, the list is empty,
        because a remembered GPU could then be one that the server must not show.
        """
        records = self._store.records
        absent = verdicts.absent_gpus(self.policy, records, gpus)
        if not absent or self.hides_gpus(gpus, header):
            return []
        is_incomplete = header.error.code or not all(gpu.uuid for gpu in gpus)
        missing = self._missing_addresses()
        unread = Health(state=HEALTH_STATE_UNKNOWN)
        return [
            Gpu(uuid=known.uuid, index=known.gpu_index, pci_bus_id=known.pci_bus_id, health=unread)
            for address, known in absent.items()
            if boot_id in (None, known.boot_id)
            if is_incomplete
            or address in missing
            or verdicts.has_gone(self.policy, records, known.uuid)
        ]

    def hides_gpus(self, gpus: Sequence[Gpu], header: Snapshot) -> bool:
        """Return whether some of the host's GPUs may be hidden from this server, or denied."""
        codes = {header.error.code, *(c.code for gpu in gpus for c in gpu.health.conditions)}
        is_denied = not codes.isdisjoint((Code.DRIVER_DENIED, ConditionCode.ACCESS_DENIED))
        return is_denied or self._allocation.is_partial

    def forget_xids(self, uuid: str) -> None:
        """End a simulated GPU's degradations. No real repair ends them early."""
        history = self._history.gpus[uuid]
        history.degradations.clear()
        history.heard.clear()  # Otherwise the same XID would count as a repeat if it came again.

    def report(self, publication: Publication) -> HealthMonitoring:
        header, gpus = publication.header, () if publication.error_code else publication.gpus
        monitoring = HealthMonitoring(findings=report.node_findings(header))
        monitoring.findings.extend(report.gpu_findings(gpus, self.policy, self._store.records))
        if self._settings.read_only and self._store.has_unsaved_faults:
            for finding in (f for f in monitoring.findings if "clear-faults" in f.fix):
                finding.fix += " That works only once a server has run and stored the fault."
        if not publication.error_code and all(gpu.uuid for gpu in gpus):
            vanished = self.unreadable_gpus(gpus, header, self.policy.boot_id)
            monitoring.findings.extend(map(report.vanished_finding, vanished))
        if self._settings.state_dir:
            monitoring.state_dir = valid_unicode(str(self._settings.state_dir.absolute()))
        if (log := self._kernel_log) and log.finding:
            monitoring.findings.append(log.finding)
        elif log:
            monitoring.kernel_log = valid_unicode(str(log.path))
        if log and log.rotated_finding:
            monitoring.findings.append(log.rotated_finding)
        if log and log.unclear_count:
            monitoring.findings.append(report.unclear_lines_finding(log.path, log.unclear_count))
        if not (monitoring.kernel_log or self._settings.simulate):
            monitoring.findings.extend(report.unheard_xid_findings(gpus))
        monitoring.findings.extend(self._store.findings)
        return monitoring

    def _take_events(self, gpus: Sequence[Gpu]) -> tuple[dict[str, list[DriverEvent]], list[News]]:
        """Return the events for `Evidence`, and the log's old ones, which are only to be listed."""
        events: dict[str, list[DriverEvent]] = {}
        old_news: list[News] = []
        for gpu in (*(gpu for gpu in gpus if gpu.uuid), None):
            uuid, address = node_key(self.policy.hostname), NODE
            if gpu:
                known = self._store.records.gpus.get(uuid := gpu.uuid)
                bus_id = gpu.pci_bus_id or (known.pci_bus_id if known else "")
                address = bus_id and pci_address(bus_id)
            for event, is_only_history in self._inbox.take(uuid, address):
                if not is_only_history:
                    events.setdefault(gpu.uuid if gpu else "", []).append(event)
                elif event.kind is not DriverEventKind.GPU_FAILED:
                    is_fatal = event.is_fatal or event.xid in self.policy.fatal_xids
                    old_news.append(verdicts.news_of(gpu, event, is_fatal=is_fatal))
        return events, old_news

    def _why_faults_are_unknown(self) -> Condition | None:
        store, log = self._store, self._kernel_log
        # `doctor` has a finding for a database that is not its user's to read, and judges the rest.
        # `doctor` only warns if its user may not read the database.
        is_excused = self._settings.read_only and store.problem and store.problem.is_denied
        if not (store.is_loaded or is_excused):
            cause = valid_unicode(str(store.problem or "The state database is still being read."))
            remedy = "Let the server read it. To serve without it, give --no-state."
        elif log and not log.ready.is_set():
            cause = valid_unicode(f"The old lines of {log.path} are still being read.")
            remedy = "If this lasts, check --kernel-log."
        else:
            return None
        return wording.since(self._started_ns, wording.faults_unknown(cause, remedy))

    async def _read_bus_if_needed(self) -> None:
        """Bring `_allocation` up to date, if NVML leaves out a GPU that there is any word of."""
        now, gpus = self._clock.monotonic(), self._reading.gpus
        failed = self._missing_addresses() | self._inbox.failed_addresses
        absent = verdicts.absent_gpus(self.policy, self._store.records, gpus)
        if (failed or absent) and now >= self._bus_due_at and not self._bus_job:
            listed = {pci_address(gpu.pci_bus_id) for gpu in gpus}
            if not absent and failed <= listed:
                return
            read = partial(read_bus, self._settings.host_root or Path("/"), listed)
            self._bus_job = asyncio.wrap_future(self._bus_thread.submit(read))
            self._bus_due_at = now + BUS_PERIOD_SECONDS
            await asyncio.wait([self._bus_job], timeout=BUS_TIMEOUT_SECONDS)
        if self._bus_job and self._bus_job.done():
            self._allocation = self._allocation._replace(on_bus=self._bus_job.result())
            self._bus_job = None

    def _missing_addresses(self) -> set[str]:
        faults = self._store.records.node_faults(self.policy.hostname, self.policy.boot_id)
        return {fault.address for fault in faults if fault.code == ConditionCode.GPU_MISSING}

    def _judge_again_at(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        if at < math.inf:
            # The event loop's timers count whole milliseconds, and so can end a little early.
            delay = at - self._clock.monotonic() + 0.001
            self._timer = asyncio.get_running_loop().call_later(delay, self.changed.set)

    def _on_log_events(self, events: list[DriverEvent], is_caught_up: bool) -> None:
        self._inbox.add_from_log(events, is_caught_up)
        self.changed.set()
