"""Samples the memory of a GPU or a MIG device."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import MAX_BYTES, Handle, Probe, with_fallback, within
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_UNSUPPORTED, Memory


def read(probe: Probe) -> None:
    read_into(probe.gpu.memory, "memory", probe, probe.handle)


def read_into(memory: Memory, field: str, probe: Probe, handle: Handle) -> None:
    """Fill in the `Memory` message that is at this path within `Gpu`."""
    with probe.step(field):
        memory.CopyFrom(query(handle))
        if not memory.HasField("reserved_bytes"):
            probe.add_missing(f"{field}.reserved_bytes", MISSING_REASON_UNSUPPORTED)


def query(handle: Handle) -> Memory:
    """Return a device's memory figures.

    Version 1 of the call counts the driver's reserve as used, which makes an idle GPU look busy
    (https://github.com/wookayin/gpustat/issues/141). It is the fallback because version 2 is absent
    before R510, and can fail on WSL (https://github.com/XuehaiPan/nvitop/issues/30).
    """
    info = with_fallback(
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
    )
    total = within(info.total, 1, MAX_BYTES)
    used, free = within(info.used, 0, total), within(info.free, 0, total)
    reserved = within(info.reserved, 0, total) if hasattr(info, "reserved") else None
    return Memory(total_bytes=total, reserved_bytes=reserved, used_bytes=used, free_bytes=free)
