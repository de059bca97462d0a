"""Decides when the topology is sampled, and gives each GPU its part of the result."""

import math
from collections.abc import Sequence

from gpustat_svc.agent.driver.gpu_samples import GpuSamples
from gpustat_svc.agent.driver.wire import TOPOLOGY, Job, Sample

# How long a reading waits for a new topology. A slower one serves a later reading.
TIMEOUT_SECONDS = 0.2
RETRY_AFTER_SECONDS = 10.0


class TopologySamples:
    """The topology of all GPUs. `left_out` is the reason why it is not sampled, if it is not."""

    def __init__(self, left_out: str | None) -> None:
        self.is_running = False
        self.wait_until = -math.inf
        self._left_out = left_out
        self._asked_for: set[tuple[str, int]] = set()  # The UUID and NVLink count of each GPU.
        self._retry_at = math.inf
        self._by_uuid: dict[str, Sample] = {}

    def jobs(self, gpus: Sequence[GpuSamples], now: float) -> list[Job]:
        """Return the job that samples the topology of these GPUs, if that is due."""
        gpus = [gpu for gpu in gpus if not gpu.why_unreadable()]
        layout = {(gpu.uuid, gpu.value("nvlink_state", "nvlink_up_count")) for gpu in gpus}
        # A GPU that drops out changes nothing between the others.
        is_due = not layout <= self._asked_for or now >= self._retry_at
        if not is_due or self.is_running or self._left_out:
            return []
        self._asked_for, self._by_uuid, self.wait_until = layout, {}, now + TIMEOUT_SECONDS
        self._retry_at = now + TIMEOUT_SECONDS  # This is for a job that the worker never begins.
        return [("topology", TOPOLOGY, *(gpu.index for gpu in gpus))]

    def add(self, sample: Sample) -> None:
        self._by_uuid = {
            uuid: sample._replace(values=values, missing=missing, is_final=True)
            for uuid, (values, missing) in sample.values.items()
        }
        reasons = {why for part in self._by_uuid.values() for why in part.missing.values()}
        has_failed = reasons - {"UNSUPPORTED"}
        self._retry_at = (
            sample.at + sample.seconds + RETRY_AFTER_SECONDS if has_failed else math.inf
        )

    def apply_to(self, gpu: GpuSamples) -> None:
        if not (sample := self._by_uuid.get(gpu.uuid)):
            gpu.leave_out("topology", self._left_out or "TIMED_OUT")
        elif not gpu.has(sample):
            gpu.add(sample)
