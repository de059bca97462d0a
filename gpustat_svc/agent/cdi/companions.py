"""Knows which further libraries and device nodes NVIDIA's libraries use, and where they are."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.spec import Edits

EVERY_PROGRAM = "On WSL, every GPU program"
# See https://github.com/NVIDIA/nvidia-container-toolkit/issues/1739
_DXCORE = "/usr/lib/wsl/lib/libdxcore.so"
# For a mounted library, this has what it is for and the libraries that go with it. Without those,
# EGL falls back to software: https://github.com/NVIDIA/nvidia-container-toolkit/issues/1908
_NEEDS = {
    "libnvidia-ml": ("CUDA", ("libcuda",)),
    "libcuda": ("CUDA", ("libnvidia-ptxjitcompiler",)),
    "libEGL_nvidia": ("EGL", ("libnvidia-eglcore", "libnvidia-glsi")),
    "libGLX_nvidia": ("OpenGL", ("libnvidia-glcore", "libnvidia-glsi", "libnvidia-tls")),
}
# These nodes are made on demand, so a spec that was generated early in the boot can lack them:
# https://github.com/NVIDIA/nvidia-container-toolkit/issues/1982
_NODE_USES = {
    "/dev/nvidia-modeset": "Vulkan programs that display",
    "/dev/nvidia-uvm-tools": "Profilers of unified memory",
}
# Debian keeps some libraries in nvidia/current, and the others two directories up.
_DIRECTORY_LEVELS = 3


class Companion(NamedTuple):
    """A library that a container needs, with the paths at which the host may have it."""

    needed_by: str
    paths: tuple[str, ...]


def omitted_companions(container: Edits) -> Iterator[Companion]:
    """Yield the libraries that a container's own would load, but that no mount provides."""
    mounts = [mount for mount in container.mounts if mount.is_bind]
    mounted = {_stem(mount.container_path) for mount in mounts}
    sources = {PurePosixPath(mount.host_path) for mount in mounts}
    for companion in _companions(container, sorted(sources)):
        in_directory = any(sources.intersection(PurePosixPath(p).parents) for p in companion.paths)
        if _stem(companion.paths[0]) not in mounted and not in_directory:
            yield companion


def omitted_nodes(container: Edits) -> dict[str, str]:
    """Return the host paths of the optional nodes that a container lacks, and who needs each."""
    if not nvidia.has_node(container, nvidia.CONTROL_NODE):
        return {}
    # A driver that runs in a container keeps its nodes under a root of its own.
    sources = (node.source for node in container.device_nodes if node.path == nvidia.CONTROL_NODE)
    root = next(sources, "").rpartition(nvidia.CONTROL_NODE)[0]
    return {root + p: use for p, use in _NODE_USES.items() if not nvidia.has_node(container, p)}


def _companions(container: Edits, sources: list[PurePosixPath]) -> Iterator[Companion]:
    if nvidia.has_node(container, nvidia.WSL_NODE):
        yield Companion(EVERY_PROGRAM, (_DXCORE,))
    for source in sources:
        stem, _, version = source.name.partition(".so.")
        if stem in _NEEDS and nvidia.DRIVER_VERSION.fullmatch(version):
            use, names = _NEEDS[stem]
            directories = list(source.parents)[:_DIRECTORY_LEVELS]
            for name in names:
                yield Companion(use, tuple(str(d / f"{name}.so.{version}") for d in directories))


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".so")[0]
