"""One GPU's identity and figures, a few NVML calls each."""

import pynvml

from gpustat_svc.sources import conditions
from gpustat_svc.sources.worker import fields
from gpustat_svc.sources.worker.fields import Fields
from gpustat_svc.sources.worker.probe import Handle, Probe, newest, within
from gpustat_svc.v1.snapshot_pb2 import (
    COMPUTE_MODE_DEFAULT,
    COMPUTE_MODE_EXCLUSIVE_PROCESS,
    COMPUTE_MODE_PROHIBITED,
    MISSING_REASON_UNSUPPORTED,
    Memory,
)

# Generous bounds. They catch the all-ones and garbage values that a sick GPU returns.
MAX_BYTES = 1 << 50
MAX_MILLIWATTS = 20_000_000
MAX_MHZ = 100_000
MAX_CELSIUS = 200
MAX_FAN_PERCENT = 200  # NVML allows more than 100.
MAX_COUNTER = (1 << 63) - 1
MAX_SMALL_COUNTER = (1 << 32) - 2

_THROTTLE_REASONS = {
    0x1: "gpu_idle",
    0x2: "applications_clocks_setting",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
    0x100: "display_clocks_setting",
    0x200: "board_limit",
    0x400: "reliability",
}
_COMPUTE_MODES = (
    COMPUTE_MODE_DEFAULT,
    COMPUTE_MODE_EXCLUSIVE_PROCESS,  # "Exclusive thread", which drivers no longer offer.
    COMPUTE_MODE_PROHIBITED,
    COMPUTE_MODE_EXCLUSIVE_PROCESS,
)
_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot of the node",
    3: "peer-to-peer traffic to be drained",
    4: "the GPU to be drained and reset",
}


def read_identity(probe: Probe, handle: Handle) -> None:
    gpu = probe.gpu
    with probe("name"):
        gpu.name = pynvml.nvmlDeviceGetName(handle)
    with probe("pci_bus_id"):
        gpu.pci_bus_id = pynvml.nvmlDeviceGetPciInfo(handle).busId
    with probe("minor_number"):
        gpu.minor_number = pynvml.nvmlDeviceGetMinorNumber(handle)
    with probe("compute_capability"):
        gpu.compute_capability = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))


def read_figures(probe: Probe, handle: Handle) -> None:
    read_memory(probe, handle, probe.gpu.memory, "memory")
    _read_utilization(probe, handle)
    _read_power(probe, handle)
    values = Fields(handle)
    _read_thermal(probe, handle, values)
    _read_clocks(probe, handle)
    _read_faults(probe, handle, values)
    with probe("nvlink"):
        sent = values.get(fields.NVLINK_KIB_SENT, 0, MAX_COUNTER >> 10)
        received = values.get(fields.NVLINK_KIB_RECEIVED, 0, MAX_COUNTER >> 10)
        probe.gpu.nvlink.sent_bytes, probe.gpu.nvlink.received_bytes = sent << 10, received << 10
    with probe("compute_mode"):
        mode = within(pynvml.nvmlDeviceGetComputeMode(handle), 0, len(_COMPUTE_MODES) - 1)
        probe.gpu.compute_mode = _COMPUTE_MODES[mode]


def read_licence(probe: Probe, handle: Handle) -> bool:
    """Tells whether the answer can change. On a GPU that is not virtual, it cannot."""
    with probe("vgpu_licensed"):
        answer = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
        features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
        probe.gpu.vgpu_licensed = any(feature.featureState for feature in features)
        return bool(answer.isGridLicenseSupported)
    return True


def read_memory(probe: Probe, handle: Handle, memory: Memory, field: str) -> None:
    with probe(field):
        # Version 1 counts the driver's reserve as used, so that an idle GPU looks busy.
        info = newest(
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
        )
        total = within(info.total, 1, MAX_BYTES)
        reserved = getattr(info, "reserved", None)
        for part in (info.used, info.free, reserved or 0):
            within(part, 0, total)
        memory.total_bytes, memory.used_bytes, memory.free_bytes = total, info.used, info.free
        if reserved is None:
            probe.lacks(f"{field}.reserved_bytes", MISSING_REASON_UNSUPPORTED)
        else:
            memory.reserved_bytes = reserved


def read_memory_again(probe: Probe, handle: Handle, mig_handles: dict[str, Handle]) -> None:
    """After the process list, keeping the larger use.

    Otherwise what a process took in between would seem to be the memory of one that is not listed.
    """
    gpu = probe.gpu
    devices = [(mig_handles[device.uuid], device.memory) for device in gpu.mig_devices]
    for device, memory in devices or [(handle, gpu.memory)]:
        if memory.HasField("total_bytes"):
            read_memory(Probe(gpu.index), device, later := Memory(), "memory")
            if later.used_bytes > memory.used_bytes:
                memory.CopyFrom(later)


def _read_utilization(probe: Probe, handle: Handle) -> None:
    utilization = probe.gpu.utilization
    rates = None
    with probe("utilization.gpu_percent"):
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
        utilization.gpu_percent = within(rates.gpu, 0, 100)
    if rates is None:
        probe.lacks("utilization.memory_percent", probe.gpu.missing[-1].reason)
    else:
        with probe("utilization.memory_percent"):
            utilization.memory_percent = within(rates.memory, 0, 100)
    with probe("utilization.encoder_percent"):
        percent, _period = pynvml.nvmlDeviceGetEncoderUtilization(handle)
        utilization.encoder_percent = within(percent, 0, 100)
    with probe("utilization.decoder_percent"):
        percent, _period = pynvml.nvmlDeviceGetDecoderUtilization(handle)
        utilization.decoder_percent = within(percent, 0, 100)


def _read_power(probe: Probe, handle: Handle) -> None:
    power = probe.gpu.power
    with probe("power.draw_watts"):
        power.draw_watts = within(pynvml.nvmlDeviceGetPowerUsage(handle), 0, MAX_MILLIWATTS) / 1000
    with probe("power.limit_watts"):
        milliwatts = pynvml.nvmlDeviceGetEnforcedPowerLimit(handle)
        power.limit_watts = within(milliwatts, 0, MAX_MILLIWATTS) / 1000
    with probe("power.energy_joules"):
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        power.energy_joules = within(millijoules, 0, MAX_COUNTER) / 1000


def _read_thermal(probe: Probe, handle: Handle, values: Fields) -> None:
    thermal = probe.gpu.thermal
    with probe("thermal.gpu_celsius"):
        celsius = newest(
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        )
        thermal.gpu_celsius = within(celsius, -MAX_CELSIUS, MAX_CELSIUS)
    with probe("thermal.memory_celsius"):
        thermal.memory_celsius = values.get(fields.MEMORY_TEMPERATURE, -MAX_CELSIUS, MAX_CELSIUS)
    with probe("thermal.fan_percent"):
        thermal.fan_percent = within(pynvml.nvmlDeviceGetFanSpeed(handle), 0, MAX_FAN_PERCENT)


def _read_clocks(probe: Probe, handle: Handle) -> None:
    clocks = probe.gpu.clocks
    with probe("clocks.sm_mhz"):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
        clocks.sm_mhz = within(mhz, 0, MAX_MHZ)
    with probe("clocks.memory_mhz"):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        clocks.memory_mhz = within(mhz, 0, MAX_MHZ)
    with probe("clocks.throttle_reasons"):
        mask = newest(
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
        within(mask, 0, MAX_COUNTER)
        bits = (1 << shift for shift in range(mask.bit_length()) if mask >> shift & 1)
        clocks.throttle_reasons.extend(_THROTTLE_REASONS.get(bit) or hex(bit) for bit in bits)


def _read_faults(probe: Probe, handle: Handle, values: Fields) -> None:
    errors = probe.gpu.errors
    with probe("errors.ecc_corrected_count"):
        errors.ecc_corrected_count = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC
        )
    with probe("errors.ecc_uncorrected_count"):
        errors.ecc_uncorrected_count = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
    with probe("errors.pcie_replay_count"):
        replays = pynvml.nvmlDeviceGetPcieReplayCounter(handle)
        errors.pcie_replay_count = within(replays, 0, MAX_SMALL_COUNTER)
    with probe("errors.remapped_rows"):
        corrected, uncorrected, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
        if failed:
            probe.report(conditions.ROW_REMAP_FAILED)
        if pending:
            probe.report(conditions.ROW_REMAP_PENDING)
        within(max(corrected, uncorrected), 0, MAX_SMALL_COUNTER)
        rows = errors.remapped_rows
        rows.corrected_count, rows.uncorrected_count = corrected, uncorrected
        rows.failed = bool(failed)
    reason = None if errors.HasField("remapped_rows") else probe.gpu.missing[-1].reason
    if reason and reason != MISSING_REASON_UNSUPPORTED:
        probe.lacks(conditions.FIELD, reason)
    with probe(conditions.FIELD, optional=True):
        if action := values.get(fields.RECOVERY_ACTION, -MAX_COUNTER, MAX_COUNTER):
            words = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
            probe.report(conditions.recovery_required(words))
