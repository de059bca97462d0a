"""The way from the driver to a published snapshot. Start at `Pipeline._take_reading`."""

import asyncio
import copy
import math
import socket
import time
from collections.abc import Callable, Mapping

import anyio

from gpustat_svc.capacity.leases import Leases
from gpustat_svc.capacity.ledger import Ledger
from gpustat_svc.errors import ConditionCode
from gpustat_svc.model.devices import is_late
from gpustat_svc.node.event_recorder import EventRecorder
from gpustat_svc.node.health import NodeHealth
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.node.tenants import Tenants
from gpustat_svc.sources.nvml import NvmlSource
from gpustat_svc.sources.simulated import SimulatedSource
from gpustat_svc.sources.source import Source, SourceCallbacks
from gpustat_svc.state.store import StateStore
from gpustat_svc.telemetry.device_index import DeviceIndex
from gpustat_svc.telemetry.poller import Poller
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.telemetry.single_flight import SingleFlight
from gpustat_svc.telemetry.visibility import Visibility
from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# In these situations the driver is polled at least this often, whatever --interval says.
PERIOD_WITH_QUEUE_SECONDS = 0.1  # Freed memory should go to the next waiter quickly.
PERIOD_WHILE_LATE_SECONDS = 0.25  # A GPU that did not answer in time should soon be asked again.
PERIOD_WHILE_FAILING_SECONDS = 1.0  # The end of an outage or a hang should soon be noticed.


class Pipeline:
    """Takes readings, turns each into a `Publication`, and passes that to its listeners."""

    def __init__(self, settings: NodeSettings, environment: Mapping[str, str]) -> None:
        # In a pod, the host name is the pod's. By convention, NODE_NAME holds the node's.
        hostname = valid_unicode(environment.get("NODE_NAME") or socket.gethostname())
        self._reads = SingleFlight()
        # Each part that can need a new reading gets this function, which returns at once.
        request_reading = self._reads.request
        self.poller = Poller(request_reading, settings.interval)
        self._index = DeviceIndex()
        self.visibility = Visibility(environment, settings.visibility_rule)
        self.state = StateStore(settings.state_dir, hostname, read_only=settings.read_only)
        self._recorder = EventRecorder(self.state)
        self.health = NodeHealth(
            settings, hostname, self.visibility.state, self.state, self._recorder.record_xid
        )
        callbacks = SourceCallbacks(self.health.on_driver_event, request_reading)
        self._source: Source = (
            SimulatedSource() if settings.simulate else NvmlSource(callbacks, settings.pause_file)
        )
        self.tenants = Tenants(settings, self.visibility.state)
        self.leases = Leases(settings.lease_grace, request_reading)
        self._listeners: list[Callable[[Publication], None]] = [self._recorder.record]
        self._publishing = asyncio.Lock()
        self._latest: Publication | None = None
        # This comes from the reading before the latest, so that /metrics can compute rates.
        self.previous: Publication | None = None
        self._constant_fields = Snapshot(
            hostname=hostname, filtering_active=self.visibility.state.filtering_active
        )
        self._constant_fields.server_start_time.FromNanoseconds(time.time_ns())

    def subscribe(self, listener: Callable[[Publication], None]) -> None:
        """Have a function called with each publication. It must not block."""
        self._listeners.append(listener)

    async def run(self) -> None:
        """Poll, and take the readings that callers ask for, until cancelled."""
        self.leases.grace.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.poller.run)
            tasks.start_soon(self._source.run)
            tasks.start_soon(self.state.run)
            tasks.start_soon(self.health.run)
            tasks.start_soon(self.leases.grace.watch_for_stalls)
            tasks.start_soon(self._publish_health_changes)
            tasks.start_soon(self.tenants.run, self._reads.request)
            tasks.start_soon(self._reads.run, self._take_reading)

    async def get(self, max_age: float | None = None) -> Publication:
        """Return the latest publication, after a new reading if it is older than `max_age`."""
        not_before = -math.inf if max_age is None else time.monotonic() - max_age
        while not self._latest or self._latest.started_at < not_before:
            await self._reads.wait(not_before)
        return self._latest

    async def _take_reading(self, started_at: float) -> None:
        """Take one reading and publish it. `started_at` is now, on the monotonic clock."""
        sample_time_ns = time.time_ns()

        # 1. Read the driver. It can clear only the faults that were known before it began.
        known_before = await self.health.stored_records()
        reading = await self._source.read()
        header = self._header(reading, sample_time_ns)

        async with self._publishing:
            # 2. Index: give each GPU its permanent index, and list those that have vanished.
            all_gpus = self._index.assign(reading)

            # 3. Filter: drop what CUDA_VISIBLE_DEVICES hides, so that no later step can reveal it.
            synthetic_indices = self._index.synthetic_indices
            gpus = self.visibility.apply(all_gpus, reading.driver_version, synthetic_indices)

            # 4. Health: judge each GPU by this reading, its XIDs, and its stored faults and cordon.
            has_mig = any(gpu.mig_enabled for gpu in all_gpus)
            self.health.add_reading(gpus, header, known_before, node_has_mig=has_mig)
            await self.health.judge(gpus, header)

            # 5. Tenants: add up each device's memory in an account, by the pods and jobs using it.
            await self.tenants.look_up_processes(gpus, simulated=reading.simulated)
            ledger = self.tenants.open_ledger(gpus, all_gpus)

            # 6. Leases: charge the held ones to the accounts, and serve the queue from the rest.
            self._recorder.record_leases(self.leases.apply(ledger, header, started_at), gpus)

            # 7. Publish.
            self.previous = self._latest
            self._publish(header, ledger, started_at)

    async def _publish_health_changes(self) -> None:
        """Publish each XID or cordon at once, by repeating steps 4 to 7 on the latest reading.

        A new reading could take seconds, because calls to a faulty GPU often hang.
        """
        while True:
            await self.health.changed.wait()
            async with self._publishing:
                self.health.changed.clear()
                if not (latest := self._latest):
                    continue
                header, gpus = copy.deepcopy(latest.header), copy.deepcopy(latest.gpus)
                # An XID on a hidden GPU must not even change the sequence number.
                if await self.health.judge(gpus, header):
                    ledger = self.tenants.open_ledger(gpus)
                    changes = self.leases.apply(ledger, header, latest.started_at)
                    self._recorder.record_leases(changes, gpus)
                    self._publish(header, ledger, latest.started_at)

    def _header(self, reading: Snapshot, sample_time_ns: int) -> Snapshot:
        """Return the fields of a snapshot that are about the node and not about one GPU."""
        header = Snapshot(
            driver_version=reading.driver_version,
            cuda_version=reading.cuda_version,
            simulated=reading.simulated,
            error=reading.error if reading.HasField("error") else None,
        )
        header.MergeFrom(self._constant_fields)
        header.sample_time.FromNanoseconds(sample_time_ns)
        return header

    def _publish(self, header: Snapshot, ledger: Ledger, started_at: float) -> None:
        ledger.write_sharing()
        header.sequence = self._latest.header.sequence + 1 if self._latest else 1
        self._latest = Publication(header, ledger.gpus, started_at, self._latest)
        for listener in self._listeners:
            listener(self._latest)
        self.poller.set_urgent_period(self._urgent_period(self._latest))

    def _urgent_period(self, publication: Publication) -> float:
        """Return the longest time that may pass before the next reading, in the node's state."""
        if self.leases.has_queue:
            return PERIOD_WITH_QUEUE_SECONDS
        summaries = publication.health_summaries.values()
        any_hung = any(ConditionCode.UNRESPONSIVE in codes for _state, codes in summaries)
        if publication.error_code or any_hung:
            return PERIOD_WHILE_FAILING_SECONDS
        if any(map(is_late, publication.gpus)):
            return PERIOD_WHILE_LATE_SECONDS
        if publication.header.recovering:  # A snapshot should show when the grace period ends.
            return max(
                PERIOD_WITH_QUEUE_SECONDS, self.leases.grace.ends_at - publication.started_at
            )
        return math.inf
