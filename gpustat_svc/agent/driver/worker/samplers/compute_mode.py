"""Samples whether a GPU admits many processes, one, or none."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, within
from gpustat_svc.v1 import snapshot_pb2 as pb

# In the order of nvmlComputeMode_t.
_MODES = (
    pb.COMPUTE_MODE_DEFAULT,
    pb.COMPUTE_MODE_EXCLUSIVE_PROCESS,  # "Exclusive thread", which drivers no longer offer.
    pb.COMPUTE_MODE_PROHIBITED,
    pb.COMPUTE_MODE_EXCLUSIVE_PROCESS,
)


def read(probe: Probe) -> None:
    with probe.step("compute_mode"):
        mode = pynvml.nvmlDeviceGetComputeMode(probe.handle)
        probe.gpu.compute_mode = _MODES[within(mode, 0, len(_MODES) - 1)]
