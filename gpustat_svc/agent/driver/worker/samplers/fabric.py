"""Samples a GPU's registration with the NVSwitch fabric."""

import ctypes
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import Handle, Probe, within

_DRIVER_IS_OLDER = (
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def read(probe: Probe) -> None:
    with probe.step("fabric"):
        info, fabric = _fabric_info(probe.handle), probe.gpu.fabric
        # The state is one byte in nvml.h, but pynvml reads the padding after it too.
        if (state := within(info.state & 0xFF, 0, 3)) == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            fabric.status = info.status
            if hasattr(info, "healthMask"):
                fabric.health_mask = info.healthMask
            if hasattr(info, "healthSummary"):
                fabric.health_summary = info.healthSummary
        fabric.state = state


def _fabric_info(handle: Handle) -> Any:
    """Return the newest version of nvmlGpuFabricInfo_t that the driver can fill."""
    for info in (pynvml.c_nvmlGpuFabricInfo_v3_t(), pynvml.c_nvmlGpuFabricInfo_v2_t()):
        try:
            pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
            return info
        except pynvml.NVMLError as error:
            if error.value not in _DRIVER_IS_OLDER:
                raise
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info := pynvml.c_nvmlGpuFabricInfo_t()))
    return info
