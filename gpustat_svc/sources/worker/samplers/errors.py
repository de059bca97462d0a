"""Samples a GPU's error counters, remapped memory rows and the driver's recovery action."""

import pynvml

from gpustat_svc.sources import conditions
from gpustat_svc.sources.worker.probe import MAX_COUNTER, Probe, within
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED

RECOVERY_ACTION = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
FIELD_VALUES = {RECOVERY_ACTION: 0}
MAX_32_BIT_COUNTER = (1 << 32) - 2

_RECOVERY_ACTIONS = {
    pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET: "a GPU reset",
    pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT: "a reboot of the node",
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_P2P: "peer-to-peer traffic to be drained",
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET: "the GPU to be drained and reset",
}


def read(probe: Probe) -> None:
    errors, handle = probe.gpu.errors, probe.handle
    with probe.step("errors.ecc_corrected_count"):
        errors.ecc_corrected_count = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC
        )
    with probe.step("errors.ecc_uncorrected_count"):
        errors.ecc_uncorrected_count = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
    with probe.step("errors.pcie_replay_count"):
        replays = pynvml.nvmlDeviceGetPcieReplayCounter(handle)
        errors.pcie_replay_count = within(replays, 0, MAX_32_BIT_COUNTER)
    _read_remapped_rows(probe)
    with probe.step(conditions.FIELD, optional=True):
        if action := probe.field_value(RECOVERY_ACTION, -MAX_COUNTER, MAX_COUNTER):
            words = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
            probe.add_condition(conditions.recovery_required(words))


def _read_remapped_rows(probe: Probe) -> None:
    with probe.step("errors.remapped_rows"):
        corrected, uncorrected, pending, failed = pynvml.nvmlDeviceGetRemappedRows(probe.handle)
        if failed:
            probe.add_condition(conditions.ROW_REMAP_FAILED)
        if pending:
            probe.add_condition(conditions.ROW_REMAP_PENDING)
        within(max(corrected, uncorrected), 0, MAX_32_BIT_COUNTER)
        rows = probe.gpu.errors.remapped_rows
        rows.corrected_count, rows.uncorrected_count = corrected, uncorrected
        rows.failed = bool(failed)
        return
    # The step failed, so the two conditions that it would have shown are unknown as well.
    if (reason := probe.gpu.missing[-1].reason) != MISSING_REASON_UNSUPPORTED:
        probe.add_missing(conditions.FIELD, reason)
