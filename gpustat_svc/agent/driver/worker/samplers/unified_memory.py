"""Samples what the host's kernel says of memory that it shares with a GPU.

A GB10 has only the host's memory. The memory of a GH200 or GB200 is a NUMA node of the host, so the
kernel keeps file cache there, and NVML counts that as used.

The module `meminfo` is imported only for those GPUs, which keeps the worker small for all others.
"""

import functools
import re
from collections.abc import Callable

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, sampler
from gpustat_svc.agent.driver.worker.samplers.memory import memory_of

Figures = dict[str, int]  # The fields of a `UnifiedMemory` message.

FIELD = "unified_memory"
MAX_NUMA_NODE = 1023
# MemAvailable never stands still, and each change has the processes listed again. So a rise that
# is smaller than this is ignored.
MIN_RISE_BYTES = 64 << 20


@sampler
def unified_memory(probe: Probe) -> bool:
    """Sample the host's figures. That is final on a GPU whose memory only the driver manages."""
    if not probe.kept.get("read unified memory"):
        probe.kept["read unified memory"] = probe.call(FIELD, lambda: _choose_reader(probe))
    if not (read := probe.kept["read unified memory"]):
        return not probe.missing
    if found := probe.call(FIELD, read):
        probe.values[FIELD] = found
    probe.kept[FIELD] = found
    return False


def lower_figures(probe: Probe) -> None:
    """Correct the last sample, if there is less available memory or file cache now.

    This does for the host's figures what `raise_used_memory` does for the driver's.
    """
    if earlier := probe.kept.get(FIELD):
        later = probe.call("", probe.kept["read unified memory"]) or earlier
        probe.kept[FIELD] = lowest = {name: min(earlier[name], later[name]) for name in earlier}
        probe.node.add_sample(probe, FIELD, probe.call_began_at, ({FIELD: lowest}, {}, False))


def _choose_reader(probe: Probe) -> Callable[[], Figures | None] | None:
    """Return the function that reads a GPU's figures, or None if it has no unified memory."""
    if re.search(r"\bGB10\b", probe.kept.get("name", "")):
        return functools.partial(_host_memory, probe)
    try:
        node = pynvml.nvmlDeviceGetNumaNodeId(probe.handle)
    except (
        pynvml.NVMLError_NotSupported,
        pynvml.NVMLError_FunctionNotFound,
        pynvml.NVMLError_InvalidArgument,
    ):
        return None
    from gpustat_svc.agent.driver.worker import meminfo

    if 0 <= node <= MAX_NUMA_NODE and meminfo.may_be_gpu_memory(probe.node.host_root, node):
        return functools.partial(_file_cache, probe, node)
    return None


def _host_memory(probe: Probe) -> Figures:
    from gpustat_svc.agent.driver.worker import meminfo

    total, available = meminfo.host_memory(probe.node.host_root)
    earlier = probe.kept.get(FIELD)
    if earlier and 0 < available - earlier["available_bytes"] < MIN_RISE_BYTES:
        available = earlier["available_bytes"]
    return {"total_bytes": total, "available_bytes": available}


def _file_cache(probe: Probe, node: int) -> Figures | None:
    """Return how much of the last sample of used memory is file cache that the kernel can drop."""
    from gpustat_svc.agent.driver.worker import meminfo

    values, _missing = probe.kept.get("memory", ({}, {}))
    if not (sampled := values.get("memory")):
        return None
    # The cache can grow or give way to a job at any moment. So the driver is asked again between
    # two reads of the file, and whatever was not cache in both of them counts as in use.
    where = (probe.node.host_root, node, sampled["total_bytes"])
    before = meminfo.clean_file_cache(*where)
    used = memory_of(probe.handle)["used_bytes"]
    cache = min(before, meminfo.clean_file_cache(*where), used)
    return {"file_cache_bytes": max(0, min(cache, sampled["used_bytes"] - (used - cache)))}
