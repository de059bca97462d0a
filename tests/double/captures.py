"""Makes the double into the machine that an `nvidia-smi -q -x` capture describes."""

import pynvml

from tests import smi
from tests.double.machine import MIB, Error, Gpu, Mig, Process, uuid_of

_LISTS = {"C": "Compute", "G": "Graphics", "M": "MPSCompute"}
_REASON_BITS = {
    "gpu_idle": pynvml.nvmlClocksEventReasonGpuIdle,
    "applications_clocks_setting": pynvml.nvmlClocksEventReasonApplicationsClocksSetting,
    "sw_power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
}
_UNKNOWN_MEMORY = 2**64 - 1


def load(machine, capture):
    machine.driver_version = capture.findtext("driver_version")
    major, minor = capture.findtext("cuda_version").split(".")
    machine.cuda_version = 1000 * int(major) + 10 * int(minor)
    machine.gpus = [_gpu(element) for element in capture.iterfind("gpu")]
    if int(machine.driver_version.partition(".")[0]) < 510:
        machine.install(without=["*MemoryInfo_v2", "*Processes_v3", "*TemperatureV", "*Mig*"])
    elif "535.43" <= machine.driver_version < "535.86":
        machine.install(wide_entries=True)


def _gpu(element):
    figures = smi.reported(element)

    def answer(*paths, scale=1):
        values = [figures[path] for path in paths]
        return Error.NOT_SUPPORTED if None in values else tuple(round(v * scale) for v in values)

    reasons = figures["clocks.throttle_reasons"]
    gpu = Gpu(
        uuid=figures["uuid"],
        name=figures["name"],
        pci_bus_id=figures["pci_bus_id"],
        minor_number=answer("minor_number"),
        memory=_bytes(figures["memory"]),
        utilization=answer("utilization.gpu_percent", "utilization.memory_percent"),
        encoder=answer("utilization.encoder_percent"),
        decoder=answer("utilization.decoder_percent"),
        milliwatts=answer("power.draw_watts", scale=1000),
        limit_milliwatts=answer("power.limit_watts", scale=1000),
        celsius=answer("thermal.gpu_celsius"),
        memory_celsius=answer("thermal.memory_celsius"),
        fan=answer("thermal.fan_percent"),
        sm_mhz=answer("clocks.sm_mhz"),
        memory_mhz=answer("clocks.memory_mhz"),
        throttle_mask=Error.NOT_SUPPORTED
        if reasons is None
        else sum(map(_REASON_BITS.get, reasons)),
        ecc_corrected=answer("errors.ecc_corrected_count"),
        ecc_uncorrected=answer("errors.ecc_uncorrected_count"),
        pcie_replays=answer("errors.pcie_replay_count"),
        performance_state=answer("clocks.performance_state"),
        pcie_generation=answer("pcie.generation"),
        pcie_lanes=answer("pcie.lane_count"),
        counters={
            pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL: answer("errors.lifetime_ecc_corrected_count"),
            pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL: answer("errors.lifetime_ecc_uncorrected_count"),
            pynvml.NVML_FI_DEV_RETIRED_SBE: answer("errors.retired_pages_corrected_count"),
            pynvml.NVML_FI_DEV_RETIRED_DBE: answer("errors.retired_pages_uncorrected_count"),
        },
        mig_mode=answer("mig_enabled", "mig_enabled"),
    )
    # Captures name no MIG device, so those UUIDs are made up.
    for slot, (instance, memory) in enumerate(figures["mig_devices"].items()):
        gpu.mig_slots[slot] = Mig(
            uuid_of(slot, "MIG"), instance, Error.NOT_SUPPORTED, _bytes(memory)
        )
    for entry in element.iterfind("processes/process_info"):
        pid = int(entry.findtext("pid"))
        used = figures["processes"][pid]
        lists = tuple(_LISTS[kind] for kind in entry.findtext("type").split("+"))
        gpu.processes.append(Process(pid, _UNKNOWN_MEMORY if used is None else used * MIB, lists))
    return gpu


def _bytes(mebibytes):
    return tuple((part or 0) * MIB for part in mebibytes)
