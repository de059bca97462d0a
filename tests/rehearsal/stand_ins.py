"""Writes an `nvidia-smi` and a `libcuda.so.1` that describe one of the double's machines.

They share no code with the product, or with the parser in tests/smi.py, so that a mistake in either
shows as a disagreement. Their output is fixed when they are written.
"""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from tests.double.machine import MIB, NVLINK, Error

NVIDIA_SMI = """#!/bin/sh
case "$*" in
    "-q -x") exec cat "$0.query" ;;
    "nvlink -s") exec cat "$0.nvlink" ;;
    "topo -m") exec cat "$0.topo" ;;
    *) echo "The stand-in does not know these arguments: $*" >&2; exit 2 ;;
esac
"""
# These are the names of the low bits of the throttle mask, lowest first.
REASONS = ("gpu_idle", "applications_clocks_setting", "sw_power_cap", "hw_slowdown")
LINK_STATES = ("<inactive>", "26.562 GB/s", "<sleep>")
TOPOLOGY_CELLS = {NVLINK: "NV18", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


def install(machine):
    """Write both stand-ins, and return the variables that lead to them and to the double."""
    directory = machine.directory / "stand-ins"
    directory.mkdir()
    (directory / "nvidia-smi").write_text(NVIDIA_SMI)
    (directory / "nvidia-smi").chmod(0o755)
    (directory / "nvidia-smi.query").write_bytes(_query(machine))
    (directory / "nvidia-smi.nvlink").write_text("\n".join(_nvlink_lines(machine)))
    (directory / "nvidia-smi.topo").write_text("\n".join(_topology_lines(machine)))
    uuids = ",".join(f'"{gpu.uuid}"' for gpu in machine.gpus)
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wall", f"-DGPU_UUIDS={uuids}"]
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run([*command, "-o", directory / "libcuda.so.1", source], check=True)
    return {
        "NVML_DOUBLE": machine.environment["NVML_DOUBLE"],
        "LD_LIBRARY_PATH": f"{directory}:{machine.environment['LD_LIBRARY_PATH']}",
        "PATH": f"{directory}:{os.environ['PATH']}",
    }


def _query(machine):
    """Return the part of the output of `nvidia-smi -q -x` that the hardware tests read."""
    log = ElementTree.Element("nvidia_smi_log")
    _fill(log, {"driver_version": machine.driver_version})
    for gpu in machine.gpus:
        _fill(element := ElementTree.SubElement(log, "gpu"), _gpu_texts(gpu))
        migs = ElementTree.SubElement(element, "mig_devices")
        for mig in gpu.mig_slots.values():
            ids = {"gpu_instance_id": mig.instance[0], "compute_instance_id": mig.instance[1]}
            _fill(ElementTree.SubElement(migs, "mig_device"), ids | _memory_texts(mig.memory))
        processes = ElementTree.SubElement(element, "processes")
        for device in (gpu, *gpu.mig_slots.values()):
            for process in device.processes:
                texts = {"pid": process.pid, "used_memory": f"{process.used // MIB} MiB"}
                _fill(ElementTree.SubElement(processes, "process_info"), texts)
    return ElementTree.tostring(log)


def _gpu_texts(gpu):
    """Return the text of each tag within <gpu>, by its path."""
    mig_modes = {(0, 0): "Disabled", (1, 1): "Enabled"}
    return {
        "product_name": gpu.name,
        "uuid": gpu.uuid,
        "minor_number": gpu.minor_number,
        "mig_mode/current_mig": mig_modes.get(gpu.mig_mode, "N/A"),
        "pci/pci_bus_id": gpu.pci_bus_id,
        "pci/pci_gpu_link_info/pcie_gen/current_link_gen": gpu.pcie_generation,
        "pci/pci_gpu_link_info/link_widths/current_link_width": f"{gpu.pcie_lanes}x",
        "pci/replay_counter": gpu.pcie_replays,
        "fan_speed": _text("{} %", gpu.fan),
        "performance_state": f"P{gpu.performance_state}",
        **{
            f"clocks_event_reasons/clocks_event_reason_{name}": (
                "Active" if gpu.throttle_mask >> bit & 1 else "Not Active"
            )
            for bit, name in enumerate(REASONS)
        },
        **_memory_texts(gpu.memory),
        "utilization/gpu_util": _text("{[0]} %", gpu.utilization),
        "utilization/memory_util": _text("{[1]} %", gpu.utilization),
        "utilization/encoder_util": _text("{[0]} %", gpu.encoder),
        "utilization/decoder_util": _text("{[0]} %", gpu.decoder),
        "ecc_errors/volatile/dram_correctable": _text("{}", gpu.ecc_corrected),
        "ecc_errors/volatile/dram_uncorrectable": _text("{}", gpu.ecc_uncorrected),
        # The keys of `counters` are NVML's field IDs.
        "ecc_errors/aggregate/dram_correctable": _text("{}", gpu.counters.get(5, 0)),
        "ecc_errors/aggregate/dram_uncorrectable": _text("{}", gpu.counters.get(6, 0)),
        "retired_pages/multiple_single_bit_retirement/retired_count": _text(
            "{}", gpu.counters.get(29, 0)
        ),
        "retired_pages/double_bit_retirement/retired_count": _text("{}", gpu.counters.get(30, 0)),
        "temperature/gpu_temp": f"{gpu.celsius} C",
        "temperature/memory_temp": _text("{} C", gpu.memory_celsius),
        "gpu_power_readings/average_power_draw": f"{gpu.milliwatts / 1000:.2f} W",
        "gpu_power_readings/current_power_limit": f"{gpu.limit_milliwatts / 1000:.2f} W",
        "clocks/sm_clock": f"{gpu.sm_mhz} MHz",
        "clocks/mem_clock": f"{gpu.memory_mhz} MHz",
        "fabric/state": _text("Completed", gpu.fabric),
    }


def _memory_texts(memory):
    parts = zip(("total", "reserved", "used", "free"), memory, strict=True)
    return {f"fb_memory_usage/{name}": f"{size // MIB} MiB" for name, size in parts}


def _text(template, value):
    """Return a value as nvidia-smi prints it, which is N/A if NVML's call for it fails."""
    return "N/A" if isinstance(value, Error) else template.format(value)


def _fill(parent, texts):
    """Add an element for each path, with its text, and any ancestors that it still lacks."""
    for path, text in texts.items():
        element = parent
        for tag in path.split("/"):
            child = element.find(tag)
            element = ElementTree.SubElement(element, tag) if child is None else child
        element.text = str(text)


def _nvlink_lines(machine):
    for index, gpu in enumerate(machine.gpus):
        if not isinstance(gpu.nvlinks, Error):
            yield f"GPU {index}: {gpu.name} (UUID: {gpu.uuid})"
            yield from (f"\t Link {n}: {LINK_STATES[state]}" for n, state in enumerate(gpu.nvlinks))


def _topology_lines(machine):
    indices = range(len(machine.gpus))
    yield "\t".join(["", *(f"GPU{index}" for index in indices), "NIC0", "CPU Affinity"])
    for row in indices:
        cells = [
            " X " if row == column else TOPOLOGY_CELLS[machine.link_between(row, column)]
            for column in indices
        ]
        yield "\t".join([f"GPU{row}", *cells, "SYS", "0-47"])
    yield "\t".join(["NIC0", *("SYS" for _ in indices), " X "])
