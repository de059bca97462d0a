"""Converts the output of `nvidia-smi -q -x` and a `Gpu` message to dicts that can be compared.

The keys are field paths within `Gpu`. Sizes are in MiB, and a value of N/A is None.
"""

from tests.double.machine import MIB

# The XML tags of each field. They differ between driver versions, and the first one found is used.
_TAGS = {
    "minor_number": ["minor_number"],
    "utilization.gpu_percent": ["utilization/gpu_util"],
    "utilization.memory_percent": ["utilization/memory_util"],
    "utilization.encoder_percent": ["utilization/encoder_util"],
    "utilization.decoder_percent": ["utilization/decoder_util"],
    "power.draw_watts": [
        "gpu_power_readings/average_power_draw",
        "gpu_power_readings/instant_power_draw",
        "gpu_power_readings/power_draw",
        "power_readings/power_draw",
    ],
    "power.limit_watts": [
        "gpu_power_readings/current_power_limit",
        "power_readings/enforced_power_limit",
    ],
    "thermal.gpu_celsius": ["temperature/gpu_temp"],
    "thermal.memory_celsius": ["temperature/memory_temp"],
    "thermal.fan_percent": ["fan_speed"],
    "errors.pcie_replay_count": ["pci/replay_counter"],
    "clocks.sm_mhz": ["clocks/sm_clock"],
    "clocks.memory_mhz": ["clocks/mem_clock"],
    "clocks.performance_state": ["performance_state"],
    "pcie.generation": ["pci/pci_gpu_link_info/pcie_gen/current_link_gen"],
    "pcie.lane_count": ["pci/pci_gpu_link_info/link_widths/current_link_width"],
    "errors.retired_pages_corrected_count": [
        "retired_pages/multiple_single_bit_retirement/retired_count"
    ],
    "errors.retired_pages_uncorrected_count": ["retired_pages/double_bit_retirement/retired_count"],
}
# An ECC count is the sum of all its tags that are present.
_ECC_KINDS = {
    "corrected": ["sram_correctable", "dram_correctable", "single_bit/total"],
    "uncorrected": [
        "sram_uncorrectable",
        "sram_uncorrectable_parity",
        "sram_uncorrectable_secded",
        "dram_uncorrectable",
        "double_bit/total",
    ],
}
_ECC_TAGS = {
    f"errors.{prefix}ecc_{kind}_count": (period, tags)
    for prefix, period in (("", "volatile"), ("lifetime_", "aggregate"))
    for kind, tags in _ECC_KINDS.items()
}
_MEMORY_FIELDS = ("total", "reserved", "used", "free")


def reported(gpu):
    """Return the values in one <gpu> element of nvidia-smi's output."""
    values = {path: next(iter(_numbers(gpu, tags)), None) for path, tags in _TAGS.items()}
    for path, (period, tags) in _ECC_TAGS.items():
        counts = _numbers(gpu.find(f"ecc_errors/{period}"), tags)
        values[path] = sum(counts) if counts else None
    reasons = [*gpu.iterfind("clocks_event_reasons/*"), *gpu.iterfind("clocks_throttle_reasons/*")]
    return values | {
        "uuid": gpu.findtext("uuid"),
        "name": gpu.findtext("product_name"),
        "pci_bus_id": gpu.findtext("pci/pci_bus_id"),
        "memory": _reported_memory(gpu),
        "mig_enabled": {"Enabled": True, "Disabled": False}.get(
            gpu.findtext("mig_mode/current_mig")
        ),
        "clocks.throttle_reasons": (
            {r.tag.partition("_reason_")[2] for r in reasons if r.text == "Active"}
            if reasons
            else None
        ),
        "mig_devices": {
            _instance(device): _reported_memory(device)
            for device in gpu.iterfind("mig_devices/mig_device")
        },
        "processes": {
            int(process.findtext("pid")): _number(process, "used_memory")
            for process in gpu.iterfind("processes/process_info")
        },
    }


def served(gpu):
    """Return the same values from a `Gpu` message."""
    values = {}
    for path in (*_TAGS, *_ECC_TAGS, "name", "pci_bus_id", "mig_enabled"):
        parent, _, name = path.rpartition(".")
        values[path] = _get(getattr(gpu, parent) if parent else gpu, name)
    no_reasons = any(entry.field == "clocks.throttle_reasons" for entry in gpu.missing)
    return values | {
        "uuid": gpu.uuid,
        "memory": _served_memory(gpu.memory),
        "clocks.throttle_reasons": None if no_reasons else set(gpu.clocks.throttle_reasons),
        "mig_devices": {
            (device.gpu_instance_id, device.compute_instance_id): _served_memory(device.memory)
            for device in gpu.mig_devices
        },
        "processes": {process.pid: _mebibytes(process, "used_bytes") for process in gpu.processes},
    }


def _number(element, tag):
    """Return the number in a tag's text, such as "70.5 W", "P8" or "16x", or else None."""
    word = (element.findtext(tag) or "").partition(" ")[0].strip("Px")
    if word.isdecimal():
        return int(word)
    return float(word) if word.replace(".", "", 1).isdecimal() else None


def _numbers(element, tags):
    numbers = [_number(element, tag) for tag in tags if element is not None]
    return [number for number in numbers if number is not None]


def _instance(device):
    return _number(device, "gpu_instance_id"), _number(device, "compute_instance_id")


def _reported_memory(element):
    return tuple(_number(element, f"fb_memory_usage/{part}") for part in _MEMORY_FIELDS)


def _get(message, name):
    return getattr(message, name) if message.HasField(name) else None


def _mebibytes(message, name):
    return getattr(message, name) / MIB if message.HasField(name) else None


def _served_memory(memory):
    return tuple(_mebibytes(memory, f"{part}_bytes") for part in _MEMORY_FIELDS)
