"""The samplers that do not run: those that are disabled, and those that crash the worker."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.driver import table, wire
from gpustat_svc.agent.driver.gpu_samples import GpuSamples
from gpustat_svc.model.findings import note, warning
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

MAX_CRASHES = 2

log = logging.getLogger(__name__)


class LeftOut:
    """Which samplers are left out on which GPUs. This outlasts each worker."""

    def __init__(self, disabled: Collection[str]) -> None:
        self._disabled = sorted(set(disabled))
        self._crashes: Counter[tuple[str, str | int]] = Counter()

    def reason(self, sampler: str, gpu: GpuSamples | None) -> str | None:
        """Return why a sampler's fields are missing on a GPU, or None if it may run there."""
        if sampler in self._disabled:
            return "DISABLED"
        return "FAILED" if self._crashes[_key(sampler, gpu)] >= MAX_CRASHES else None

    def add_crash(self, job: wire.Job, gpus: Sequence[GpuSamples]) -> bool:
        """Count a crash against its job, and return False if that job cannot be left out."""
        sampler, index = job
        if index == wire.DRIVER or index >= len(gpus):
            return False
        self._crashes[key := _key(sampler, gpus[index] if index >= 0 else None)] += 1
        if self._crashes[key] == MAX_CRASHES:
            log.warning(
                "The %s sampler has crashed the NVML worker twice, and is left out.", sampler
            )
        return True

    def forget_crashes(self) -> None:
        self._crashes.clear()

    def findings(self, visible: Sequence[Gpu]) -> Iterator[Finding]:
        for name in self._disabled:
            message = f"The {name} sampler is disabled, so its fields are missing."
            if decides_fit := name in table.FIT:
                message += " Health and fit are judged without them."
            fix = "To have them again, leave it out of --disable-sampler."
            yield (warning if decides_fit else note)(Code.SAMPLER_DISABLED, name, message, fix)
        places: dict[str | int, str] = {"": "all GPUs"}
        places |= {gpu.uuid or gpu.index: f"GPU {gpu.index}" for gpu in visible}
        for (name, gpu), count in self._crashes.items():
            if count >= MAX_CRASHES and gpu in places:
                message = f"The {name} sampler crashed the worker twice on {places[gpu]}."
                message += " It is left out there until the server is restarted or paused."
                fix = f"Try a newer driver. To avoid the crashes, give --disable-sampler {name}."
                yield warning(Code.SAMPLER_CRASHED, places[gpu], message, fix)


def _key(sampler: str, gpu: GpuSamples | None) -> tuple[str, str | int]:
    """Return what a crash is counted against: a sampler, with a GPU's UUID or "" for all GPUs."""
    if not gpu or sampler == "topology":
        return sampler, ""
    # The handle sampler is what finds the UUID, so its GPU is known only by the index.
    return sampler, gpu.index if sampler == "handle" else gpu.uuid
