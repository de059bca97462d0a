"""The pipeline's health step, with its sources besides NVML: the state and the kernel log."""

import asyncio
from collections.abc import Callable, Sequence

import anyio

from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health import report
from gpustat_svc.agent.health.kernel_log import KernelLog
from gpustat_svc.agent.health.stored_faults import StoredState
from gpustat_svc.agent.health.tracker import HealthTracker
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.records import KnownGpu
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.config_pb2 import GpuFiltering, HealthMonitoring
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# How long the first reading waits for the stored faults and the kernel log's old lines.
STARTUP_TIMEOUT_SECONDS = 2.0
# After these faults, the driver may no longer list a GPU at all.
_GONE_CODES = frozenset({"XID_79", ConditionCode.GPU_UNAVAILABLE})


class NodeHealth:
    """Judges the visible GPUs. `changed` is set when their health may differ between readings."""

    def __init__(
        self,
        settings: NodeSettings,
        hostname: str,
        filtering: GpuFiltering,
        store: StateStore,
        clock: Clock,
        on_event: Callable[[Gpu, DriverEvent], None],
    ) -> None:
        self.changed = asyncio.Event()
        self._settings = settings
        self._hostname = hostname
        self._filtering = filtering
        self._store = store
        self._clock = clock
        store.subscribe(self.changed.set)
        # Each gVisor sandbox makes up a boot ID, so a new one does not show that the host rebooted.
        self._boot_id = "" if proc.in_gvisor() else proc.host_boot_id(settings.host_root)
        self._tracker = HealthTracker(settings.fatal_xids, store, self._boot_id, clock, on_event)
        path = settings.kernel_log
        may_read = path and not (settings.read_only and path.is_fifo())
        self._kernel_log = (
            KernelLog(path, clock, self._on_log_events) if path and may_read else None
        )
        self._remembered: set[tuple[str, int, str]] = set()
        self._stored = StoredState(store.records, clock.monotonic())
        self._started = False

    async def run(self) -> None:
        if self._kernel_log:
            await self._store.sync(STARTUP_TIMEOUT_SECONDS)  # The inbox needs the stored cursors.
            await self._kernel_log.run()

    def on_driver_event(self, event: DriverEvent) -> None:
        self._tracker.inbox.add([event])
        self.changed.set()

    async def stored_state(self) -> StoredState:
        """Return the records as they are now. The first call waits for them to be loaded."""
        if not self._started:
            with anyio.move_on_after(STARTUP_TIMEOUT_SECONDS):
                await self._store.sync(STARTUP_TIMEOUT_SECONDS)
                if self._kernel_log:
                    await self._kernel_log.ready.wait()
            self._started = True
        if self._stored.records is not self._store.records:
            self._stored = StoredState(self._store.records, self._clock.monotonic())
        return self._stored

    def add_reading(
        self,
        gpus: Sequence[Gpu],
        header: Snapshot,
        freshness: Freshness,
        earlier: StoredState,
        *,
        node_has_mig: bool,
    ) -> None:
        """Take note of a reading. `earlier` is the result of `stored_state` from before it."""
        for gpu in gpus:
            if gpu.uuid and (gpu.uuid, gpu.index, gpu.pci_bus_id) not in self._remembered:
                self._remembered.add((gpu.uuid, gpu.index, gpu.pci_bus_id))
                place = (gpu.index, gpu.pci_bus_id, self._hostname, self._boot_id)
                self._store.put(KnownGpu(gpu.uuid, self._clock.time_ns(), *place))
        self._tracker.add_reading(gpus, header, freshness, earlier, node_has_mig=node_has_mig)

    async def judge(self, gpus: Sequence[Gpu], header: Snapshot) -> bool:
        """Set each GPU's `health`, and return whether that changed any.

        A new fault is stored first, so that one which a caller has seen outlasts a crash.
        """
        # Since an earlier boot, another card may have been put at an unreadable GPU's address.
        unreadable = self.unreadable_gpus(gpus, header, self._boot_id)
        self._tracker.take_events([*gpus, *unreadable])
        await self._store.save_new_records()
        return self._tracker.write(gpus)

    def unreadable_gpus(
        self, gpus: Sequence[Gpu], header: Snapshot, boot_id: str | None = None
    ) -> list[Gpu]:
        """Return the GPUs that this host had before, but that the driver cannot identify now.

        A GPU that is simply absent may be another container's, so it counts only if it is known to
        have failed. If any GPU is hidden from this server or denied to it, the list is empty,
        because a remembered GPU could then be one that the server must not show.
        """
        records, uuids = self._store.records, {gpu.uuid for gpu in gpus}
        if uuids.issuperset(records.gpus) or self._hides_gpus(gpus, header):
            return []
        is_incomplete = header.error.code or "" in uuids
        return [
            Gpu(uuid=known.uuid, index=known.gpu_index, pci_bus_id=known.pci_bus_id)
            for known in records.gpus.values()
            if known.uuid not in uuids
            and known.hostname == self._hostname
            and boot_id in (None, known.boot_id)
            and (is_incomplete or not _GONE_CODES.isdisjoint(records.faults(known.uuid)))
        ]

    def report(self, publication: Publication) -> HealthMonitoring:
        gpus = () if publication.error_code else publication.gpus
        monitoring = HealthMonitoring(findings=report.condition_findings(gpus, self._tracker))
        if not publication.error_code and all(gpu.uuid for gpu in gpus):
            vanished = self.unreadable_gpus(gpus, publication.header, self._boot_id)
            monitoring.findings.extend(map(report.vanished_finding, vanished))
        if self._settings.state_dir:
            monitoring.state_dir = valid_unicode(str(self._settings.state_dir.absolute()))
        if self._kernel_log and self._kernel_log.finding:
            monitoring.findings.append(self._kernel_log.finding)
        elif self._kernel_log:
            monitoring.kernel_log = valid_unicode(str(self._kernel_log.path))
        if not (monitoring.kernel_log or self._settings.simulate):
            monitoring.findings.extend(report.unheard_xid_findings(gpus))
        monitoring.findings.extend(self._store.findings)
        return monitoring

    def _on_log_events(self, events: list[DriverEvent], is_caught_up: bool) -> None:
        self._tracker.inbox.add_from_log(events, is_caught_up)
        self.changed.set()

    def _hides_gpus(self, gpus: Sequence[Gpu], header: Snapshot) -> bool:
        codes = {header.error.code, *(c.code for gpu in gpus for c in gpu.health.conditions)}
        return (
            self._filtering.filtering_active
            or self._filtering.nvidia_visible_devices not in ("", "all")
            or not codes.isdisjoint((Code.DRIVER_DENIED, ConditionCode.ACCESS_DENIED))
        )
