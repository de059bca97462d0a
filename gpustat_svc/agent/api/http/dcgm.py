"""dcgm-exporter's default metrics and common extra ones, with the same names, units and labels.

See https://github.com/NVIDIA/dcgm-exporter/blob/main/etc/default-counters.csv

`promtool check metrics` warns about the style of these names, as it does for dcgm-exporter itself.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpustat_svc._base.text import printable
from gpustat_svc.agent.api.http.exposition import Exposition, Labels, MetricDesc
from gpustat_svc.agent.api.http.fields import field_value
from gpustat_svc.agent.health import xids
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.model import throttling
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Xid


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
    "power.limit_watts": _gauge("ENFORCED_POWER_LIMIT", "The power limit in force, in watts."),
    "power.management_limit_watts": _gauge("POWER_MGMT_LIMIT", "The set power limit, in watts."),
    "thermal.fan_percent": _gauge("FAN_SPEED", "Fan speed, in percent."),
    "clocks.performance_state": _gauge("PSTATE", "Performance state, where 0 is the fastest."),
    "pcie.generation": _gauge("PCIE_LINK_GEN", "The PCIe link's current generation."),
    "pcie.lane_count": _gauge("PCIE_LINK_WIDTH", "The PCIe link's current number of lanes."),
    "errors.remapped_rows.pending": _gauge("ROW_REMAP_PENDING", "1 if a row awaits remapping."),
    "errors.page_retirement_pending": _counter("RETIRED_PENDING", "1 if pages await retirement."),
    **{
        f"errors.{field}_count": _counter(name, help)
        for field, name, help in (
            ("ecc_corrected", "ECC_SBE_VOL_TOTAL", "Corrected errors since the driver loaded."),
            ("ecc_uncorrected", "ECC_DBE_VOL_TOTAL", "Uncorrected errors since the driver loaded."),
            ("lifetime_ecc_corrected", "ECC_SBE_AGG_TOTAL", "All corrected memory errors."),
            ("lifetime_ecc_uncorrected", "ECC_DBE_AGG_TOTAL", "All uncorrected memory errors."),
            ("retired_pages_corrected", "RETIRED_SBE", "Pages retired after corrected errors."),
            ("retired_pages_uncorrected", "RETIRED_DBE", "Pages retired after uncorrected errors."),
            ("nvlink_flit_crc", "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "NVLink flit CRC errors."),
            ("nvlink_data_crc", "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "NVLink data CRC errors."),
            ("nvlink_replay", "NVLINK_REPLAY_ERROR_COUNT_TOTAL", "NVLink retransmissions."),
            ("nvlink_recovery", "NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "NVLink recoveries."),
        )
    },
}
# The metrics whose value is a field of Gpu in a smaller unit, each with the factor.
_SCALED_METRICS = {
    "power.energy_joules": (
        _counter("TOTAL_ENERGY_CONSUMPTION", "Energy used since the driver loaded, in mJ."),
        1e3,
    ),
    "clocks.power_throttled_seconds": (
        _counter("POWER_VIOLATION", "Time throttled by the power limit, in ns."),
        1e9,
    ),
    "clocks.thermal_throttled_seconds": (
        _counter("THERMAL_VIOLATION", "Time throttled by heat, in ns."),
        1e9,
    ),
}
# The metrics whose value is a field of Activity. A percentage becomes a share from 0 to 1.
_ACTIVITY_METRICS = {
    field: MetricDesc(f"DCGM_FI_PROF_{name}", help)
    for field, name, help in (
        ("graphics_percent", "GR_ENGINE_ACTIVE", "The share of the time in which work ran."),
        ("sm_percent", "SM_ACTIVE", "The share of the SMs that were busy."),
        ("sm_occupancy_percent", "SM_OCCUPANCY", "Resident warps, as a share of the maximum."),
        ("tensor_percent", "PIPE_TENSOR_ACTIVE", "The share of the time that tensor cores ran."),
        ("dram_percent", "DRAM_ACTIVE", "The share of the memory's bandwidth that was used."),
        ("pcie_sent_bytes_per_second", "PCIE_TX_BYTES", "Bytes per second sent over PCIe."),
        ("pcie_received_bytes_per_second", "PCIE_RX_BYTES", "Bytes per second received by PCIe."),
        ("nvlink_sent_bytes_per_second", "NVLINK_TX_BYTES", "Bytes per second sent over NVLink."),
        ("nvlink_received_bytes_per_second", "NVLINK_RX_BYTES", "Bytes per second from NVLink."),
    )
}
# The metrics whose value is a field of Memory, converted to MiB.
_MEMORY_METRICS = {
    "total_bytes": _gauge("FB_TOTAL", "All memory, in MiB."),
    "free_bytes": _gauge("FB_FREE", "Free memory, in MiB."),
    "used_bytes": _gauge("FB_USED", "Used memory, in MiB."),
    "reserved_bytes": _gauge("FB_RESERVED", "Memory reserved by the driver, in MiB."),
}
_USED_SHARE = _gauge("FB_USED_PERCENT", "Used memory, as a share from 0 to 1.")
# DCGM has renamed this metric, and dashboards use both names.
_THROTTLE_REASONS = [
    _gauge(name, "The reasons why clocks are held down, as NVML's bit mask.")
    for name in ("CLOCKS_EVENT_REASONS", "CLOCK_THROTTLE_REASONS")
]
_XID = _gauge("XID_ERRORS", "The XID of the GPU's fault, or else its latest since a reset, or 0.")
# This value is a rate, but dcgm-exporter declares it as a counter.
_NVLINK = _counter("NVLINK_BANDWIDTH_TOTAL", "NVLink traffic, in units of 1,000 KiB per second.")


def add_metrics(
    out: Exposition, publication: Publication, derived: "Derived", host_label: str
) -> None:
    """Add the metrics of every GPU."""
    header, nvlink_rates = publication.header, derived.nvlink_rates.by_uuid
    for gpu in publication.gpus:
        labels = {
            "gpu": str(gpu.index),
            "UUID": gpu.uuid,
            "pci_bus_id": gpu.pci_bus_id,
            "device": f"nvidia{gpu.index}",
            "modelName": gpu.name,
            host_label: header.hostname,
            "DCGM_FI_DRIVER_VERSION": header.driver_version,
            **_pod_labels([gpu]),
        }
        for path, metric in _GPU_METRICS.items():
            out.add(metric, labels, field_value(gpu, path))
        for path, (metric, factor) in _SCALED_METRICS.items():
            if (value := field_value(gpu, path)) is not None:
                out.add(metric, labels, round(value * factor))
        if gpu.HasField("clocks") and all(
            m.field != "clocks.throttle_reasons" for m in gpu.missing
        ):
            for metric in _THROTTLE_REASONS:
                out.add(metric, labels, throttling.mask_of(gpu.clocks.throttle_reasons))
        for own_labels, device in _instances(gpu):
            _add_instance(out, device, labels | own_labels)
        _add_xid(out, gpu, labels, derived.xids.by_uuid.get(gpu.uuid, 0))
        out.add(_NVLINK, labels, nvlink_rates.get(gpu.uuid) if gpu.HasField("nvlink") else None)


def _instances(gpu: Gpu) -> Iterator[tuple[dict[str, str], Gpu | MigDevice]]:
    """Yield the labels and one device of each GPU instance, or else the whole GPU.

    Compute instances share their GPU instance's memory, so it is yielded once to keep sums correct.
    """
    if not gpu.mig_devices:
        yield {}, gpu
    by_instance = defaultdict(list)
    for device in gpu.mig_devices:
        by_instance[mig_instance_ids(device)[0]].append(device)
    for instance, devices in by_instance.items():
        if instance >= 0:
            # The GPU instance of the compute instance "1c.3g.40gb" has the profile "3g.40gb".
            profile = re.sub(r"^[0-9]+c\.", "", devices[0].profile)
            labels = {"GPU_I_PROFILE": profile, "GPU_I_ID": str(instance)}
            yield labels | _pod_labels(devices), devices[0]


def _add_instance(out: Exposition, device: Gpu | MigDevice, labels: Labels) -> None:
    memory = device.memory
    for field, metric in _MEMORY_METRICS.items():
        size = field_value(memory, field)
        out.add(metric, labels, size and size // (1 << 20))
    if usable_bytes := memory.total_bytes - memory.reserved_bytes:
        out.add(_USED_SHARE, labels, memory.used_bytes / usable_bytes)
    for field, metric in _ACTIVITY_METRICS.items():
        value = field_value(device.activity, field)
        out.add(metric, labels, value and (value / 100 if field.endswith("percent") else value))


def _pod_labels(devices: Sequence[Gpu | MigDevice]) -> dict[str, str]:
    """Return the labels of the pod that has these devices to itself, or none if no pod does."""
    holders = [t for device in devices for t in device.sharing.tenants if t.replica_count]
    pods = {(tenant.workload.pod_namespace, tenant.workload.pod_name) for tenant in holders}
    # A time-sliced GPU with one pod is still shared, so its series do not change as pods come.
    advertised_count = sum(device.sharing.replica_count for device in devices)
    if len(pods) != 1 or sum(tenant.replica_count for tenant in holders) < advertised_count:
        return {}
    names = (*pods.pop(), holders[0].container)
    return dict(zip(("namespace", "pod", "container"), map(printable, names), strict=True))


def _add_xid(out: Exposition, gpu: Gpu, labels: Labels, xid: int) -> None:
    """Add the current XID, or 0 if there is none. Add nothing if XIDs cannot be read.

    The label `err_msg` has this server's wording, which is not dcgm-exporter's.
    """
    if xid:
        out.add(_XID, {**labels, "err_code": str(xid), "err_msg": xids.meaning(xid)}, xid)
    elif all(missing.field not in ("health.recent_xids", "errors") for missing in gpu.missing):
        out.add(_XID, {**labels, "err_code": "0", "err_msg": "No Error"}, 0)


class Derived:
    """A listener of the pipeline that keeps the values which no single snapshot has."""

    def __init__(self) -> None:
        self.nvlink_rates, self.xids = _NvlinkRates(), _CurrentXids()

    def record(self, publication: Publication) -> None:
        self.nvlink_rates.record(publication)
        self.xids.record(publication)


class _CurrentXids:
    """Each GPU's XID: that of its fault, or else its latest."""

    def __init__(self) -> None:
        self.by_uuid: dict[str, int] = {}
        self._faulty: set[str] = set()
        self._outdated: dict[str, Xid] = {}  # Each GPU's latest XID when its last fault ended.

    def record(self, publication: Publication) -> None:
        for gpu in publication.gpus:
            latest = gpu.health.recent_xids[-1] if gpu.health.recent_xids else Xid()
            numbers = (xids.number_in(condition.code) for condition in gpu.health.conditions)
            if fault := next(filter(None, numbers), 0):
                self._faulty.add(gpu.uuid)
            elif gpu.uuid in self._faulty:
                self._faulty.remove(gpu.uuid)
                self._outdated[gpu.uuid] = copy.copy(latest)
            is_outdated = latest == self._outdated.get(gpu.uuid)
            self.by_uuid[gpu.uuid] = fault or (0 if is_outdated else latest.code)


class _NvlinkRates:
    """Each GPU's NVLink traffic between its last samples."""

    def __init__(self) -> None:
        self.by_uuid: dict[str, float] = {}
        self._last: dict[str, tuple[float, int]] = {}  # The time and the bytes of each sample.

    def record(self, publication: Publication) -> None:
        before, times = self._last, publication.freshness.sample_times
        self._last = {
            gpu.uuid: (times[gpu.uuid]["nvlink"], gpu.nvlink.sent_bytes + gpu.nvlink.received_bytes)
            for gpu in publication.gpus
            if gpu.HasField("nvlink")
        }
        rates = {}
        for uuid in self._last.keys() & before.keys():
            (earlier_at, earlier_bytes), (at, total_bytes) = before[uuid], self._last[uuid]
            if at == earlier_at and uuid in self.by_uuid:
                rates[uuid] = self.by_uuid[uuid]
            elif at > earlier_at and total_bytes >= earlier_bytes:  # A reset restarts the counters.
                rates[uuid] = (total_bytes - earlier_bytes) / 1024 / 1000 / (at - earlier_at)
        self.by_uuid = rates
