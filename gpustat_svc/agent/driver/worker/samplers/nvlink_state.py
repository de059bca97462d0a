"""Counts the NVLinks of a GPU that are up."""

from collections.abc import Iterator

import pynvml

from gpustat_svc.agent.driver.worker.probe import Handle, Probe, field_number
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED

LINK_COUNT = pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT
FIELD_VALUES = {LINK_COUNT: 0}
# This many links are tried if the driver does not say how many there are.
MAX_UNCOUNTED_LINKS = 18
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def read(probe: Probe) -> bool:
    """Fill in the count, and return True if the GPU has no NVLinks at all."""
    with probe.step("nvlink_up_count"):
        handle, links = probe.handle, range(_link_count(probe))
        states = list(_states(handle, links)) or list(_old_states(handle, links)) if links else []
        if links and not states:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        probe.gpu.nvlink_up_count = len(states) - states.count(pynvml.NVML_NVLINK_STATE_INACTIVE)
        return False
    return probe.gpu.missing[-1].reason == MISSING_REASON_UNSUPPORTED


def _link_count(probe: Probe) -> int:
    try:
        return probe.field_value(LINK_COUNT, 0, pynvml.NVML_NVLINK_MAX_LINKS)
    except pynvml.NVMLError as error:
        if error.value not in _ABSENT:
            raise
        return MAX_UNCOUNTED_LINKS


def _states(handle: Handle, links: range) -> Iterator[int]:
    """Yield the state of each link, from the field that tells a sleeping link from a dead one."""
    fields = [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in links]
    try:
        values = pynvml.nvmlDeviceGetFieldValues(handle, fields)
    except pynvml.NVMLError_FunctionNotFound:
        return
    yield from (field_number(value) for value in values if value.nvmlReturn not in _ABSENT)


def _old_states(handle: Handle, links: range) -> Iterator[int]:
    for link in links:
        try:
            yield pynvml.nvmlDeviceGetNvLinkState(handle, link)
        except pynvml.NVMLError as error:
            if error.value not in _ABSENT:
                raise
