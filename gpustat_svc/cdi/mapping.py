"""Which live GPUs are behind a CDI device. A device that may include a hidden one ends here."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.registry import Definition
from gpustat_svc.cdi.spec import Edits

UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]+)*", re.IGNORECASE)
_MIG_POSITION = re.compile(r"(?:mig)?[0-9]+:([0-9]{1,3})")


class VisibleDevice(NamedTuple):
    """A visible GPU or MIG device: something that a CDI device can stand for."""

    uuid: str
    gpu_index: int
    minor: int | None
    instance: tuple[int, int] | None = None  # Of a MIG device.
    is_mig_parent: bool = False  # A GPU that is used through its MIG devices.


@dataclass(frozen=True)
class Inventory:
    """All that CDI needs of a snapshot. It changes only when the hardware does."""

    devices: tuple[VisibleDevice, ...] = ()
    driver_version: str = ""
    readable: bool = False
    nvml_missing: bool = False
    # CUDA_VISIBLE_DEVICES keeps something out of `units`, or may turn out to.
    has_hidden_gpus: bool = False
    # NVML itself may list only the GPUs that this container was given.
    limited_by_runtime: bool = False


class DeviceMatch(NamedTuple):
    devices: tuple[VisibleDevice, ...]
    complete: bool  # Nothing that the device refers to is left over.


def match_devices(definition: Definition, inventory: Inventory) -> DeviceMatch:
    edits = definition.edits
    minors = minors_of(edits)
    found: list[VisibleDevice | None] = []
    for minor in minors:
        found += _on_gpu(minor, definition, inventory)
    if UUID.fullmatch(definition.device.name):
        named = _named(definition.device.name, inventory)
        # The nodes decide what a container gets. A stale name only raises a doubt.
        found += [named] if not (minors and named) else []
    if not minors:
        found += _requested(edits, inventory)
    # Whatever its nodes, its variables would show these to whoever previews it.
    found += [None for uuid in UUID.findall(" ".join(edits.env)) if not _named(uuid, inventory)]
    units = tuple(dict.fromkeys(unit for unit in found if unit))
    return DeviceMatch(units, None not in found)


def is_visible(definition: Definition, inventory: Inventory) -> bool:
    return not inventory.has_hidden_gpus or match_devices(definition, inventory).complete


def minors_of(edits: Edits) -> list[int]:
    minors = (nvidia.gpu_minor(node) for node in nvidia.nodes_of(edits))
    return list(dict.fromkeys(minor for minor in minors if minor is not None))


def _on_gpu(minor: int, definition: Definition, inventory: Inventory) -> list[VisibleDevice | None]:
    """The MIG devices that it has on this GPU, or else the GPU."""
    units = [unit for unit in inventory.devices if unit.minor == minor]
    if names := [name for name in _aliases(definition) if name.startswith("MIG-")]:
        return [_named(name, inventory) for name in names]
    by_instance = {unit.instance: unit for unit in units}
    instances = (nvidia.mig_instance(node) for node in definition.edits.device_nodes)
    if here := [instance[1:] for instance in instances if instance and instance.gpu_minor == minor]:
        return [by_instance.get(instance) for instance in here]
    if position := _MIG_POSITION.fullmatch(definition.device.name):
        # A position means nothing in a list from which some are hidden.
        devices = [unit for unit in units if unit.instance and None in by_instance]
        return [*devices[int(position[1]) :], None][:1]
    return [by_instance.get(None)]


def _aliases(definition: Definition) -> list[str]:
    """Its own name if that is a UUID, or else those of its spec's devices with the same nodes."""
    if UUID.fullmatch(definition.device.name):
        return [definition.device.name]
    sources = definition.device.sources
    if not any("nvidia-caps/" in path for path in sources):
        return []
    return definition.file.parsed.spec.names_by_sources[sources]


def _requested(edits: Edits, inventory: Inventory) -> list[VisibleDevice | None]:
    """What a device without /dev/nvidiaN brings: all on WSL and Jetson, or what it asks for."""
    asked = nvidia.value_of(edits.env, nvidia.VISIBLE_DEVICES)
    if asked == "all" or nvidia.has_node(edits, nvidia.WSL) or nvidia.is_tegra(edits):
        return (
            [None]
            if inventory.has_hidden_gpus
            else [u for u in inventory.devices if not u.instance]
        )
    if asked in ("", "void", "none"):
        return []
    return [_named(entry.strip(), inventory) for entry in asked.split(",")]


def _named(name: str, inventory: Inventory) -> VisibleDevice | None:
    for unit in inventory.devices:
        if name.lower() == unit.uuid.lower() or (name == str(unit.gpu_index) and not unit.instance):
            return unit
    return None
