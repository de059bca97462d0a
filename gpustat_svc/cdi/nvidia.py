"""What NVIDIA's device nodes, hooks and variables mean."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpustat_svc.cdi.spec import DeviceNode, Edits, Mount, SpecHook

MAJOR = 195
CONTROL = "/dev/nvidiactl"
UVM = "/dev/nvidia-uvm"
WSL = "/dev/dxg"
TEGRA = ("/dev/nvhost", "/dev/nvgpu/", "/dev/nvmap")
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"

_GPU_NODE = re.compile(r"/dev/nvidia([0-9]{1,3})\Z")
_CAPABILITY_NODE = re.compile(r"/dev/nvidia-caps/nvidia-cap([0-9]{1,5})\Z")
_FIXED_MINORS = {CONTROL: 255, "/dev/nvidia-modeset": 254}
_PRESTART_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")


class MigInstance(NamedTuple):
    """A MIG compute instance."""

    gpu_minor: int
    gpu_instance_id: int
    compute_instance_id: int


def gpu_minor(node: DeviceNode) -> int | None:
    """N in /dev/nvidiaN, which is the GPU's minor number and not its index."""
    if node.major == MAJOR and node.type and node.minor not in _FIXED_MINORS.values():
        return node.minor  # The runtime makes the node from these numbers, whatever its name.
    match = _GPU_NODE.search(node.source) or _GPU_NODE.search(node.path)
    return int(match[1]) if match else None


def fixed_minor(node: DeviceNode) -> int | None:
    """Its minor number, if this is one of the nodes that are always under MAJOR."""
    return _FIXED_MINORS.get(node.path, gpu_minor(node))


def mig_instance(node: DeviceNode) -> MigInstance | None:
    """What a capability node opens, by the layout of /proc/driver/nvidia-caps/mig-minors.

    After three others, 32 GPUs have 15 GPU instances each, each followed by 8 compute instances.
    """
    if not (match := _CAPABILITY_NODE.search(node.source)):
        return None
    gpu, rest = divmod(int(match[1]) - 3, 15 * 9)
    gpu_instance, place = divmod(rest, 9)
    return MigInstance(gpu, gpu_instance, place - 1) if 0 <= gpu < 32 and place else None


def is_per_gpu(node: DeviceNode) -> bool:
    shared = re.fullmatch(r"/dev/(nvidiactl|nvidia-uvm(-tools)?|nvidia-modeset|dxg)", node.path)
    return not (shared or node.path.startswith(TEGRA))


def as_node(mount: Mount) -> DeviceNode:
    return DeviceNode(path=mount.container_path, host_path=mount.host_path)


def nodes_of(container: Edits) -> list[DeviceNode]:
    """With the nodes that are bind mounts, as in rootless containers."""
    mounted = (as_node(mount) for mount in container.mounts if "/dev/" in mount.host_path)
    return [*container.device_nodes, *mounted]


def is_tegra(container: Edits) -> bool:
    return any(node.path.startswith(TEGRA) for node in nodes_of(container))


def has_node(container: Edits, path: str) -> bool:
    return any(node.path == path for node in nodes_of(container))


def has_gpu(container: Edits) -> bool:
    return is_tegra(container) or any(
        node.path in (CONTROL, WSL) or gpu_minor(node) is not None for node in nodes_of(container)
    )


def is_nvidias(hook: SpecHook) -> bool:
    return program(hook) in (*_PRESTART_PROGRAMS, "nvidia-cdi-hook", "nvidia-ctk")


def has_legacy_hook(container: Edits) -> bool:
    """The prestart hook that adds devices and libraries itself, as NVIDIA_VISIBLE_DEVICES says."""
    return any(program(hook) in _PRESTART_PROGRAMS for hook in container.hooks)


def program(hook: SpecHook) -> str:
    return posixpath.basename(hook.path)


def action(hook: SpecHook) -> str:
    """Such as update-ldcache, of `nvidia-ctk hook ...` and `nvidia-cdi-hook ...` alike."""
    words = (word for word in hook.args[1:] if word != "hook" and not word.startswith("-"))
    return next(words, program(hook)) if is_nvidias(hook) else program(hook)


def option(hook: SpecHook, flag: str) -> list[str]:
    """The values of a repeatable flag, written with a space or with `=`."""
    spaced = [value for name, value in zip(hook.args, hook.args[1:], strict=False) if name == flag]
    return spaced + values_of(hook.args, flag)


def values_of(env: Iterable[str], name: str) -> list[str]:
    """In order. The last is the one that counts."""
    return [entry.partition("=")[2] for entry in env if entry.startswith(f"{name}=")]


def value_of(env: Iterable[str], name: str) -> str:
    """Empty if it is not set."""
    return next(reversed(values_of(env, name)), "")


def folders(hook: SpecHook) -> list[str]:
    return [posixpath.normpath(folder) for folder in option(hook, "--folder")]
