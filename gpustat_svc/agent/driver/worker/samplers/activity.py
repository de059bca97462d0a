"""Samples a GPU's or its MIG instances' activity, through GPU Performance Monitoring (GPM).

GPM computes its averages from two samples, so the first read of a GPU gives none.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import NVML_FAILURES, Probe, missing_reason
from gpustat_svc.v1 import snapshot_pb2 as pb

# This is a second, less the jitter of polling once a second.
MIN_PERIOD_SECONDS = 0.95
LOCK_TIMEOUT_SECONDS = 0.2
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


class _Turns:
    """Lets one GPU at a time use GPM.

    gpud reports crashes from using it on several at once. See its pkg/nvidia-query/nvml/gpm.go in
    https://github.com/leptonai/gpud
    """

    def __init__(self) -> None:
        self.request = pynvml.c_nvmlGpmMetricsGet_t()
        self.request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self.request.numMetrics = len(_METRICS)
        # Indexing a ctypes array is slow, so each entry is looked up only once.
        self.results = {name: self.request.metrics[n] for n, name in enumerate(_METRICS)}
        self._lock = threading.Lock()
        self._taken_at = math.inf

    @contextmanager
    def turn(self) -> Iterator[None]:
        # If a hung GPU has the turn, the others must not be delayed by it at every reading.
        is_hung = time.monotonic() - self._taken_at > LOCK_TIMEOUT_SECONDS
        if not self._lock.acquire(timeout=0 if is_hung else LOCK_TIMEOUT_SECONDS):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        self._taken_at = time.monotonic()
        try:
            yield
        finally:
            self._taken_at = math.inf
            self._lock.release()


_TURNS = _Turns()


class _Series:
    """The samples of a GPU or of one GPU instance, and the averages between the last two."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []  # The one with the last sample is first.
        self.has_sample = False
        self.sampled_at = -math.inf
        self.activity: pb.Activity | None = None
        # The reason for each missing value, by its name. The name "" stands for them all.
        self.reasons: dict[str, pb.MissingReason.ValueType] = {}


def has_mig_devices(probe: Probe) -> bool:
    """Return whether this read has listed MIG devices anew, which then lack their activity."""
    return bool(probe.mig_handles)


def read(probe: Probe) -> None:
    gpu, kept = probe.gpu, probe.kept.setdefault(__name__, {})
    if not _is_supported(probe) or gpu.mig_enabled:
        probe.add_missing("activity", pb.MISSING_REASON_UNSUPPORTED)
    if not probe.kept.get("has GPM"):
        if gpu.mig_devices:
            probe.add_missing("mig_devices.activity", gpu.missing[-1].reason)
        return
    # The key is the ID of the GPU instance, with the UUID that tells when that has been recreated.
    targets: dict[tuple[int, str] | None, list[Any]] = {} if gpu.mig_enabled else {None: [gpu]}
    first_uuids: dict[int, str] = {}
    for device in (device for device in gpu.mig_devices if device.HasField("gpu_instance_id")):
        uuid = first_uuids.setdefault(device.gpu_instance_id, device.uuid)
        targets.setdefault((device.gpu_instance_id, uuid), []).append(device)
    for key in kept.keys() - targets.keys():
        _free(kept.pop(key))
    for key, devices in targets.items():
        series = kept[key] = kept.get(key) or _Series()
        if time.monotonic() - series.sampled_at >= MIN_PERIOD_SECONDS:
            with probe.step():
                _sample(probe, key and key[0], series)
        for device in devices if series.activity else ():
            device.activity.CopyFrom(series.activity)
        path = "mig_devices.activity" if key else "activity"
        for name, reason in series.reasons.items():
            probe.add_missing(f"{path}.{name}".rstrip("."), reason)


def release(kept: dict[str, Any]) -> None:
    """Free a GPU's samples, which NVML allocates and Python does not collect."""
    for series in kept.pop(__name__, {}).values():
        _free(series)


def _is_supported(probe: Probe) -> bool:
    if "has GPM" not in probe.kept:
        with probe.step("activity"):
            support = pynvml.nvmlGpmQueryDeviceSupport(probe.handle)
            probe.kept["has GPM"] = bool(support.isSupportedDevice)
    return bool(probe.kept.get("has GPM"))


def _sample(probe: Probe, instance: int | None, series: _Series) -> None:
    had_sample, series.has_sample = series.has_sample, False
    series.sampled_at, series.activity = time.monotonic(), None
    try:
        with _TURNS.turn():
            while len(series.buffers) < 2:
                series.buffers.append(pynvml.nvmlGpmSampleAlloc())
            older, newer = series.buffers
            if instance is None:
                pynvml.nvmlGpmSampleGet(probe.handle, newer)
            else:
                pynvml.nvmlGpmMigSampleGet(probe.handle, instance, newer)
            series.buffers, series.has_sample = [newer, older], True
            series.reasons = {} if had_sample else {"": pb.MISSING_REASON_TIMED_OUT}
            if had_sample:
                series.activity = _averages(older, newer, series.reasons)
    except NVML_FAILURES as error:
        series.reasons = {"": missing_reason(error)}
        raise


def _averages(older: Any, newer: Any, reasons: dict[str, Any]) -> pb.Activity:
    _TURNS.request.sample1, _TURNS.request.sample2 = older, newer
    for name, result in _TURNS.results.items():
        result.metricId, result.value = _METRICS[name], math.nan
    pynvml.nvmlGpmMetricsGet(_TURNS.request)
    values: dict[str, Any] = {}
    for name, result in _TURNS.results.items():
        value, is_percent = result.value, name.endswith("percent")
        if result.nvmlReturn:
            reasons[name] = missing_reason(pynvml.NVMLError(result.nvmlReturn))
        elif not 0 <= value <= (101 if is_percent else MAX_MIB_PER_SECOND):  # NaN fails too.
            reasons[name] = pb.MISSING_REASON_FAILED
        else:
            values[name] = min(value, 100) if is_percent else int(value * (1 << 20))
    return pb.Activity(**values)


def _free(series: _Series) -> None:
    for buffer in series.buffers:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlGpmSampleFree(buffer)
