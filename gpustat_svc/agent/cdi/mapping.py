"""Matches CDI devices to the GPUs and MIG devices behind them, and decides which may be shown."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.registry import Definition
from gpustat_svc.agent.cdi.spec import Edits

UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]+)*", re.IGNORECASE)
# A name such as 1:0 or mig1:0 gives a GPU's index and the position of a MIG device on that GPU.
_MIG_POSITION = re.compile(r"(?:mig)?[0-9]+:([0-9]{1,3})")


class VisibleDevice(NamedTuple):
    """A GPU or MIG device that the server may show."""

    uuid: str
    gpu_index: int
    minor: int | None
    instance: tuple[int, int] | None = None  # A MIG device has its GPU and compute instance IDs.
    is_mig_parent: bool = False


@dataclass(frozen=True)
class Inventory:
    """The facts from a snapshot that the CDI code needs. They change only with the hardware."""

    devices: tuple[VisibleDevice, ...] = ()
    driver_version: str = ""
    # The driver answered, and every GPU's MIG devices are known.
    readable: bool = False
    nvml_missing: bool = False
    # CUDA_VISIBLE_DEVICES keeps some device out of `devices`, or it is not yet known not to.
    has_hidden_gpus: bool = False
    # The server's own container was given only some GPUs, so NVML may not list the others.
    limited_by_runtime: bool = False

    def find(self, name: str) -> VisibleDevice | None:
        """Return the device with this UUID, or the GPU with this index."""
        for device in self.devices:
            has_index = not device.instance and name == str(device.gpu_index)
            if has_index or name.lower() == device.uuid.lower():
                return device
        return None


def devices_behind(definition: Definition, inventory: Inventory) -> list[VisibleDevice]:
    """Return the visible GPUs and MIG devices that a CDI device stands for."""
    return [device for device in dict.fromkeys(_references(definition, inventory)) if device]


def is_visible(definition: Definition, inventory: Inventory) -> bool:
    """Return whether a CDI device may be shown, because it cannot include a hidden GPU."""
    return not inventory.has_hidden_gpus or None not in _references(definition, inventory)


def _references(definition: Definition, inventory: Inventory) -> list[VisibleDevice | None]:
    """Return each device that a CDI device refers to, with None for any that is not visible."""
    edits, name = definition.edits, definition.device.name
    minors = nvidia.gpu_minors(edits)
    found = [device for minor in minors for device in _on_gpu(minor, definition, inventory)]
    # The nodes decide what a container gets, so a UUID name counts only if there are no nodes or
    # if the UUID is unknown, when it may be that of a hidden GPU.
    if UUID.fullmatch(name) and not (minors and inventory.find(name)):
        found.append(inventory.find(name))
    if not minors:
        found += _without_gpu_nodes(edits, inventory)
    # A preview shows the device's variables, which must not leak the UUID of a hidden GPU.
    return found + [None for uuid in UUID.findall(" ".join(edits.env)) if not inventory.find(uuid)]


def _on_gpu(minor: int, definition: Definition, inventory: Inventory) -> list[VisibleDevice | None]:
    """Return the MIG devices that a CDI device has on one GPU, or else the GPU itself.

    MIG devices are recognised by UUID, or else by capability node, or else by position.
    """
    if uuids := [name for name in _aliases(definition) if name.startswith("MIG-")]:
        return [inventory.find(uuid) for uuid in uuids]
    devices = [device for device in inventory.devices if device.minor == minor]
    by_instance = {device.instance: device for device in devices}
    whole_gpu = by_instance.get(None)
    instances = filter(None, map(nvidia.mig_instance, definition.edits.device_nodes))
    if ids := [instance[1:] for instance in instances if instance.gpu_minor == minor]:
        return [by_instance.get(pair) for pair in ids]
    if match := _MIG_POSITION.fullmatch(definition.device.name):
        # Unless the whole GPU is visible, hidden MIG devices may have shifted the positions.
        mig_devices, position = [device for device in devices if device.instance], int(match[1])
        return [mig_devices[position] if whole_gpu and position < len(mig_devices) else None]
    return [whole_gpu]


def _aliases(definition: Definition) -> list[str]:
    """Return the device's name if it is a UUID, or else all the names of the same MIG nodes."""
    if UUID.fullmatch(definition.device.name):
        return [definition.device.name]
    sources = definition.device.node_sources
    if not any("nvidia-caps/" in path for path in sources):
        return []
    return definition.file.parsed.spec.names_by_node_sources[sources]


def _without_gpu_nodes(edits: Edits, inventory: Inventory) -> list[VisibleDevice | None]:
    """Return the GPUs of a device that has no /dev/nvidiaN.

    On WSL and Jetson these are all the GPUs. Elsewhere NVIDIA_VISIBLE_DEVICES names them.
    """
    request = nvidia.getenv(edits, nvidia.VISIBLE_DEVICES)
    if request == "all" or nvidia.has_node(edits, nvidia.WSL_NODE) or nvidia.is_tegra(edits):
        if inventory.has_hidden_gpus:
            return [None]
        return [device for device in inventory.devices if not device.instance]
    if request in ("", "void", "none"):
        return []
    return [inventory.find(entry.strip()) for entry in request.split(",")]
