"""Samples a GPU's PCIe link, its NVLinks, and its registration with the NVSwitch fabric."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    MAX_32_BIT_COUNTER,
    MAX_COUNTER,
    FieldValue,
    Handle,
    Probe,
    field_number,
    field_values,
    sampler,
    unsupported,
    within,
)

# This many links are tried if the driver does not say how many there are.
MAX_UNCOUNTED_LINKS = 18
_ALL_LINKS = 0xFFFFFFFF  # The scope in which NVML sums a counter over every link.
_TRAFFIC = {
    field: FieldValue(field_id, _ALL_LINKS, high=MAX_COUNTER >> 10, factor=1024)
    for field, field_id in (
        ("nvlink.sent_bytes", pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
        ("nvlink.received_bytes", pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
    )
}
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
_DRIVER_IS_OLDER = (
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


@sampler
def pcie(probe: Probe) -> None:
    gpu, replays = probe.handle, pynvml.nvmlDeviceGetPcieReplayCounter
    probe.read(
        "pcie.generation", lambda: within(pynvml.nvmlDeviceGetCurrPcieLinkGeneration(gpu), 1, 16)
    )
    probe.read("pcie.lane_count", lambda: within(pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu), 1, 64))
    probe.read("errors.pcie_replay_count", lambda: within(replays(gpu), 0, MAX_32_BIT_COUNTER))


@sampler
def nvlink(probe: Probe) -> None:
    probe.read_field_values(_TRAFFIC)
    if probe.missing:  # The traffic in one direction would pass for the total.
        probe.values, probe.missing = {}, {"nvlink": probe.missing.popitem()[1]}


@sampler
def nvlink_state(probe: Probe) -> bool:
    """Count the NVLinks that are up. That is final on a GPU that has no NVLinks at all."""
    probe.read("nvlink_up_count", lambda: _count_links_up(probe.handle))
    probe.kept["has NVLinks"] = bool(probe.values.get("nvlink_up_count"))
    return "UNSUPPORTED" in probe.missing.values()


def _count_links_up(gpu: Handle) -> int:
    if not (links := range(_link_count(gpu))):
        return 0
    if not (states := list(_states(gpu, links)) or list(_old_states(gpu, links))):
        raise unsupported()
    return len(states) - states.count(pynvml.NVML_NVLINK_STATE_INACTIVE)


def _link_count(gpu: Handle) -> int:
    try:
        (value,) = field_values(gpu, [FieldValue(pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT)])
        return within(field_number(value), 0, pynvml.NVML_NVLINK_MAX_LINKS)
    except pynvml.NVMLError as error:
        if error.value not in _ABSENT:
            raise
        return MAX_UNCOUNTED_LINKS


def _states(gpu: Handle, links: range) -> Iterator[int]:
    """Yield the state of each link, from the field that tells a sleeping link from a dead one."""
    fields = [FieldValue(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in links]
    try:
        values = field_values(gpu, fields)
    except pynvml.NVMLError_FunctionNotFound:
        return
    yield from (field_number(value) for value in values if value.nvmlReturn not in _ABSENT)


def _old_states(gpu: Handle, links: range) -> Iterator[int]:
    for link in links:
        try:
            yield pynvml.nvmlDeviceGetNvLinkState(gpu, link)
        except pynvml.NVMLError as error:
            if error.value not in _ABSENT:
                raise


@sampler
def fabric(probe: Probe) -> None:
    probe.read("fabric", lambda: _registration(_fabric_info(probe.handle)))


def _registration(info: Any) -> dict[str, int | None]:
    # The state is one byte in nvml.h, but pynvml reads the padding after it too.
    if (state := within(info.state & 0xFF, 0, 3)) == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        raise unsupported()
    if state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return {"state": state}
    return {
        "state": state,
        "status": info.status,
        "health_mask": getattr(info, "healthMask", None),
        "health_summary": getattr(info, "healthSummary", None),
    }


def _fabric_info(gpu: Handle) -> Any:
    """Return the newest version of nvmlGpuFabricInfo_t that the driver can fill."""
    for info in (pynvml.c_nvmlGpuFabricInfo_v3_t(), pynvml.c_nvmlGpuFabricInfo_v2_t()):
        try:
            pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
            return info
        except pynvml.NVMLError as error:
            if error.value not in _DRIVER_IS_OLDER:
                raise
    pynvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info := pynvml.c_nvmlGpuFabricInfo_t()))
    return info
