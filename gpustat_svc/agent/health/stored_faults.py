"""Keeps the faults that the driver reports only once, until there is evidence of a reset."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpustat_svc._base.errors import ConditionCode, EventCode
from gpustat_svc.agent.driver.source import SampleTimes
from gpustat_svc.agent.health import rules
from gpustat_svc.agent.store.records import Fault, Records
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.events_pb2 import EVENT_KIND_HEALTH, Event
from gpustat_svc.v1.snapshot_pb2 import Gpu


class StoredState(NamedTuple):
    """The stored records, and since when they are known. Earlier samples say nothing of them."""

    records: Records
    at: float


class ResetSigns(NamedTuple):
    """The values of one reading that a reset of the GPU changes. None is unknown."""

    energy_joules: float | None = None
    awaits_reset: bool | None = None
    link_count: int | None = None


def _reset_signs(gpu: Gpu, times: SampleTimes | None, since: float) -> ResetSigns:
    """Return the values of a GPU that were sampled since this time. An older one proves nothing."""
    if not times:
        return ResetSigns()
    has_energy = times["energy"] >= since and gpu.power.HasField("energy_joules")
    has_links = times["nvlink_state"] >= since and gpu.HasField("nvlink_up_count")
    return ResetSigns(
        gpu.power.energy_joules if has_energy else None,
        rules.awaits_reset(gpu) if times["recovery_action"] >= since else None,
        gpu.nvlink_up_count if has_links else None,
    )


class StoredFaults:
    """Adds one GPU's faults to the state store, and removes them again."""

    def __init__(self, uuid: str, store: StateStore, boot_id: str) -> None:
        self._uuid = uuid
        self._store = store
        self._boot_id = boot_id
        self.signs = ResetSigns()  # The latest known values, which a new fault is stored with.

    @property
    def by_code(self) -> Mapping[str, Fault]:
        return self._store.records.faults(self._uuid)

    def add(self, code: str, time_ns: int, link_count: int = 0) -> None:
        start_ns = time_ns
        if earlier := self.by_code.get(code):
            start_ns, link_count = earlier.start_ns, max(link_count, earlier.link_count)
        evidence = (self._boot_id, self.signs.energy_joules, bool(self.signs.awaits_reset))
        self._store.put(Fault(self._uuid, time_ns, code, start_ns, *evidence, link_count))

    def add_reading(
        self,
        gpu: Gpu,
        time_ns: int,
        times: SampleTimes | None,
        earlier: StoredState,
        *,
        node_has_mig: bool,
    ) -> None:
        """Clear the faults that a reading shows to be over, and add one if a link went down.

        `earlier` has the faults from before the reading began. It says nothing about later ones.
        """
        for code, fault in earlier.records.faults(self._uuid).items():
            if code in self.by_code and self.by_code[code].time_ns == fault.time_ns:
                self._review(gpu, fault, _reset_signs(gpu, times, earlier.at), node_has_mig)
        before, signs = self.signs, _reset_signs(gpu, times, -math.inf)
        self.signs = before._replace(**{k: v for k, v in signs._asdict().items() if v is not None})
        # MIG on any GPU makes links read as down, so DCGM ignores them then too. See
        # DcgmHealthWatch.cpp in https://github.com/NVIDIA/DCGM
        if node_has_mig:
            self.signs = self.signs._replace(link_count=None)
        elif _fell(before.link_count, signs.link_count) and not _fell(
            before.energy_joules, signs.energy_joules
        ):
            self.add(ConditionCode.NVLINK_DOWN.value, time_ns, before.link_count or 0)

    def _review(self, gpu: Gpu, fault: Fault, signs: ResetSigns, node_has_mig: bool) -> None:
        if reason := self._why_over(fault, signs, node_has_mig):
            self._store.delete(fault)
            self._store.add_event(cleared_event(gpu, f"{fault.code} was cleared: {reason}."))
            return
        updated = fault._replace(
            energy_joules=signs.energy_joules or fault.energy_joules,
            awaits_reset=bool(fault.awaits_reset or signs.awaits_reset),
        )
        if updated != fault:
            # The counter grows with every reading, and an older value of it is nearly as good.
            only_grew = bool(fault.energy_joules) and updated.awaits_reset == fault.awaits_reset
            self._store.update(updated, may_wait=only_grew)

    def _why_over(self, fault: Fault, signs: ResetSigns, node_has_mig: bool) -> str | None:
        if fault.boot_id and self._boot_id and fault.boot_id != self._boot_id:
            return "the node has rebooted"
        if _fell(fault.energy_joules, signs.energy_joules):
            return "the GPU's energy counter has restarted, so it was reset"
        if fault.awaits_reset and signs.awaits_reset is False:
            return "the driver no longer asks for a reset"
        if fault.link_count and node_has_mig:
            return "MIG is on, which takes links down"
        if 0 < fault.link_count <= (signs.link_count or 0):
            return "the links are up again"
        return None


def cleared_event(gpu: Gpu, message: str) -> Event:
    code = EventCode.FAULTS_CLEARED
    return Event(kind=EVENT_KIND_HEALTH, code=code, message=message, uuid=gpu.uuid, index=gpu.index)


def _fell(before: float | None, now: float | None) -> bool:
    return before is not None and now is not None and now < before
