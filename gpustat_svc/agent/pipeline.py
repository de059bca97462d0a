"""The way from the driver to a published snapshot. Start at `Pipeline._take_reading`."""

import asyncio
import copy
import math
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import anyio

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import schedule
from gpustat_svc.agent.driver.poller import Poller
from gpustat_svc.agent.driver.schedule import Fields
from gpustat_svc.agent.driver.simulated import SimulatedSource
from gpustat_svc.agent.driver.single_flight import SingleFlight
from gpustat_svc.agent.driver.source import DriverEvent, Source, SourceCallbacks
from gpustat_svc.agent.driver.supervisor import NvmlSource
from gpustat_svc.agent.events.recorder import EventRecorder
from gpustat_svc.agent.health.monitor import NodeHealth
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.device_index import DeviceIndex
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.snapshots.visibility import Visibility
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.agent.tenants.monitor import Tenants
from gpustat_svc.model.devices import is_late
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# In these situations the driver is polled at least this often, whatever --interval says.
PERIOD_WITH_QUEUE_SECONDS = 0.1  # Freed memory should go to the next waiter quickly.
PERIOD_WHILE_LATE_SECONDS = 0.25  # A GPU that did not answer in time should soon be asked again.
PERIOD_WHILE_FAILING_SECONDS = 1.0  # The end of an outage or a hang should soon be noticed.
_PERIODS_WITH_QUEUE = {
    schedule.FOR_WAITERS: PERIOD_WITH_QUEUE_SECONDS,
    schedule.FOR_FIT & schedule.POLLED: 1.0,
    schedule.FOR_FIT: schedule.SETTINGS_PERIOD_SECONDS,
}


class Pipeline:
    """Takes readings, turns each into a `Publication`, and passes that to its listeners."""

    def __init__(
        self, settings: NodeSettings, environment: Mapping[str, str], clock: Clock
    ) -> None:
        self.clock = clock
        # In a pod, the host name is the pod's. By convention, NODE_NAME holds the node's.
        hostname = valid_unicode(environment.get("NODE_NAME") or socket.gethostname())
        self._reads = SingleFlight()
        # Each part that can need a new reading gets this function, which returns at once.
        request_reading = self._reads.request
        self.poller = Poller(request_reading, settings.interval)
        self._index = DeviceIndex()
        self.visibility = Visibility(environment, settings.visibility_rule)
        self.state = StateStore(settings.state_dir, hostname, clock, read_only=settings.read_only)
        self._recorder = EventRecorder(self.state, clock)
        self.health = NodeHealth(
            settings, hostname, self.visibility.state, self.state, clock, self._on_xid
        )
        callbacks = SourceCallbacks(self.health.on_driver_event, request_reading)
        self.source: Source = (
            SimulatedSource(callbacks, settings.simulated_layout)
            if settings.simulate
            else NvmlSource(callbacks, settings.pause_file)
        )
        self.tenants = Tenants(settings, self.visibility.state, clock)
        self.leases = Leases(
            settings.lease_grace, partial(request_reading, schedule.FOR_FIT), clock
        )
        self._listeners: list[Callable[[Publication], None]] = [self._recorder.record]
        self._publishing = asyncio.Lock()
        self._latest: Publication | None = None
        self._sampled_at = dict.fromkeys(schedule.ALL, -math.inf)  # By field, in `_latest`.
        # These are the last two readings that sampled NVLink traffic, for its rate in /metrics.
        self.traffic_readings: deque[Publication] = deque(maxlen=2)
        self._constant_fields = Snapshot(
            hostname=hostname, filtering_active=self.visibility.state.filtering_active
        )
        self._constant_fields.server_start_time.FromNanoseconds(self.clock.time_ns())
        self._constant_fields.poll_interval.FromNanoseconds(round(settings.interval * 1e9))

    def subscribe(self, listener: Callable[[Publication], None]) -> None:
        """Have a function called with each publication. It must not block."""
        self._listeners.append(listener)

    async def run(self) -> None:
        """Poll, and take the readings that callers ask for, until cancelled."""
        self.leases.grace.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.poller.run)
            tasks.start_soon(self.source.run)
            tasks.start_soon(self.state.run)
            tasks.start_soon(self.health.run)
            tasks.start_soon(self.leases.grace.watch_for_stalls)
            tasks.start_soon(self._publish_health_changes)
            tasks.start_soon(self.tenants.run, partial(self._reads.request, schedule.FOR_FIT))
            tasks.start_soon(self._reads.run, self._take_reading)

    async def get(
        self, max_age: float | None = None, fields: Fields = schedule.ALL, *, patient: bool = False
    ) -> Publication:
        """Return the latest publication, after a reading if these fields are over `max_age` old.

        A `patient` caller causes no reading, but waits for the next poll.
        """
        if self._latest and max_age is None:
            return self._latest
        not_before = -math.inf if max_age is None else self.clock.monotonic() - max_age
        while True:
            stale = frozenset(field for field in fields if self._sampled_at[field] < not_before)
            if self._latest and self._latest.started_at >= not_before and not stale:
                return self._latest
            if patient:
                self.poller.add_to_next_poll(stale)
                await self._reads.wait_unasked()
            else:
                await self._reads.wait(not_before, fields if stale else stale)

    async def _take_reading(self, started_at: float, fields: Fields) -> None:
        """Sample these fields and publish a snapshot. `started_at` is now, in monotonic time."""
        sample_time_ns = self.clock.time_ns()

        # 1. Read the driver. It can clear only the faults that were known before it began.
        known_before = await self.health.stored_records()
        reading = await self.source.read(fields)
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
            self.tenants.set_gpus(gpus, all_gpus)
            ledger = self._open_ledger(gpus)

            # 6. Leases: charge the held ones to the accounts, and serve the queue from the rest.
            self._recorder.record_leases(self.leases.apply(ledger, header, started_at), gpus)

            # 7. Publish.
            self._sampled_at.update(dict.fromkeys(fields, started_at))
            publication = self._publish(header, ledger, started_at)
            if "nvlink" in fields:
                self.traffic_readings.append(publication)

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
                    ledger = self._open_ledger(gpus)
                    changes = self.leases.apply(ledger, header, latest.started_at)
                    self._recorder.record_leases(changes, gpus)
                    self._publish(header, ledger, latest.started_at)

    def _open_ledger(self, gpus: Sequence[Gpu]) -> Ledger:
        """Return the accounts of the visible devices, with their workloads but no leases yet."""
        replicas = self.tenants.replicas
        return Ledger(gpus, self.tenants.attributions, replicas.placements, replicas.asked_at_ns)

    def _on_xid(self, gpu: Gpu, event: DriverEvent) -> None:
        self._recorder.record_xid(gpu, event)
        if not (event.log_line and event.log_line.is_backlog):
            self._reads.request(schedule.SETTINGS)  # The error counters have probably changed.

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

    def _publish(self, header: Snapshot, ledger: Ledger, started_at: float) -> Publication:
        ledger.write_sharing()
        header.sequence = self._latest.header.sequence + 1 if self._latest else 1
        self._latest = Publication(header, ledger.gpus, started_at, self._latest)
        for listener in self._listeners:
            listener(self._latest)
        self.poller.set_urgent_periods(self._urgent_periods(self._latest))
        return self._latest

    def _urgent_periods(self, publication: Publication) -> Mapping[Fields, float]:
        """Return how often some fields must be read in the node's state, whatever --interval is."""
        if self.leases.has_queue:
            return _PERIODS_WITH_QUEUE
        summaries = publication.health_summaries.values()
        any_hung = any(ConditionCode.UNRESPONSIVE in codes for _state, codes in summaries)
        # The worker reads a GPU in full after it has failed, so a few fields are enough for these.
        if publication.error_code or any_hung:
            return {schedule.MEMORY: PERIOD_WHILE_FAILING_SECONDS}
        if any(map(is_late, publication.gpus)):
            return {schedule.MEMORY: PERIOD_WHILE_LATE_SECONDS}
        if publication.header.recovering:  # A snapshot should show when the grace period ends.
            left = self.leases.grace.ends_at - publication.started_at
            return {schedule.MEMORY: max(PERIOD_WITH_QUEUE_SECONDS, left)}
        return {}
