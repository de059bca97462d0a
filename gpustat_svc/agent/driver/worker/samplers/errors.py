"""Samples a GPU's error counters, its memory repairs, and the driver's recovery action."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    MAX_32_BIT_COUNTER,
    MAX_COUNTER,
    FieldValue,
    Probe,
    sampler,
    within,
)

_RECOVERY_ACTION = FieldValue(pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, high=(1 << 31) - 1)
_COUNTERS = {
    "errors.lifetime_ecc_corrected_count": FieldValue(pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL),
    "errors.lifetime_ecc_uncorrected_count": FieldValue(pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL),
    "errors.retired_pages_corrected_count": FieldValue(pynvml.NVML_FI_DEV_RETIRED_SBE),
    "errors.retired_pages_uncorrected_count": FieldValue(pynvml.NVML_FI_DEV_RETIRED_DBE),
    "errors.nvlink_flit_crc_count": FieldValue(
        pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
    ),
    "errors.nvlink_data_crc_count": FieldValue(
        pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL
    ),
    "errors.nvlink_replay_count": FieldValue(pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL),
    "errors.nvlink_recovery_count": FieldValue(
        pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL
    ),
    "clocks.power_throttled_seconds": FieldValue(pynvml.NVML_FI_DEV_PERF_POLICY_POWER, factor=1e-9),
    "clocks.thermal_throttled_seconds": FieldValue(
        pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL, factor=1e-9
    ),
}


@sampler
def errors(probe: Probe) -> None:
    def count(kind: int) -> int:
        found = pynvml.nvmlDeviceGetTotalEccErrors(probe.handle, kind, pynvml.NVML_VOLATILE_ECC)
        return within(found, 0, MAX_COUNTER)

    probe.read("errors.ecc_corrected_count", lambda: count(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED))
    probe.read(
        "errors.ecc_uncorrected_count", lambda: count(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )


@sampler
def remapped_rows(probe: Probe) -> None:
    field = "errors.remapped_rows"
    if not (rows := probe.call(field, lambda: pynvml.nvmlDeviceGetRemappedRows(probe.handle))):
        return
    corrected, uncorrected, pending, failed = rows
    # A failed remap still counts if the numbers of rows are impossible.
    probe.values[field] = found = {"pending": bool(pending), "failed": bool(failed)}
    for name, count in (("corrected_count", corrected), ("uncorrected_count", uncorrected)):
        if count <= MAX_32_BIT_COUNTER:
            found[name] = count
        else:
            probe.missing[f"{field}.{name}"] = "FAILED"


@sampler
def repairs(probe: Probe) -> None:
    probe.read(
        "errors.page_retirement_pending",
        lambda: bool(pynvml.nvmlDeviceGetRetiredPagesPendingStatus(probe.handle)),
    )
    probe.read("errors.repair_pending", lambda: any(pynvml.nvmlDeviceGetRepairStatus(probe.handle)))


@sampler
def recovery_action(probe: Probe) -> None:
    probe.read_field_values({"errors.recovery_action": _RECOVERY_ACTION})


@sampler
def counters(probe: Probe) -> None:
    probe.read_field_values(_COUNTERS)
