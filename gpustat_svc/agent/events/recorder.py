"""Turns what the pipeline sees into events for the state store. Each subject has its own module."""

import asyncio
from collections.abc import Mapping, Sequence

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.events.health import HealthRecorder
from gpustat_svc.agent.events.idle import IdleRecorder
from gpustat_svc.agent.events.leases import LeaseRecorder
from gpustat_svc.agent.events.open_events import OpenEvents
from gpustat_svc.agent.events.processes import ProcessRecorder
from gpustat_svc.agent.events.xids import XidRecorder
from gpustat_svc.agent.health.history import HealthVerdict, Policy
from gpustat_svc.agent.leases.holder_use import Breach
from gpustat_svc.agent.leases.lease_request import LeaseRequest
from gpustat_svc.agent.leases.leases import LeaseChange
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.agent.tenants.attribution.idleness import IdlenessTracker
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1.snapshot_pb2 import Gpu

# For this long after the start, events about health wait for a slow disk to tell what is old news.
MAX_WAIT_FOR_STATE_SECONDS = 10.0
# Servers that differ in these can disagree about the node's faults and outages.
_VIEW_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


class EventRecorder:
    """A listener of the pipeline that stores each change once, also across restarts."""

    def __init__(
        self,
        store: StateStore,
        settings: NodeSettings,
        environment: Mapping[str, str],
        policy: Policy,
        visibility: Visibility,
        idleness: IdlenessTracker,
    ) -> None:
        def is_whole(gpu: Gpu) -> bool:
            return visibility.is_visible(DeviceRef(gpu.index))

        is_kept = bool(settings.state_dir) and not settings.read_only
        view = ascii([environment.get(name) for name in _VIEW_VARIABLES])
        self._store, self._clock = store, store.clock
        self._idleness = idleness
        self._open = OpenEvents(store, policy.boot_id, is_kept=is_kept)
        self._health = HealthRecorder(store, self._open, policy.hostname, view)
        self._processes = ProcessRecorder(store, self._open, is_whole)
        self._xids = XidRecorder(store, self._processes, is_whole)
        self._leases = LeaseRecorder(store, self._open, idleness.max_gap)
        self._idle = IdleRecorder(store, self._open, settings.idle_warning, idleness.max_gap)
        self._is_starting = True
        self._latest: Publication | None = None
        self._held: Sequence[LeaseRequest] = ()
        self._is_closing = False
        self._ledger: Ledger  # That of the latest reading.

    @property
    def node_messages(self) -> set[str]:
        return self._health.node_messages

    async def load(self) -> None:
        """Take up what earlier servers have left. No reading waits for this."""
        await self._open.load()
        self._idleness.resume(self._processes.stored_idle_times())
        self._record_health()

    async def end_start(self) -> None:
        await asyncio.sleep(MAX_WAIT_FOR_STATE_SECONDS)
        self._is_starting = False
        self._record_health()

    def record_verdict(self, verdict: HealthVerdict) -> None:
        self._xids.record(verdict)

    def record_leases(
        self,
        changes: Sequence[LeaseChange | Breach],
        ledger: Ledger,
        held: Sequence[LeaseRequest] | None,
    ) -> None:
        """Take in a reading's accounts, before `record`. `held` is None once the server closes."""
        self._ledger, self._is_closing = ledger, held is None
        self._held = self._held if held is None else held
        self._leases.record(changes, ledger, self._held)

    def record(self, publication: Publication) -> None:
        self._latest = publication
        self._record_health()
        if publication.error_code:
            return
        self._processes.record(self._ledger, publication.started_at)
        # While leases are ended or reclaimed for a restart, their processes seem to have none.
        if not (publication.header.recovering or self._is_closing):
            self._idle.record(self._ledger, self._held)

    def save(self, polled_at: float) -> None:
        """Hand the store what a later server needs. Polls have found no change until that time."""
        self._xids.flush()
        if self._latest:
            polled_at = max(polled_at, self._latest.started_at)
            age_ns = round((self._clock.monotonic() - polled_at) * 1e9)
            self._processes.save_all(self._latest.started_at, polled_at)
            self._leases.save_idle_times(self._held, self._clock.time_ns() - age_ns)

    def _record_health(self) -> None:
        if self._is_starting and (problem := self._store.problem):
            self._is_starting = problem.code != Code.STATE_TOO_NEW  # That file is never read.
        if self._latest and (self._open.is_loaded or not self._is_starting):
            self._health.record(self._latest, is_starting=self._is_starting)
