"""Samples the counters that NVML offers as field values, all of which come with one call."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import MAX_COUNTER, Probe

_COUNTS = {
    "lifetime_ecc_corrected_count": pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
    "lifetime_ecc_uncorrected_count": pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
    "retired_pages_corrected_count": pynvml.NVML_FI_DEV_RETIRED_SBE,
    "retired_pages_uncorrected_count": pynvml.NVML_FI_DEV_RETIRED_DBE,
    "nvlink_flit_crc_count": pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    "nvlink_data_crc_count": pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    "nvlink_replay_count": pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    "nvlink_recovery_count": pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
}
_NANOSECONDS = {
    "power_throttled_seconds": pynvml.NVML_FI_DEV_PERF_POLICY_POWER,
    "thermal_throttled_seconds": pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL,
}
FIELDS = (*(f"errors.{name}" for name in _COUNTS), *(f"clocks.{name}" for name in _NANOSECONDS))
FIELD_VALUES = dict.fromkeys([*_COUNTS.values(), *_NANOSECONDS.values()], 0)


def read(probe: Probe) -> None:
    for name, field_id in _COUNTS.items():
        with probe.step(f"errors.{name}"):
            setattr(probe.gpu.errors, name, probe.field_value(field_id, 0, MAX_COUNTER))
    for name, field_id in _NANOSECONDS.items():
        with probe.step(f"clocks.{name}"):
            setattr(probe.gpu.clocks, name, probe.field_value(field_id, 0, MAX_COUNTER) / 1e9)
