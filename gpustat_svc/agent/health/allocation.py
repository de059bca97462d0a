"""Tells a GPU that NVML should list from one that this server is not meant to have.

The server is not meant to have a GPU in these cases:

- CUDA_VISIBLE_DEVICES hides it, NVIDIA_VISIBLE_DEVICES lists particular GPUs, or the server runs in
  a Slurm job.
- The host has bound it to another driver, such as vfio-pci, or excluded it from NVIDIA's.
- /sys, /proc/driver/nvidia and /dev show that working GPUs are withheld from the server, and
  NVIDIA_VISIBLE_DEVICES is not "all".
- /sys shows no GPU, as under gVisor, and this one was listed in this boot and has not failed.

known_gpus.py also forgets the old cards of a virtual machine that starts on another host.
"""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.store.records import KnownGpu
from gpustat_svc.model.selectors import by_index_or_uuid
from gpustat_svc.model.visibility import VARIABLE
from gpustat_svc.v1.snapshot_pb2 import Gpu

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class PciState(Enum):
    """What the host has done with a GPU on its PCI bus."""

    AVAILABLE = auto()  # It has no driver, or this process may open it.
    WITHHELD = auto()  # It is kept from this container or job.
    SET_ASIDE = auto()  # It is excluded from the driver, or passed to a virtual machine.


class Allocation(NamedTuple):
    """What shows which of the host's GPUs this server was given."""

    environment: Mapping[str, str]
    boot_id: str
    on_bus: Mapping[str, PciState]  # By address. It is empty where sysfs does not show the GPUs.

    @property
    def is_partial(self) -> bool:
        """Whether the host may have GPUs of which this server must say nothing."""
        given = self.environment.get("NVIDIA_VISIBLE_DEVICES", "")
        is_withheld = given != "all" and PciState.WITHHELD in self.on_bus.values()
        is_confined = VARIABLE in self.environment or "SLURM_JOB_ID" in self.environment
        return is_confined or is_withheld or given not in ("", "all")

    def includes(self, address: str, known: KnownGpu | None, failed: Collection[str]) -> bool:
        """Return whether NVML should list a GPU that it does not.

        `known` is how it was last listed, and `failed` has the addresses of GPUs that have failed.
        """
        state, given = self.on_bus.get(address), self.environment.get("NVIDIA_VISIBLE_DEVICES", "")
        if state is PciState.SET_ASIDE or "SLURM_JOB_ID" in self.environment or self._hides(known):
            return False
        if given not in ("", "void"):  # A runtime sets "void" where CDI chooses the GPUs.
            return given == "all"
        has_rebooted = known and self.boot_id and known.boot_id not in ("", self.boot_id)
        if self.on_bus:
            # A container that asks for all GPUs gets no device node for one that failed to start.
            excused = failed if has_rebooted or not known else ()
            withheld = (at for at, state in self.on_bus.items() if state is PciState.WITHHELD)
            return all(at in excused for at in withheld)
        # With nothing else to go by, a GPU that worked in this boot is in another container.
        return not given and bool(address in failed or has_rebooted)

    def _hides(self, known: KnownGpu | None) -> bool:
        if VARIABLE not in self.environment:
            return False
        gpus = [Gpu(uuid=known.uuid, index=known.gpu_index)] if known else []
        entries = self.environment[VARIABLE].replace(",", " ").split()
        return not any(by_index_or_uuid(entry, gpus) for entry in entries)


def read_bus(host_root: Path, listed: Collection[str]) -> dict[str, PciState]:
    """Return the state of each NVIDIA GPU on the PCI bus. This blocks, and may hang.

    `listed` has the addresses of the GPUs that NVML lists, which need no closer look.
    """
    states = {}
    for device in sorted(host_root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError):
            is_gpu = proc.read(device / "class").startswith(_DISPLAY_CLASS)
            # A virtual function never becomes a GPU of the host.
            is_gpu = is_gpu and not os.path.lexists(device / "physfn")
            if is_gpu and proc.read(device / "vendor").strip() == _NVIDIA:
                address = pci_address(device.name)
                is_listed = address in listed
                states[address] = PciState.AVAILABLE if is_listed else _state_of(device, host_root)
    return states


def _state_of(device: Path, host_root: Path) -> PciState:
    if not (device / "driver").is_symlink():
        return PciState.AVAILABLE
    if (device / "driver").readlink().name != "nvidia":
        return PciState.SET_ASIDE
    try:
        information = proc.read(host_root / "proc/driver/nvidia/gpus" / device.name / "information")
    except OSError:
        # A container is shown only its own GPUs there. See src/nvc_mount.c in
        # https://github.com/NVIDIA/libnvidia-container
        return PciState.WITHHELD
    if re.search(r"GPU Excluded:\s*Yes", information):
        return PciState.SET_ASIDE
    minor = re.search(r"Device Minor:\s*(\d+)", information)
    # access(2) obeys device cgroups, and unlike open(2) it does not start the GPU.
    roots = (root for root in (Path("/"), host_root) if (root / "dev/nvidiactl").exists())
    nodes = (root / f"dev/nvidia{minor[1]}" for root in roots) if minor else ()
    may_open = all(os.access(node, os.R_OK | os.W_OK) for node in nodes)
    return PciState.AVAILABLE if may_open else PciState.WITHHELD
