"""The memory figures of a device, which come from the driver, the host's kernel, or both."""

from typing import NamedTuple

from gpustat_svc.agent.leases.platform import Platform
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice


class MemoryFigures(NamedTuple):
    """What an account starts from. Sizes are in bytes."""

    usable: int | None  # The total, less the driver's reserve. None if it is unknown.
    used: int  # What no new allocation can have. This is never less than the listed processes use.
    unlisted: int  # What a process that the driver does not list may be using.
    shows_hidden_jobs: bool  # If False, `unlisted` stays 0 even when there is such a process.
    includes_reserve: bool = False  # The driver counts its own reserve as used.
    evictable: int = 0  # File cache that the driver calls used, and that `used` leaves out.


def memory_figures(device: Gpu | MigDevice, listed: int, platform: Platform) -> MemoryFigures:
    """Return the figures of a device whose listed processes use this many bytes."""
    cache = 0
    if isinstance(device, Gpu) and device.HasField("unified_memory"):
        host = device.unified_memory
        if host.HasField("total_bytes"):
            # The host's own programs use the same memory, so its use says nothing about jobs.
            used = max(host.total_bytes - host.available_bytes, listed)
            return MemoryFigures(host.total_bytes, used, unlisted=0, shows_hidden_jobs=False)
        cache = host.file_cache_bytes
    memory = device.memory
    if not memory.HasField("total_bytes"):
        return MemoryFigures(None, listed, unlisted=0, shows_hidden_jobs=False)
    # Memory and processes are read one after the other, and a process may grow in between.
    used = max(memory.used_bytes, listed)
    cache = min(cache, used - listed)
    evictable = cache if cache and platform.evicts_file_cache else 0
    return MemoryFigures(
        usable=memory.total_bytes - memory.reserved_bytes,
        used=used - evictable,
        unlisted=used - listed - cache,
        shows_hidden_jobs=True,
        includes_reserve=not memory.HasField("reserved_bytes"),
        evictable=evictable,
    )
