"""Samples how the GPUs are connected to each other and to the host's memory.

This runs once for all GPUs, because a call for a pair would hang with either of the two.
"""

import itertools
from typing import Any

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    NVML_FAILURES,
    Probe,
    reason_of,
    sampler,
    unsupported,
)

_NUMA_MASK_WORDS = 16
_KINDS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "LINK_KIND_SAME_BOARD",
    pynvml.NVML_TOPOLOGY_SINGLE: "LINK_KIND_PCIE_SWITCH",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "LINK_KIND_PCIE_SWITCHES",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "LINK_KIND_HOST_BRIDGE",
    pynvml.NVML_TOPOLOGY_NODE: "LINK_KIND_NUMA_NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "LINK_KIND_SYSTEM",
}


@sampler
def topology(probe: Probe, *indices: int) -> None:
    """Sample the GPUs at these indices. The result has each one's values and missing, by UUID."""
    gpus = [gpu for index in indices if (gpu := probe.node.probes.get(index)) and gpu.handle]
    values: dict[Probe, dict[str, Any]] = {gpu: {} for gpu in gpus}
    missing: dict[Probe, dict[str, str]] = {gpu: {} for gpu in gpus}
    for gpu in gpus:
        try:
            values[gpu]["topology.numa_node"] = _numa_node(gpu)
        except NVML_FAILURES as error:
            missing[gpu]["topology.numa_node"] = _reason(error)
    for first, second in itertools.combinations(gpus, 2):
        try:
            kind = _link_kind(first, second)
        except NVML_FAILURES as error:
            missing[first]["topology.links"] = missing[second]["topology.links"] = _reason(error)
            continue
        for gpu, other in ((first, second), (second, first)):
            values[gpu].setdefault("topology.links", []).append({"uuid": other.uuid, "kind": kind})
    probe.values = {gpu.uuid: (values[gpu], missing[gpu]) for gpu in gpus}


def _reason(error: Exception) -> str:
    # The error of a call for a pair does not say which of the two GPUs is at fault.
    return "FAILED" if reason_of(error) in ("LOST", "RESET_REQUIRED") else reason_of(error)


def _numa_node(gpu: Probe) -> int:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    words = pynvml.nvmlDeviceGetMemoryAffinity(gpu.handle, _NUMA_MASK_WORDS, scope)
    mask: int = sum(word << 64 * position for position, word in enumerate(words))
    if mask.bit_count() != 1:  # The GPU is near no node, or equally near several.
        raise unsupported()
    return mask.bit_length() - 1


def _link_kind(first: Probe, second: Probe) -> str:
    pair = (first.handle, second.handle)
    if first.kept.get("has NVLinks", True) and second.kept.get("has NVLinks", True):
        try:
            status = pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status == pynvml.NVML_P2P_STATUS_OK:
                return "LINK_KIND_NVLINK"
        except pynvml.NVMLError as error:
            if reason_of(error) != "UNSUPPORTED":
                raise
    if (level := pynvml.nvmlDeviceGetTopologyCommonAncestor(*pair)) not in _KINDS:
        raise ValueError(f"{level} is not a topology level")
    return _KINDS[level]
