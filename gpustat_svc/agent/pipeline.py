"""The way from the driver to a published snapshot. Start at `Pipeline._take_reading`."""

import asyncio
import copy
import logging
import math
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

import anyio

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.poller import Poller
from gpustat_svc.agent.driver.schedule import Need
from gpustat_svc.agent.driver.simulated import SimulatedSource
from gpustat_svc.agent.driver.source import Plan, Reading, Source, SourceCallbacks
from gpustat_svc.agent.driver.supervisor import NvmlSource
from gpustat_svc.agent.driver.table import Samplers
from gpustat_svc.agent.events.recorder import EventRecorder
from gpustat_svc.agent.health.history import HealthVerdict, NodeReading
from gpustat_svc.agent.health.monitor import NodeHealth
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.leases.platform import detect_platform
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.device_index import DeviceIndex
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.agent.tenants.monitor import Tenants
from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# In these situations, polls are this frequent whatever --interval says. The table's periods stay.
WITH_QUEUE = {(table.MEMORY, 0.1), (table.FIT, 1.0)}  # Freed memory should go to a waiter quickly.
WHILE_LATE = {(table.MEMORY, 0.25)}  # A GPU that did not answer in time should soon be asked again.
WHILE_FAILING = {(table.MEMORY | {"handle"}, 1.0)}  # The end of a failure should soon be noticed.
# A poll in which only gauges have changed is processed when somebody asks, or after this long.
# That must stay below the gap after which a process is no longer known to have been idle.
MAX_DEFERRAL_SECONDS = 19.5
MAX_REST_SECONDS = 0.25
# An XID has probably changed what these read.
_AFTER_XID = table.HEALTH | {"energy", "persistence_mode", "counters"}

log = logging.getLogger(__name__)


class Pipeline:
    """Takes readings, turns each into a `Publication`, and passes that to its listeners.

    `make_source` replaces the source that the settings ask for.
    """

    def __init__(
        self,
        settings: NodeSettings,
        environment: Mapping[str, str],
        clock: Clock,
        make_source: Callable[[SourceCallbacks], Source] | None = None,
    ) -> None:
        self.clock = clock
        # In a pod, the host name is the pod's. By convention, NODE_NAME holds the node's.
        hostname = valid_unicode(environment.get("NODE_NAME") or socket.gethostname())
        self.poller = Poller(settings.interval, clock)
        self._index = DeviceIndex()
        self.visibility = Visibility(environment, settings.visibility_rule)
        self.state = StateStore(settings.state_dir, hostname, clock, read_only=settings.read_only)
        self.health = NodeHealth(
            settings, hostname, environment, self.state, clock, self._on_verdict
        )
        on_change = partial(self.poller.request, ["recovery_action"])
        callbacks = SourceCallbacks(self.health.on_driver_event, on_change)
        self.source = (make_source or partial(_source, settings, clock))(callbacks)
        self.tenants = Tenants(settings, self.visibility.state, clock)
        self.recorder = EventRecorder(
            self.state,
            settings,
            environment,
            self.health.policy,
            self.visibility,
            self.tenants.idleness,
        )
        request_samples = partial(self.poller.request, table.FIT)
        self.leases = Leases(settings.lease_grace, request_samples, clock, self.state.locks)
        self._platform = detect_platform(settings)
        self._listeners: list[Callable[[Publication], None]] = [self.recorder.record]
        self._publishing = asyncio.Lock()
        self._latest: Publication | None = None
        # This processes the latest poll, if that has been deferred.
        self._deferred: Callable[[], Awaitable[None]] | None = None
        self._deferred_at = -math.inf  # When the last such poll began.
        self._needs_publishing = self.health.changed
        self._published = asyncio.Event()
        self._has_late_call = False
        self._constant_fields = Snapshot(
            hostname=hostname, filtering_active=self.visibility.state.filtering_active
        )
        self._constant_fields.server_start_time.FromNanoseconds(clock.time_ns())
        self._constant_fields.poll_interval.FromNanoseconds(round(settings.interval * 1e9))

    def subscribe(self, listener: Callable[[Publication], None]) -> None:
        """Have a function called with each publication. It must not block."""
        self._listeners.append(listener)

    async def run(self) -> None:
        """Poll, and take the readings that callers ask for, until cancelled."""
        self.leases.grace.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.poller.run, self._take_reading, self.source.sampler_costs)
            tasks.start_soon(self.source.run)
            tasks.start_soon(self.state.run)
            tasks.start_soon(self.health.run)
            tasks.start_soon(self.leases.grace.watch_for_stalls)
            tasks.start_soon(self.leases.others.run)
            tasks.start_soon(self._publish_changes)
            tasks.start_soon(self.tenants.run, self._on_replicas_changed)
            tasks.start_soon(self.recorder.load)
            tasks.start_soon(self.recorder.end_start)
            try:
                await anyio.sleep_forever()
            finally:  # The store's last write comes after this, once its own tasks have ended.
                self.recorder.save(self._deferred_at)

    async def get(
        self, max_age: float | None = None, samplers: Samplers = table.ALL, *, patient: bool = False
    ) -> Publication:
        """Return the latest publication, after a reading if these samples are over `max_age` old.

        A `patient` caller causes no reading, but waits for the next poll.
        """
        if self._latest and max_age is None and not self._deferred:
            return self._latest
        not_before = -math.inf if max_age is None else self.clock.monotonic() - max_age
        while True:
            if self._deferred:
                # It is processed in another task, where this call's cancellation cannot reach it.
                self._needs_publishing.set()
                await self._published.wait()
            stale: Samplers = frozenset()
            if latest := self._latest:
                stale = latest.freshness.older_than(not_before, samplers)
                if latest.started_at >= not_before and not stale:
                    return latest
            wait = self.poller.wait_for_poll if patient or not latest else self.poller.read
            await wait(stale)

    def findings(self, publication: Publication) -> list[Finding]:
        """Return what an operator should know about how the visible GPUs are read."""
        slowed = self.poller.scheduler.findings(self.source.sampler_costs())
        return [*self.source.findings(publication.gpus), *slowed]

    async def _take_reading(self, plan: Plan, is_poll: bool) -> bool:
        """Run a plan and publish a snapshot. Returns False if the reading gave way to another."""
        header = Snapshot()
        header.sample_time.FromNanoseconds(self.clock.time_ns())

        # 1. Read the driver.
        await self.health.wait_until_started()
        if not (reading := await self.source.read(plan)):
            return False
        self._has_late_call = reading.has_late_call
        freshness = Freshness(plan.started_at, reading.sample_times, is_poll)
        process = partial(self._process, reading, header, freshness)
        async with self._publishing:
            if is_poll and reading.is_routine and self._can_defer(plan.started_at):
                self._deferred, self._deferred_at = process, plan.started_at
            else:
                await process()
        return True

    async def _process(self, reading: Reading, header: Snapshot, freshness: Freshness) -> None:
        """Take a reading through the remaining steps."""
        header.MergeFrom(self._constant_fields)
        header.MergeFrom(reading.header)

        # 2. Index: give each GPU its permanent index, and list those that have vanished.
        all_gpus = self._index.assign(reading.gpus)

        # 3. Filter: drop what CUDA_VISIBLE_DEVICES hides, so that no later step can reveal it.
        gpus = self.visibility.apply(all_gpus, header.driver_version, self._index.synthetic_indices)

        # 4. Health: judge the node and each GPU by the samples, the XIDs and the stored faults.
        of_node = NodeReading(all_gpus, len(reading.gpus), header.error.code, freshness)
        await self.health.judge(gpus, header, of_node)

        # 5. Tenants: find the pods and jobs that use each device.
        await self.tenants.look_up_processes(gpus, self.leases.uids, simulated=header.simulated)
        self.leases.name_users(self.tenants.users)
        self.tenants.set_gpus(gpus, all_gpus)

        # 6 and 7. Charge and grant the leases, and publish.
        self._deferred, began_at = None, self.clock.monotonic()
        self._publish(header, gpus, freshness)
        # With many leases on a busy machine, readings would otherwise keep new calls waiting.
        self.poller.rest(min(self.clock.monotonic() - began_at, MAX_REST_SECONDS))

    def _can_defer(self, now: float) -> bool:
        """Return whether a routine poll can be left unprocessed until somebody asks for it."""
        is_recent = self._latest and now < self._latest.started_at + MAX_DEFERRAL_SECONDS
        # A stored fault is cleared by the energy counter, which is a gauge.
        has_work = self.leases.is_behind or self.state.records.has_faults
        return bool(is_recent) and self.poller.scheduler.is_idle and not has_work

    async def _publish_changes(self) -> None:
        """Publish a deferred poll once it is wanted, and each XID or cordon at once.

        Those repeat steps 4 to 7 on the latest reading. A new reading could take seconds, because
        calls to a faulty GPU often hang.
        """
        while True:
            await self._needs_publishing.wait()
            async with self._publishing:
                self._needs_publishing.clear()
                if self._deferred:
                    self.leases.note_room_freed()  # A cordon may have ended.
                    await self._deferred()
                elif latest := self._latest:
                    await self._judge_again(latest)

    async def _judge_again(self, latest: Publication) -> None:
        header, gpus = copy.deepcopy(latest.header), copy.deepcopy(latest.gpus)
        await self.health.judge(gpus, header)
        # An XID on a hidden GPU must not even change the sequence number.
        is_same = all(new.health == old.health for new, old in zip(gpus, latest.gpus, strict=True))
        if not is_same or header.conditions != latest.header.conditions:
            if [gpu.health.state for gpu in gpus] != [gpu.health.state for gpu in latest.gpus]:
                self.leases.note_room_freed()
            self._publish(header, gpus, latest.freshness.repeated())

    def _publish(self, header: Snapshot, gpus: Sequence[Gpu], freshness: Freshness) -> None:
        replicas = self.tenants.replicas
        platform = self._platform.with_driver(header.driver_version)
        ledger = Ledger(
            gpus, self.tenants.attributions, replicas.placements, replicas.asked_at_ns, platform
        )
        changes = self.leases.apply(ledger, header, freshness)
        self.recorder.record_leases(changes, ledger, self.leases.held)
        ledger.write_sharing()
        header.sequence = self._latest.header.sequence + 1 if self._latest else 1
        self._latest = Publication(header, gpus, freshness, self._latest)
        for listener in self._listeners:
            try:
                listener(self._latest)
            except Exception:  # A bug in one listener must not stop the readings.
                log.exception("A snapshot could not be passed on.")
        self._published.set()
        self._published.clear()
        self.poller.set_urgent_needs(self._urgent_needs(self._latest))

    def _on_verdict(self, verdict: HealthVerdict) -> None:
        self.recorder.record_verdict(verdict)
        uuids = {gpu.uuid for gpu, event, *_ in verdict.news if gpu and not event.is_backlog}
        # A reset shows only against samples from after the latest report of a fault.
        uuids |= {
            new.uuid for old, new in verdict.changes if old and new and old.time_ns != new.time_ns
        }
        if uuids:
            self.poller.request(_AFTER_XID, uuids)

    def _on_replicas_changed(self) -> None:
        self.leases.note_room_freed()
        self.poller.request(table.MEMORY)

    def _urgent_needs(self, publication: Publication) -> set[Need]:
        """Return what must be polled in the node's state, whatever --interval is."""
        if self.leases.has_queue:
            return WITH_QUEUE
        if self._has_late_call:
            return WHILE_LATE
        summaries = publication.health_summaries.values()
        is_any_hung = any(ConditionCode.UNRESPONSIVE in codes for _state, codes in summaries)
        if publication.error_code or is_any_hung:
            return WHILE_FAILING
        if publication.header.recovering:  # A snapshot should show when the grace period ends.
            return {(table.MEMORY, max(0.1, self.leases.grace.ends_at - publication.started_at))}
        return set()


def _source(settings: NodeSettings, clock: Clock, callbacks: SourceCallbacks) -> Source:
    if not settings.simulate:
        disabled, host_root = settings.disable_sampler, settings.host_root
        return NvmlSource(callbacks, clock, settings.pause_file, disabled, host_root=host_root)
    return SimulatedSource(callbacks, settings.simulated_layout, clock)
