"""Keeps the stored list of this host's GPUs in step with the GPUs that NVML lists."""

from collections.abc import Sequence

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.health.history import Policy
from gpustat_svc.agent.health.inbox import Inbox
from gpustat_svc.agent.store.records import KnownGpu, node_key
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.snapshot_pb2 import Gpu


class KnownGpuWriter:
    """Stores where each visible GPU is, and forgets the cards that others have replaced."""

    def __init__(self, policy: Policy, store: StateStore, inbox: Inbox, clock: Clock) -> None:
        self._hostname, self._boot_id = policy.hostname, policy.boot_id
        self._store = store
        self._inbox = inbox
        self._clock = clock
        self._stored: set[tuple[str, int, str]] = set()

    def update(self, visible: Sequence[Gpu], listed: Sequence[Gpu]) -> None:
        places = {(gpu.uuid, gpu.index, gpu.pci_bus_id) for gpu in visible if gpu.uuid}
        if not self._store.is_loaded or places <= self._stored:
            return
        uuids = {gpu.uuid for gpu in listed}
        self._adopt_earlier_name(uuids)
        self._forget_replaced(visible, listed)
        for uuid, index, bus_id in sorted(places - self._stored):
            if bus_id or uuid not in self._store.records.gpus:
                now_ns = self._clock.time_ns()
                self._store.put(
                    KnownGpu(uuid, now_ns, index, bus_id, self._hostname, self._boot_id)
                )
        self._stored |= places

    def _adopt_earlier_name(self, uuids: set[str]) -> None:
        """Take over the records that this host has under another name, as a new container does."""
        known = self._store.records.gpus.values()
        if any(gpu.hostname == self._hostname for gpu in known):
            return
        for name in sorted({gpu.hostname for gpu in known if gpu.uuid in uuids}):
            self._inbox.copy_cursor(node_key(name), node_key(self._hostname))
            for gpu in (gpu for gpu in known if gpu.hostname == name):
                self._store.put(gpu._replace(hostname=self._hostname))

    def _forget_replaced(self, visible: Sequence[Gpu], listed: Sequence[Gpu]) -> None:
        own = [gpu for gpu in self._store.records.gpus.values() if gpu.hostname == self._hostname]
        uuids = {gpu.uuid for gpu in listed}
        absent = [gpu for gpu in own if gpu.uuid not in uuids]
        # A virtual machine that starts on another host has only new cards, often at new addresses.
        has_moved = len(own) == len(absent) <= len(listed) and "" not in uuids
        by_bus_id = {gpu.pci_bus_id: gpu for gpu in visible if gpu.uuid and gpu.pci_bus_id}
        for old in absent:
            if successor := by_bus_id.get(old.pci_bus_id):
                self._inbox.copy_cursor(old.uuid, successor.uuid)
            if successor or (has_moved and old.boot_id != self._boot_id):
                self._store.delete(old)
