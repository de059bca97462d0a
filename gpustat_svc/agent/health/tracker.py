"""Keeps each GPU's health history, and feeds it with readings and events."""

from collections.abc import Callable, Collection, Sequence

from gpustat_svc._base.errors import Code
from gpustat_svc.agent import conditions
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health.history import GpuHistory
from gpustat_svc.agent.health.inbox import Inbox
from gpustat_svc.agent.health.stored_faults import ResetSigns, StoredFaults, StoredState
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.model.devices import is_late
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# In every other outage the server lets go of the driver, so a GPU can be reset unseen.
_DRIVER_STAYS_OPEN = ("", Code.NVML_UNRESPONSIVE, Code.NO_GPU_READABLE)
# A job that pins much host memory can stall the whole driver for minutes, and harm no GPU.
UNHEALTHY_AFTER_STALL_SECONDS = 300.0


class HealthTracker:
    """The health history of every visible GPU. `on_event` gets each XID that is not a repeat."""

    def __init__(
        self,
        fatal_xids: Collection[int],
        store: StateStore,
        boot_id: str,
        clock: Clock,
        on_event: Callable[[Gpu, DriverEvent], None],
    ) -> None:
        self.inbox = Inbox(store, boot_id, clock)
        self._clock = clock
        self._fatal_xids = fatal_xids
        self._store = store
        self._boot_id = boot_id
        self._on_event = on_event
        self._stalled_at: float | None = None  # When the outage NVML_UNRESPONSIVE began.
        # The key is the UUID, or the index of a GPU whose UUID has never been read.
        self._histories: dict[str | int, GpuHistory] = {}

    def add_reading(
        self,
        gpus: Sequence[Gpu],
        header: Snapshot,
        freshness: Freshness,
        earlier: StoredState,
        *,
        node_has_mig: bool,
    ) -> None:
        """Add a reading to the histories. `earlier` has the records from before it began."""
        time_ns, stalled_for = header.sample_time.ToNanoseconds(), self._stalled_for(header)
        for gpu in gpus:
            history = self.history(gpu)
            if stalled_for >= UNHEALTHY_AFTER_STALL_SECONDS and is_late(gpu):
                gpu.health.conditions.append(conditions.UNRESPONSIVE)
            times = freshness.sample_times.get(gpu.uuid)
            history.faults.add_reading(gpu, time_ns, times, earlier, node_has_mig=node_has_mig)
            if header.error.code not in _DRIVER_STAYS_OPEN:
                # Otherwise a reset would clear a fault that the kernel log reports after it.
                history.faults.signs = ResetSigns(link_count=history.faults.signs.link_count)
            history.add_reading(gpu, time_ns)

    def take_events(self, gpus: Sequence[Gpu]) -> None:
        """Add the inbox's events about these GPUs to their histories."""
        for gpu in gpus:
            for event, is_only_history in self.inbox.take(gpu):
                if is_only_history or self.history(gpu).add_event(event):
                    self._on_event(gpu, event)

    def write(self, gpus: Sequence[Gpu]) -> bool:
        """Set each GPU's `health` from its history, and return whether that changed any."""
        any_changed, now = False, self._clock.monotonic()
        for gpu in gpus:
            history = self.history(gpu)
            history.advance_to(now)
            health = history.health(self._store.records.cordons.get(gpu.uuid))
            any_changed = any_changed or health != gpu.health
            gpu.health.CopyFrom(health)
        return any_changed

    def history(self, gpu: Gpu) -> GpuHistory:
        if (key := gpu.uuid or gpu.index) not in self._histories:
            faults = StoredFaults(gpu.uuid, self._store, self._boot_id)
            self._histories[key] = GpuHistory(self._fatal_xids, faults)
        return self._histories[key]

    def _stalled_for(self, header: Snapshot) -> float:
        """Return for how long the whole driver has been stalled, as of this reading."""
        now = self._clock.monotonic()
        if header.error.code != Code.NVML_UNRESPONSIVE:
            self._stalled_at = None
            return 0
        self._stalled_at = now if self._stalled_at is None else self._stalled_at
        return now - self._stalled_at
