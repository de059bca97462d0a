"""dcgm-exporter's default DEV_ metrics, with its names, units and labels."""

import re
from collections.abc import Iterator
from typing import Literal

from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.server.http.exposition import Exposition, Labels, Series, value_at
from gpustat_svc.telemetry.health import XID_MEANINGS
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.v1.snapshot_pb2 import Gpu, Memory


def _series(name: str, help: str, kind: Literal["gauge", "counter"] = "gauge") -> Series:
    return Series(f"DCGM_FI_DEV_{name}", help, kind)


# By their path within Gpu.
_COPIED = {
    "clocks.sm_mhz": _series("SM_CLOCK", "Clock of the multiprocessors, in MHz."),
    "clocks.memory_mhz": _series("MEM_CLOCK", "Clock of the memory, in MHz."),
    "thermal.gpu_celsius": _series("GPU_TEMP", "Temperature of the GPU, in Celsius."),
    "thermal.memory_celsius": _series("MEMORY_TEMP", "Temperature of the memory, in Celsius."),
    "power.draw_watts": _series("POWER_USAGE", "Power drawn, in watts."),
    "utilization.gpu_percent": _series("GPU_UTIL", "Percent of the time that a kernel ran."),
    "utilization.memory_percent": _series("MEM_COPY_UTIL", "Percent of the time on the bus."),
    "utilization.encoder_percent": _series("ENC_UTIL", "Load of the video encoder, in percent."),
    "utilization.decoder_percent": _series("DEC_UTIL", "Load of the video decoder, in percent."),
    "errors.pcie_replay_count": _series("PCIE_REPLAY_COUNTER", "PCIe packets resent.", "counter"),
    "errors.remapped_rows.corrected_count": _series(
        "CORRECTABLE_REMAPPED_ROWS", "Memory rows replaced after corrected errors.", "counter"
    ),
    "errors.remapped_rows.uncorrected_count": _series(
        "UNCORRECTABLE_REMAPPED_ROWS", "Memory rows replaced after uncorrected errors.", "counter"
    ),
    "errors.remapped_rows.failed": _series("ROW_REMAP_FAILURE", "1 if a row was not replaced."),
    "vgpu_licensed": _series("VGPU_LICENSE_STATUS", "1 if a vGPU feature is licensed."),
}
_MEMORY = {
    "free_bytes": _series("FB_FREE", "Free memory, in MiB."),
    "used_bytes": _series("FB_USED", "Used memory, in MiB."),
    "reserved_bytes": _series("FB_RESERVED", "Memory that the driver keeps, in MiB."),
}
_ENERGY = _series("TOTAL_ENERGY_CONSUMPTION", "Millijoules since the driver loaded.", "counter")
_XID = _series("XID_ERRORS", "The latest XID since this server started, or 0.")
# A rate, though dcgm-exporter calls it a counter.
_NVLINK = _series("NVLINK_BANDWIDTH_TOTAL", "NVLink traffic, in 1,000 KiB a second.", "counter")


def add_series(out: Exposition, publication: Publication, previous: Publication | None) -> None:
    header = publication.header
    earlier = {gpu.uuid: gpu for gpu in previous.gpus} if previous else {}
    for gpu in publication.gpus:
        labels = {
            "gpu": str(gpu.index),
            "UUID": gpu.uuid,
            "pci_bus_id": gpu.pci_bus_id,
            "device": f"nvidia{gpu.index}",
            "modelName": gpu.name,
            "Hostname": header.hostname,
            "DCGM_FI_DRIVER_VERSION": header.driver_version,
        }
        for path, series in _COPIED.items():
            out.add(series, labels, value_at(gpu, path))
        if gpu.power.HasField("energy_joules"):
            out.add(_ENERGY, labels, round(gpu.power.energy_joules * 1000))
        for mig_labels, memory in _memories(gpu):
            for part, series in _MEMORY.items():
                size = value_at(memory, part)
                out.add(series, {**labels, **mig_labels}, size and size // (1 << 20))
        _add_xid(out, gpu, labels)
        if previous and gpu.uuid in earlier:
            seconds = publication.started_at - previous.started_at
            out.add(_NVLINK, labels, _nvlink_rate(gpu, earlier[gpu.uuid], seconds))


def _memories(gpu: Gpu) -> Iterator[tuple[Labels, Memory]]:
    """Of each GPU instance, or else of the GPU: a sum must count no byte twice."""
    if not gpu.mig_devices:
        yield {}, gpu.memory
    for instance, device in {mig_instance_ids(d)[0]: d for d in gpu.mig_devices}.items():
        if instance >= 0:
            # The part that goes is a compute instance's.
            profile = re.sub(r"^[0-9]+c\.", "", device.profile)
            yield {"GPU_I_PROFILE": profile, "GPU_I_ID": str(instance)}, device.memory


def _add_xid(out: Exposition, gpu: Gpu, labels: Labels) -> None:
    if gpu.health.recent_xids:
        code = gpu.health.recent_xids[-1].code
        meaning = XID_MEANINGS.get(code, f"XID {code}")
        out.add(_XID, {**labels, "err_code": str(code), "err_msg": meaning}, code)
    elif all(missing.field not in ("health.recent_xids", "errors") for missing in gpu.missing):
        out.add(_XID, {**labels, "err_code": "0", "err_msg": "No Error"}, 0)


def _nvlink_rate(gpu: Gpu, before: Gpu, seconds: float) -> float | None:
    if not (gpu.HasField("nvlink") and before.HasField("nvlink")):
        return None
    now, then = (g.nvlink.sent_bytes + g.nvlink.received_bytes for g in (gpu, before))
    return (now - then) / 1024 / seconds / 1000 if now >= then else None  # Or the GPU was reset.
