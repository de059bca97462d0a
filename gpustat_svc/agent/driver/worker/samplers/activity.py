"""Samples a GPU's or its MIG instances' activity, through GPU Performance Monitoring (GPM).

GPM computes its averages from two samples, so the first read of a GPU gives none.
"""

import math
import threading
import time
from contextlib import suppress
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, plain, reason_of, sampler

# Averages cover a second, less the jitter of polling. Until then, the last ones are repeated.
MIN_PERIOD_SECONDS = 0.9
MAX_MIB_PER_SECOND = 1e8

_METRICS = {
    "graphics_percent": pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_percent": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_percent": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_percent": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_percent": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "pcie_sent_bytes_per_second": pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_received_bytes_per_second": pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    "nvlink_sent_bytes_per_second": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
    "nvlink_received_bytes_per_second": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
}


# gpud reports crashes from using GPM on several GPUs at once, which can happen here while one is
# slow. See its pkg/nvidia-query/nvml/gpm.go in https://github.com/leptonai/gpud
_LOCK = threading.Lock()
_REQUEST = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS))
# Indexing a ctypes array is slow, so each entry is looked up only once.
_Metric = plain(pynvml.c_nvmlGpmMetric_t)
_RESULTS = {name: _Metric.from_buffer(_REQUEST.metrics[n]) for n, name in enumerate(_METRICS)}


class _Series:
    """The samples of a GPU or of one GPU instance, and the averages between the last two."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []  # The one with the last sample is first.
        self.has_sample = False
        self.sampled_at = -math.inf
        self.averages: dict[str, float] = {}
        # The reason for each missing value, by its name. The name "" stands for them all.
        self.reasons: dict[str, str] = {}


@sampler
def activity(probe: Probe) -> bool:
    """Sample the GPU's activity, or else its GPU instances'. That is final if it has no GPM."""
    if not _is_supported(probe):
        return probe.missing.setdefault("activity", "UNSUPPORTED") == "UNSUPPORTED"
    targets = _targets(probe)
    if None not in targets:
        probe.missing["activity"] = "UNSUPPORTED"
    kept = probe.kept.setdefault("GPM series", {})
    for key in kept.keys() - targets.keys():
        _free(kept.pop(key))
    for key, uuids in targets.items():
        series = kept[key] = kept.get(key) or _Series()
        if time.monotonic() - series.sampled_at >= MIN_PERIOD_SECONDS:
            _sample(probe, key and key[0], series)
        path = "mig_devices.activity" if key else "activity"
        if key:
            probe.values.setdefault(path, {}).update(dict.fromkeys(uuids, series.averages))
        elif series.averages:
            probe.values[path] = series.averages
        for name, reason in series.reasons.items():
            probe.missing[f"{path}.{name}".rstrip(".")] = reason
    return False


def _targets(probe: Probe) -> dict[tuple[int, str] | None, list[str]]:
    """Return the UUIDs of the MIG devices by their GPU instance, or None for the whole GPU.

    An instance is known by its ID and its first UUID, which tells when it has been recreated.
    """
    if not (probe.kept.get("MIG is on") or probe.kept.get("MIG handles")):
        return {None: []}
    by_id: dict[int, list[str]] = {}
    for _handle, fields in probe.kept.get("MIG handles", ()):
        if fields["gpu_instance_id"] is not None:
            by_id.setdefault(fields["gpu_instance_id"], []).append(fields["uuid"])
    return {(instance, uuids[0]): uuids for instance, uuids in by_id.items()}


def release(probe: Probe) -> None:
    """Free a GPU's samples, which NVML allocates and Python does not collect."""
    if probe.running != "activity":  # Otherwise the driver may still write to them.
        for series in probe.kept.pop("GPM series", {}).values():
            _free(series)


def _is_supported(probe: Probe) -> bool:
    if "has GPM" not in probe.kept and (
        support := probe.call("activity", lambda: pynvml.nvmlGpmQueryDeviceSupport(probe.handle))
    ):
        probe.kept["has GPM"] = bool(support.isSupportedDevice)
    return bool(probe.kept.get("has GPM"))


def _sample(probe: Probe, instance: int | None, series: _Series) -> None:
    had_sample, series.has_sample = series.has_sample, False
    series.sampled_at = probe.call_began_at = time.monotonic()
    series.averages, series.reasons = {}, {"": "TIMED_OUT"}
    if not _LOCK.acquire(blocking=False):
        return
    try:
        while len(series.buffers) < 2:
            series.buffers.append(pynvml.nvmlGpmSampleAlloc())
        older, newer = series.buffers
        if instance is None:
            pynvml.nvmlGpmSampleGet(probe.handle, newer)
        else:
            pynvml.nvmlGpmMigSampleGet(probe.handle, instance, newer)
        series.buffers, series.has_sample = [newer, older], True
        if had_sample:
            series.averages, series.reasons = _averages(older, newer)
    except pynvml.NVMLError as error:
        series.reasons = {"": reason_of(error)}
    finally:
        _LOCK.release()


def _averages(older: Any, newer: Any) -> tuple[dict[str, float], dict[str, str]]:
    """Return the averages between two samples, and the reasons for those that are missing."""
    _REQUEST.sample1, _REQUEST.sample2 = older, newer
    for name, result in _RESULTS.items():
        result.metricId, result.value = _METRICS[name], math.nan
    pynvml.nvmlGpmMetricsGet(_REQUEST)
    averages, reasons = {}, {}
    for name, result in _RESULTS.items():
        value, is_percent = result.value, name.endswith("percent")
        if status := result.nvmlReturn:
            reasons[name] = reason_of(pynvml.NVMLError(status))
        elif not 0 <= value <= (101 if is_percent else MAX_MIB_PER_SECOND):  # NaN fails too.
            reasons[name] = "FAILED"
        else:
            averages[name] = min(value, 100) if is_percent else int(value * (1 << 20))
    return averages, reasons


def _free(series: _Series) -> None:
    for buffer in series.buffers:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlGpmSampleFree(buffer)
