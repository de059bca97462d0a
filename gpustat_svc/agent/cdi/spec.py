"""The contents of a CDI spec. Each field is read from the key that has its name in camelCase.

The format is defined in https://github.com/cncf-tags/container-device-interface/blob/v1.1.0/SPEC.md
"""

from dataclasses import dataclass, field
from functools import cached_property

from gpustat_svc.agent.hostfiles.formats.limits import Uint32


@dataclass(frozen=True, kw_only=True)
class Located:
    """A part of a spec that knows its line in the file, for error messages."""

    line: int = field(default=1, compare=False)


@dataclass(frozen=True, kw_only=True)
class DeviceNode(Located):
    """A device node to make in the container, at `path`."""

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
        """The node's path on the host."""
        return self.host_path or self.path

    @property
    def has_numbers(self) -> bool:
        """Whether the runtime needs no major and minor from the host. A pipe never does."""
        return bool(self.major) or self.type == "p"


@dataclass(frozen=True, kw_only=True)
class Mount(Located):
    """A mount to add to the container."""

    host_path: str = ""
    container_path: str = ""
    options: tuple[str, ...] = ()
    type: str = ""

    @property
    def is_bind(self) -> bool:
        """Whether `host_path` is a real path, unlike the source of a tmpfs mount, for example."""
        return self.type in ("", "bind", "none") or bool({"bind", "rbind"} & set(self.options))


@dataclass(frozen=True, kw_only=True)
class SpecHook(Located):
    """A program for the runtime to run at the stage that `hook_name` names."""

    hook_name: str = ""
    path: str = ""
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    timeout: int | None = None


@dataclass(frozen=True, kw_only=True)
class NetDevice(Located):
    """A network interface to move from the host into the container."""

    host_interface_name: str = ""
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class IntelRdt(Located):
    """The container's cache and memory bandwidth settings, under Intel RDT."""

    clos_id: str = ""
    l3_cache_schema: str = ""
    mem_bw_schema: str = ""
    schemata: tuple[str, ...] | None = None
    enable_monitoring: bool = False


@dataclass(frozen=True, kw_only=True)
class Edits(Located):
    """Changes to a container. The checks also use this class for a container's whole contents."""

    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    net_devices: tuple[NetDevice, ...] = ()
    hooks: tuple[SpecHook, ...] = ()
    mounts: tuple[Mount, ...] = ()
    intel_rdt: IntelRdt | None = None
    additional_gids: tuple[Uint32, ...] = ()

    @property
    def bind_sources(self) -> list[str]:
        """The host paths that are bind-mounted."""
        return [mount.host_path for mount in self.mounts if mount.is_bind]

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
    """A device that a spec offers, with the edits that only this device needs."""

    name: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    container_edits: Edits = Edits()

    @property
    def node_sources(self) -> frozenset[str]:
        """The host paths of the device's own nodes."""
        return frozenset(node.source for node in self.container_edits.device_nodes)


@dataclass(frozen=True, kw_only=True)
class Spec(Located):
    """A whole spec file. Its own `container_edits` are shared by all its devices."""

    cdi_version: str = ""
    kind: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    devices: tuple[SpecDevice, ...] = ()
    container_edits: Edits = Edits()

    @property
    def all_edits(self) -> list[Edits]:
        """The shared edits, followed by those of each device."""
        return [self.container_edits, *(device.container_edits for device in self.devices)]

    @property
    def annotation_keys(self) -> list[str]:
        """The keys of the spec's own annotations and of its devices'."""
        return [*self.annotations, *(key for device in self.devices for key in device.annotations)]

    @cached_property
    def names_by_node_sources(self) -> dict[frozenset[str], list[str]]:
        """The names of the devices with each set of nodes, which are aliases of one another."""
        names: dict[frozenset[str], list[str]] = {}
        for device in self.devices:
            names.setdefault(device.node_sources, []).append(device.name)
        return names
