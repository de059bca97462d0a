"""Reads the kernel's memory figures under the host root. It fails as NVML's calls do."""

import os
import re
from contextlib import suppress
from pathlib import Path

import pynvml

from gpustat_svc._base import proc
from gpustat_svc.agent.driver.worker.probe import MAX_BYTES, unsupported, within

# A NUMA node is taken for the GPU's only if their sizes differ by no more than this share.
SIZE_TOLERANCE = 0.1

_NODES = "sys/devices/system/node"
_SIZE = re.compile(r"(\S+): +([0-9]{1,15}) kB$", re.MULTILINE)
# In this mode, called CDMM, the driver keeps the GPU's memory from the kernel.
_DRIVER_MANAGES_MEMORY = re.compile(r'^CoherentGPUMemoryMode: *"?driver\b', re.MULTILINE)


def host_memory(root: str) -> tuple[int, int]:
    """Return the host's total and available memory, in bytes."""
    if _is_imitated(path := _locate(root, "proc/meminfo")):
        raise unsupported()
    sizes = _read_sizes(path, "MemTotal", "MemAvailable")
    total = within(sizes["MemTotal"], 1, MAX_BYTES)
    return total, within(sizes["MemAvailable"], 0, total)


def may_be_gpu_memory(root: str, node: int) -> bool:
    """Return False if a NUMA node has CPUs, or if the kernel manages no GPU's memory."""
    with suppress(OSError):
        if _DRIVER_MANAGES_MEMORY.search(proc.read(_locate(root, "proc/driver/nvidia/params"))):
            return False
    with suppress(OSError):
        return not proc.read(_node_meminfo(root, node).with_name("cpulist")).strip()
    return True


def clean_file_cache(root: str, node: int, gpu_bytes: int) -> int:
    """Return the file cache that the kernel can drop from a NUMA node of a GPU's size, in bytes."""
    sizes = _read_sizes(_node_meminfo(root, node), "Active(file)", "Inactive(file)")
    if abs(sizes.get("MemTotal", gpu_bytes) - gpu_bytes) > SIZE_TOLERANCE * gpu_bytes:
        raise unsupported()
    unwritten = sizes.get("Dirty", 0) + sizes.get("Writeback", 0)
    return max(0, sizes["Active(file)"] + sizes["Inactive(file)"] - unwritten)


def _read_sizes(path: Path, *required: str) -> dict[str, int]:
    try:
        text = proc.read(path)
    except FileNotFoundError:
        raise unsupported() from None
    except PermissionError:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION) from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read") from error
    sizes = {name: int(kib) << 10 for name, kib in _SIZE.findall(text)}
    if not sizes.keys() >= set(required):
        raise ValueError(f"{path} is incomplete")
    return sizes


def _node_meminfo(root: str, node: int) -> Path:
    return _locate(root, f"{_NODES}/node{node}/meminfo")


def _locate(root: str, path: str) -> Path:
    """Return a file under the host root, or else the container's own, which says the same."""
    return Path(root, path) if os.path.lexists(Path(root, path)) else Path("/", path)


def _is_imitated(meminfo: Path) -> bool:
    """Return whether gVisor or LXCFS has made up a /proc/meminfo, which then omits the GPU's use.

    LXCFS mounts its own file over that of the kernel: https://github.com/lxc/lxcfs
    """
    if meminfo == Path("/proc/meminfo") and proc.in_gvisor():
        return True
    with suppress(OSError):  # Every real /proc has `self`.
        return meminfo.stat().st_dev != meminfo.with_name("self").lstat().st_dev
    return False
