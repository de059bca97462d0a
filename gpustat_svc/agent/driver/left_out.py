"""The samplers that do not run: those that are disabled, and those that crash the worker."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.driver import table, wire
from gpustat_svc.agent.driver.gpu_samples import GpuSamples
from gpustat_svc.model.findings import note, warning
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

# A sampler is left out once it has crashed twice within this time.
CRASH_WINDOW_SECONDS = 3600.0
# A sampler, with a GPU's UUID, or "" for all GPUs, or an index and the number of GPUs.
_Key = tuple[str, str | tuple[int, int]]

log = logging.getLogger(__name__)


class LeftOut:
    """Which samplers are left out on which GPUs. This outlasts each worker."""

    def __init__(self, disabled: Collection[str]) -> None:
        self._disabled = sorted(set(disabled))
        self._crashed_at: dict[_Key, float] = {}
        self._crashing: list[_Key] = []

    def reason(self, sampler: str, gpu: GpuSamples | None) -> str | None:
        """Return why a sampler's fields are missing on a GPU, or None if it may run there."""
        if sampler in self._disabled:
            return "DISABLED"
        return "FAILED" if _key(sampler, gpu) in self._crashing else None

    def add_crash(self, job: wire.Job, gpus: Sequence[GpuSamples], now: float) -> bool:
        """Count a crash against its job, and return False if that job cannot be left out."""
        sampler, index = job
        if index == wire.DRIVER or index >= len(gpus):
            return False
        key = _key(sampler, gpus[index] if index >= 0 else None)
        is_again = now < self._crashed_at.get(key, -math.inf) + CRASH_WINDOW_SECONDS
        self._crashed_at[key] = now
        if is_again and key not in self._crashing:
            self._crashing.append(key)
            log.warning("The %s sampler has crashed the worker twice, and is left out.", sampler)
        return True

    def reason_in_trial(self, sampler: str, gpu: GpuSamples | None) -> str | None:
        """Like `reason`, for a worker whose crash would do no harm. That tries every GPU again."""
        return None if sampler == "handle" else self.reason(sampler, gpu)

    def forget_crashes(self, sampler: str | None = None) -> None:
        self._crashing = [key for key in self._crashing if sampler not in (None, key[0])]

    def findings(self, visible: Sequence[Gpu]) -> Iterator[Finding]:
        for name in self._disabled:
            message = f"The {name} sampler is disabled, so its fields are missing."
            if decides_fit := name in table.FIT:
                message += " Health and fit are judged without them."
            fix = "To have them again, leave it out of --disable-sampler."
            yield (warning if decides_fit else note)(Code.SAMPLER_DISABLED, name, message, fix)
        places = {"": "all GPUs"} | {gpu.uuid: f"GPU {gpu.index}" for gpu in visible if gpu.uuid}
        lost = {gpu.index for gpu in visible if not gpu.HasField("memory")}
        for name, where in self._crashing:
            if isinstance(where, tuple) and where[0] in lost:
                message = (
                    f"Looking GPU {where[0]} up crashed the worker twice, so it counts as lost."
                )
                fix = "It is tried again every 30 s. If this lasts, try a newer driver."
                yield warning(Code.SAMPLER_CRASHED, f"GPU {where[0]}", message, fix)
            elif isinstance(where, str) and where in places:
                message = f"The {name} sampler crashed the worker twice on {places[where]}."
                message += " It is left out there until the server is restarted or paused."
                fix = f"Try a newer driver. To avoid the crashes, give --disable-sampler {name}."
                yield warning(Code.SAMPLER_CRASHED, places[where], message, fix)


def _key(sampler: str, gpu: GpuSamples | None) -> _Key:
    if not gpu or sampler == "topology":
        return sampler, ""
    # The handle sampler is what finds the UUID, so its GPU is known only by the index.
    return sampler, (gpu.index, gpu.gpu_count) if sampler == "handle" else gpu.uuid
