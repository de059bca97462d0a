"""Samples a GPU's name, PCI address, minor number and compute capability."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED


def read(probe: Probe) -> bool:
    """Return whether the result is final, which it is unless a call failed and may work later."""
    gpu, handle = probe.gpu, probe.handle
    with probe.step("name"):
        gpu.name = pynvml.nvmlDeviceGetName(handle)
    with probe.step("pci_bus_id"):
        gpu.pci_bus_id = pynvml.nvmlDeviceGetPciInfo(handle).busId
    with probe.step("minor_number"):
        gpu.minor_number = pynvml.nvmlDeviceGetMinorNumber(handle)
    with probe.step("compute_capability"):
        gpu.compute_capability = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return all(missing.reason == MISSING_REASON_UNSUPPORTED for missing in gpu.missing)
