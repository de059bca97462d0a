"""Samples a GPU's error counters, its memory repairs, and the driver's recovery action."""

import pynvml

from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver.worker.probe import Probe, within
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED

FIELDS = (
    *("errors.ecc_corrected_count", "errors.ecc_uncorrected_count", "errors.pcie_replay_count"),
    *("errors.remapped_rows", "errors.page_retirement_pending", "errors.repair_pending"),
)
RECOVERY_ACTION = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
FIELD_VALUES = {RECOVERY_ACTION: 0}
MAX_32_BIT_COUNTER = (1 << 32) - 2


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
    with probe.step("errors.page_retirement_pending"):
        errors.page_retirement_pending = bool(pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle))
    with probe.step("errors.repair_pending"):
        errors.repair_pending = any(pynvml.nvmlDeviceGetRepairStatus(handle))


def read_recovery_action(probe: Probe) -> None:
    with probe.step("errors.recovery_action"):
        probe.gpu.errors.recovery_action = probe.field_value(RECOVERY_ACTION, 0, MAX_32_BIT_COUNTER)
        return
    _note_conditions_unknown(probe)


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
        rows.failed, rows.pending = bool(failed), bool(pending)
        return
    _note_conditions_unknown(probe)


def _note_conditions_unknown(probe: Probe) -> None:
    """After a step has failed, note that the conditions which it would have shown are unknown."""
    if (reason := probe.gpu.missing[-1].reason) != MISSING_REASON_UNSUPPORTED:
        probe.add_missing(conditions.FIELD, reason)
