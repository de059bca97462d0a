"""A CDI spec. Each field is its key in the file, with the underscores left out."""

from dataclasses import dataclass, field
from functools import cached_property

from gpustat_svc.formats.limits import Uint32


@dataclass(frozen=True, kw_only=True)
class Located:
    line: int = field(default=1, compare=False)


@dataclass(frozen=True, kw_only=True)
class DeviceNode(Located):
    path: str = ""
    host_path: str = ""
    type: str = ""
    major: int = 0
    minor: int = 0
    file_mode: Uint32 | None = None
    permissions: str = ""
    uid: Uint32 | None = None
    gid: Uint32 | None = None

    @property
    def source(self) -> str:
        return self.host_path or self.path

    @property
    def has_numbers(self) -> bool:
        """Whether it needs none from the host. A pipe has none to need."""
        return bool(self.major) or self.type == "p"


@dataclass(frozen=True, kw_only=True)
class Mount(Located):
    host_path: str = ""
    container_path: str = ""
    options: tuple[str, ...] = ()
    type: str = ""


@dataclass(frozen=True, kw_only=True)
class SpecHook(Located):
    hook_name: str = ""
    path: str = ""
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    timeout: int | None = None


@dataclass(frozen=True, kw_only=True)
class NetDevice(Located):
    host_interface_name: str = ""
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class IntelRdt(Located):
    clos_id: str = ""
    l3_cache_schema: str = ""
    mem_bw_schema: str = ""
    schemata: tuple[str, ...] | None = None
    enable_monitoring: bool = False


@dataclass(frozen=True, kw_only=True)
class Edits(Located):
    """Changes to a container. The checks also use it for all that a container has."""

    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    net_devices: tuple[NetDevice, ...] = ()
    hooks: tuple[SpecHook, ...] = ()
    mounts: tuple[Mount, ...] = ()
    intel_rdt: IntelRdt | None = None
    additional_gids: tuple[Uint32, ...] = ()

    def __add__(self, later: "Edits") -> "Edits":
        return Edits(
            env=self.env + later.env,
            device_nodes=self.device_nodes + later.device_nodes,
            net_devices=self.net_devices + later.net_devices,
            hooks=self.hooks + later.hooks,
            mounts=self.mounts + later.mounts,
            intel_rdt=later.intel_rdt or self.intel_rdt,
            additional_gids=self.additional_gids + later.additional_gids,
        )


@dataclass(frozen=True, kw_only=True)
class SpecDevice(Located):
    name: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    container_edits: Edits = Edits()

    @property
    def sources(self) -> frozenset[str]:
        return frozenset(node.source for node in self.container_edits.device_nodes)


@dataclass(frozen=True, kw_only=True)
class Spec(Located):
    cdi_version: str = ""
    kind: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    devices: tuple[SpecDevice, ...] = ()
    container_edits: Edits = Edits()

    @property
    def all_edits(self) -> list[Edits]:
        return [self.container_edits, *(device.container_edits for device in self.devices)]

    @cached_property
    def names_by_sources(self) -> dict[frozenset[str], list[str]]:
        """Devices with the same nodes are one device under several names."""
        names: dict[frozenset[str], list[str]] = {}
        for device in self.devices:
            names.setdefault(device.sources, []).append(device.name)
        return names
