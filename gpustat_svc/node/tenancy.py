"""Adds to each reading who shares the GPUs, and settles the leases against it."""

from collections.abc import Sequence
from pathlib import Path

import anyio

from gpustat_svc.capacity.account import Reservation
from gpustat_svc.capacity.leases import Leases
from gpustat_svc.capacity.ledger import Ledger
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.sharing.attribution.names import ProcessNames
from gpustat_svc.sharing.attribution.owners import Attribution, Attributor, owners_of
from gpustat_svc.sharing.replicas.config_files import SharingPaths
from gpustat_svc.sharing.replicas.monitor import ReplicaMonitor
from gpustat_svc.telemetry.feed import Feed
from gpustat_svc.telemetry.publisher import Annotator
from gpustat_svc.telemetry.visibility import Visibility
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.config_pb2 import TimeSlicing
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

POLL_PERIOD_WITH_QUEUE = 0.1
# How long the first reading waits for the sources, so that it does not show held GPUs as idle.
STARTUP_TIMEOUT_SECONDS = 3.0


class Tenancy(Annotator):
    def __init__(self, settings: NodeSettings, visibility: Visibility, feed: Feed) -> None:
        host_root = settings.host_root or Path("/")
        self.attributor = Attributor(host_root)
        self._names = ProcessNames(host_root)
        self.leases = Leases(settings.lease_grace, feed.on_change)
        self._monitor = ReplicaMonitor(
            SharingPaths(
                host_root,
                settings.kubelet_socket,
                settings.device_plugin_config,
                settings.device_plugin_config_key or "",
                settings.node_labels,
            )
        )
        self._visibility = visibility
        self._feed = feed
        self._waited = False
        self._simulated: dict[int, Attribution] = {}
        feed.annotator = self

    async def run(self) -> None:
        self.leases.open()
        await self._monitor.run(self._on_placements)

    def time_slicing(self) -> TimeSlicing:
        return self._monitor.report()

    async def identify(self, reservation: Reservation, process: ProcessRef | None) -> None:
        """Verify the process that owns it, and find out which pod its owner is or runs in."""
        if process and (attribution := await self.attributor.verify(process)):
            reservation.owner, reservation.workload = attribution.owners[0], attribution.workload
        elif (
            reservation.workload
            and reservation.workload.pod_uid
            and not reservation.workload.pod_name
        ):
            reservation.workload = await self.attributor.with_pod_name(reservation.workload)

    async def prepare(self, reading: Snapshot) -> None:
        if not self._waited:
            with anyio.move_on_after(STARTUP_TIMEOUT_SECONDS):
                await self._monitor.ready.wait()
            self._waited = True
        processes = [process for gpu in reading.gpus for process in gpu.processes]
        if reading.simulated:  # Its PIDs are made up, and may be strangers' here.
            self._simulated = {
                p.pid: Attribution((*owners_of(p.workload),), p.workload, certain=True)
                for p in processes
                if p.HasField("workload")
            }
            return
        await self._names.fill(reading.gpus)
        await self.attributor.cache.refresh({process.pid for process in processes})
        for process in processes:
            if workload := self.attributor.cache.get(process.pid).workload:
                process.workload.CopyFrom(workload)

    def annotate(self, header: Snapshot, gpus: Sequence[Gpu], began: float) -> None:
        state = self._visibility.state
        seen_driver = state.HasField("total_system_gpus")
        self._monitor.look_at(gpus, all_shown=not state.filtering_active, seen_driver=seen_driver)
        attribution_of = self._simulated_origin if header.simulated else self.attributor.cache.get
        ledger = Ledger(gpus, attribution_of, self._monitor.placements)
        self.leases.settle(ledger, header, began)
        ledger.describe(self._monitor.asked_at_ns)
        self._feed.hurry(POLL_PERIOD_WITH_QUEUE if self.leases.has_queue else None)

    def _on_placements(self) -> None:
        if self._waited:  # Otherwise the first reading is yet to come, and will have them.
            self._feed.on_change()

    def _simulated_origin(self, pid: int) -> Attribution:
        return self._simulated.get(pid, Attribution(certain=True))
