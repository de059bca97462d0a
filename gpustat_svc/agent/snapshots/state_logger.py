"""Logs changes of the driver's state, of GPU visibility and health, and of the node's faults."""

import logging
from collections.abc import Mapping

from gpustat_svc._base.text import printable
from gpustat_svc.agent.snapshots.publication import HEALTHY, HealthSummary, Publication
from gpustat_svc.model.visibility import VARIABLE
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, HEALTH_STATE_UNHEALTHY, HealthState

log = logging.getLogger(__name__)


class StateLogger:
    """A listener of the pipeline that logs each change once, however many readings show it."""

    def __init__(self, filtering: GpuFiltering) -> None:
        self._filtering = filtering
        self._counts: object = None
        self._warned: set[str] = set()
        self._error_code: str | None = None
        self._health_summaries: Mapping[int, HealthSummary] = {}
        self._node_faults: Mapping[str, str] = {}  # The message of each code.

    def record(self, publication: Publication) -> None:
        self._record_driver(publication)
        self._record_filtering()
        self._record_node_faults(publication)
        # In an outage every GPU's health is unknown, and one line about the outage says enough.
        if not publication.error_code:
            self._record_health(publication)

    def _record_driver(self, publication: Publication) -> None:
        if publication.error_code == self._error_code:
            return
        self._error_code = publication.error_code
        header = publication.header
        if self._error_code:
            log.error("%s: %s %s", self._error_code, header.error.message, header.error.fix)
        elif header.simulated:
            log.warning("Serving a simulated node: every figure is made up.")
        else:
            log.info("Reading NVIDIA driver %s.", header.driver_version or "of unknown version")

    def _record_filtering(self) -> None:
        state = self._filtering
        counts = (list(state.visible_gpu_ids), state.total_system_gpus)
        if counts != self._counts:
            self._counts = counts
            value = f"={state.cuda_visible_devices!r}" if state.filtering_active else " is not set"
            outcome = "no GPU has been read yet"
            if state.HasField("total_system_gpus"):
                ids, total = counts
                outcome = f"{len(ids)} of {total} GPUs visible, ids {ids}"
            log.info("%s%s: %s.", VARIABLE, value, outcome)
        for finding in state.findings:
            if finding.message not in self._warned:
                self._warned.add(finding.message)
                log.warning("%s %s", finding.message, finding.fix)

    def _record_node_faults(self, publication: Publication) -> None:
        faults = publication.header.conditions
        before, self._node_faults = self._node_faults, {c.code: c.message for c in faults}
        for fault in faults:
            if fault.message != before.get(fault.code):
                words = printable(f"{fault.message} {fault.remedy}")
                log.error("The node has a fault. %s: %s", fault.code, words)
        for code in sorted(before.keys() - self._node_faults.keys()):
            log.info("The node's fault %s has ended.", code)

    def _record_health(self, publication: Publication) -> None:
        before, self._health_summaries = self._health_summaries, publication.health_summaries
        for gpu in publication.gpus:
            if self._health_summaries[gpu.index] == before.get(gpu.index, HEALTHY):
                continue
            state = gpu.health.state
            levels = {HEALTH_STATE_HEALTHY: logging.INFO, HEALTH_STATE_UNHEALTHY: logging.ERROR}
            log.log(
                levels.get(state, logging.WARNING),
                "GPU %d (%s) is %s.%s",
                gpu.index,
                gpu.uuid or "UUID unknown",
                HealthState.Name(state).removeprefix("HEALTH_STATE_"),
                "".join(f" {c.code}: {c.message}" for c in gpu.health.conditions),
            )
