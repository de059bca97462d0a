"""The default DCGM_FI_DEV_ metrics of dcgm-exporter, with the same names, units and labels.

See https://github.com/NVIDIA/dcgm-exporter/blob/main/etc/default-counters.csv
"""

import re
from collections.abc import Iterator

from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.server.http.exposition import Exposition, Labels, MetricDesc
from gpustat_svc.server.http.fields import field_value
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.v1.snapshot_pb2 import Gpu, Memory


def _gauge(name: str, help: str) -> MetricDesc:
    return MetricDesc(f"DCGM_FI_DEV_{name}", help)


def _counter(name: str, help: str) -> MetricDesc:
    return MetricDesc(f"DCGM_FI_DEV_{name}", help, "counter")


# The metrics whose value is a field of Gpu, by the field's path.
_GPU_METRICS = {
    "clocks.sm_mhz": _gauge("SM_CLOCK", "SM clock, in MHz."),
    "clocks.memory_mhz": _gauge("MEM_CLOCK", "Memory clock, in MHz."),
    "thermal.gpu_celsius": _gauge("GPU_TEMP", "GPU temperature, in Celsius."),
    "thermal.memory_celsius": _gauge("MEMORY_TEMP", "Memory temperature, in Celsius."),
    "power.draw_watts": _gauge("POWER_USAGE", "Power draw, in watts."),
    "utilization.gpu_percent": _gauge("GPU_UTIL", "Percent of the time that a kernel was running."),
    "utilization.memory_percent": _gauge("MEM_COPY_UTIL", "Memory bus utilization, in percent."),
    "utilization.encoder_percent": _gauge("ENC_UTIL", "Video encoder utilization, in percent."),
    "utilization.decoder_percent": _gauge("DEC_UTIL", "Video decoder utilization, in percent."),
    "errors.pcie_replay_count": _counter("PCIE_REPLAY_COUNTER", "PCIe packets retransmitted."),
    "errors.remapped_rows.corrected_count": _counter(
        "CORRECTABLE_REMAPPED_ROWS", "Memory rows remapped after correctable errors."
    ),
    "errors.remapped_rows.uncorrected_count": _counter(
        "UNCORRECTABLE_REMAPPED_ROWS", "Memory rows remapped after uncorrectable errors."
    ),
    "errors.remapped_rows.failed": _gauge("ROW_REMAP_FAILURE", "1 if a row remapping has failed."),
    "vgpu_licensed": _gauge("VGPU_LICENSE_STATUS", "1 if a vGPU feature is licensed."),
}
# The metrics whose value is a field of Memory, converted to MiB.
_MEMORY_METRICS = {
    "free_bytes": _gauge("FB_FREE", "Free memory, in MiB."),
    "used_bytes": _gauge("FB_USED", "Used memory, in MiB."),
    "reserved_bytes": _gauge("FB_RESERVED", "Memory reserved by the driver, in MiB."),
}
_ENERGY = _counter("TOTAL_ENERGY_CONSUMPTION", "Energy used since the driver loaded, in mJ.")
_XID = _gauge("XID_ERRORS", "The latest XID since this server started, or 0.")
# This value is a rate, but dcgm-exporter declares it as a counter.
_NVLINK = _counter("NVLINK_BANDWIDTH_TOTAL", "NVLink traffic, in units of 1,000 KiB per second.")


def add_metrics(out: Exposition, publication: Publication, previous: Publication | None) -> None:
    """Add the metrics of every GPU. `previous` is the reading before, which rates need."""
    header = publication.header
    previous_gpus = {gpu.uuid: gpu for gpu in previous.gpus} if previous else {}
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
        for path, metric in _GPU_METRICS.items():
            out.add(metric, labels, field_value(gpu, path))
        if gpu.power.HasField("energy_joules"):
            out.add(_ENERGY, labels, round(gpu.power.energy_joules * 1000))
        for mig_labels, memory in _memory_by_instance(gpu):
            for field, metric in _MEMORY_METRICS.items():
                size = field_value(memory, field)
                out.add(metric, {**labels, **mig_labels}, size and size // (1 << 20))
        _add_xid(out, gpu, labels)
        if previous and gpu.uuid in previous_gpus:
            seconds = publication.started_at - previous.started_at
            out.add(_NVLINK, labels, _nvlink_rate(gpu, previous_gpus[gpu.uuid], seconds))


def _memory_by_instance(gpu: Gpu) -> Iterator[tuple[Labels, Memory]]:
    """Yield the MIG labels and memory of each GPU instance, or else the whole GPU's memory.

    Compute instances share their GPU instance's memory, so it is yielded once to keep sums correct.
    """
    if not gpu.mig_devices:
        yield {}, gpu.memory
    for instance, device in {mig_instance_ids(d)[0]: d for d in gpu.mig_devices}.items():
        if instance >= 0:
            # The GPU instance of the compute instance "1c.3g.40gb" has the profile "3g.40gb".
            profile = re.sub(r"^[0-9]+c\.", "", device.profile)
            yield {"GPU_I_PROFILE": profile, "GPU_I_ID": str(instance)}, device.memory


def _add_xid(out: Exposition, gpu: Gpu, labels: Labels) -> None:
    """Add the latest XID, or 0 if there was none. Add nothing if XIDs cannot be read."""
    if gpu.health.recent_xids:
        xid = gpu.health.recent_xids[-1]
        out.add(_XID, {**labels, "err_code": str(xid.code), "err_msg": xid.message}, xid.code)
    elif all(missing.field not in ("health.recent_xids", "errors") for missing in gpu.missing):
        out.add(_XID, {**labels, "err_code": "0", "err_msg": "No Error"}, 0)


def _nvlink_rate(gpu: Gpu, before: Gpu, seconds: float) -> float | None:
    """Return the NVLink traffic between two readings, or None if unknown or the GPU was reset."""
    if not (gpu.HasField("nvlink") and before.HasField("nvlink")):
        return None
    now, then = (g.nvlink.sent_bytes + g.nvlink.received_bytes for g in (gpu, before))
    return (now - then) / 1024 / seconds / 1000 if now >= then else None
