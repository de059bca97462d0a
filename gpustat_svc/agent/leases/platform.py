"""The facts about a node, besides its GPUs' readings, on which "idle" and "available" depend."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc.agent.settings import NodeSettings

# Before this release, the driver could not evict file cache from a GPU that is a NUMA node:
# https://github.com/eth-cscs/cscs-docs/blob/main/docs/running/known-issues.md
FIRST_DRIVER_TO_EVICT_CACHE = 570


class Platform(NamedTuple):
    """The kind of machine, its driver, and what its operator allows on an idle GPU."""

    idle_memory: int | None = None  # In bytes. None chooses a default for each GPU.
    is_wsl: bool = False
    driver_version: str = ""

    @property
    def evicts_file_cache(self) -> bool:
        release = self.driver_version.partition(".")[0]
        return release.isdecimal() and int(release) >= FIRST_DRIVER_TO_EVICT_CACHE

    def with_driver(self, version: str) -> "Platform":
        return self._replace(driver_version=version)


DEFAULT_PLATFORM = Platform()


def detect_platform(settings: NodeSettings) -> Platform:
    """Return the node's platform, without the driver's version, which can change."""
    is_wsl = not settings.simulate and _is_wsl(settings.host_root or Path("/"))
    return Platform(settings.idle_memory, is_wsl)


def _is_wsl(host_root: Path) -> bool:
    with suppress(OSError):
        if "microsoft" in proc.read(host_root / "proc/sys/kernel/osrelease").lower():
            return True
    return os.path.lexists(host_root / "dev/dxg")
