"""Looks up on the host the paths that a container refers to, so that the checks need no I/O."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field

from gpustat_svc._base.files import decode
from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.companions import omitted_companions, omitted_nodes
from gpustat_svc.agent.cdi.spec import Edits, Mount
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles, PathStatus

# A mounted directory with such a name may hold libraries, in one of the subdirectories below.
_LIBRARY_DIR_NAME = re.compile(r"lib(32|64)?|\w+-linux-gnu|usr|current|wsl|driver|[\w-]*nvidia")
_LIBRARY_SUBDIRS = ("", "/lib64", "/lib", "/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu")
_PROGRAM_DIRS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin")


@dataclass
class HostPaths:
    """What the host has at the paths of some device nodes, mount sources and hook programs."""

    nodes: dict[str, FileStat | PathStatus] = field(default_factory=dict)
    sources: dict[str, FileStat | PathStatus] = field(default_factory=dict)
    # Each mounted directory that was searched has the relative paths of its NVML files here.
    libraries: dict[str, list[str]] = field(default_factory=dict)
    programs: dict[str, FileStat | PathStatus] = field(default_factory=dict)

    def look_up(self, edits: Edits, host: HostFiles) -> None:
        """Add the paths that these edits refer to."""
        for path in _node_paths(edits):
            self.nodes.setdefault(path, host.look(path, follow=False))
        for source in (*edits.bind_sources, *_companion_paths(edits)):
            if source.startswith("/"):
                self.sources.setdefault(source, host.look(source))
        for source in (mount.host_path for mount in library_dir_mounts(edits)):
            if isinstance(self.source(source), FileStat):
                files = (p for sub in _LIBRARY_SUBDIRS for p in nvml_files(host, source + sub))
                self.libraries[source] = [path.removeprefix(source) for path in files]
        for path in _program_paths(edits):
            found = host.look(path)
            # A container often mounts the host's libraries but not its programs.
            is_hidden = found is PathStatus.ABSENT and not _sees_programs(host, path)
            self.programs.setdefault(path, PathStatus.UNSEEN if is_hidden else found)

    def subset(self, edits: Edits) -> "HostPaths":
        """Return a copy with only the paths that these edits refer to."""
        nodes = set(_node_paths(edits))
        sources = {*(mount.host_path for mount in edits.mounts), *_companion_paths(edits)}
        return HostPaths(
            {path: found for path, found in self.nodes.items() if path in nodes},
            {path: found for path, found in self.sources.items() if path in sources},
            {path: found for path, found in self.libraries.items() if path in sources},
            {path: self.program(path) for path in _program_paths(edits) if path in self.programs},
        )

    def node(self, path: str) -> FileStat | PathStatus:
        """Return what is at a device node's host path, or UNSEEN if it was not looked up."""
        return self.nodes.get(path, PathStatus.UNSEEN)

    def source(self, path: str) -> FileStat | PathStatus:
        """Return what is at a mount's source, or UNSEEN if it was not looked up."""
        return self.sources.get(path, PathStatus.UNSEEN)

    def program(self, path: str) -> FileStat | PathStatus:
        """Return what is at a hook's path, or UNSEEN if it was not looked up."""
        return self.programs.get(path, PathStatus.UNSEEN)


def _node_paths(edits: Edits) -> list[str]:
    return [*(node.source for node in edits.device_nodes), *omitted_nodes(edits)]


def _companion_paths(edits: Edits) -> list[str]:
    return [path for companion in omitted_companions(edits) for path in companion.paths]


def _program_paths(edits: Edits) -> list[str]:
    """Return the hooks' programs that are on the host. A startContainer hook's is in the image."""
    on_host = (hook.path for hook in edits.hooks if hook.hook_name != "startContainer")
    return [path for path in on_host if path.startswith("/")]


def _sees_programs(host: HostFiles, path: str) -> bool:
    """Return whether a program's own directory, or any usual one, is seen to have files.

    No single program shows this, because a host like Talos has not even /usr/bin/env.
    """
    listings = map(host.names_in, (posixpath.dirname(path), *_PROGRAM_DIRS))
    return any(isinstance(names, list) and names for names in listings)


def library_dir_mounts(container: Edits) -> list[Mount]:
    """Return the mounts that may be directories of libraries, by name or by the loader's path."""
    searched = set(ld_library_path(container)).union(*map(nvidia.ldcache_folders, container.hooks))

    def may_hold_libraries(path: str) -> bool:
        is_searched = any(path + subdir in searched for subdir in _LIBRARY_SUBDIRS)
        return is_searched or bool(_LIBRARY_DIR_NAME.fullmatch(posixpath.basename(path)))

    mounts = (mount for mount in container.mounts if mount.is_bind)
    return [m for m in mounts if may_hold_libraries(posixpath.normpath(m.container_path))]


def ld_library_path(container: Edits) -> list[str]:
    entries = nvidia.getenv(container, "LD_LIBRARY_PATH").split(":")
    return [posixpath.normpath(entry) for entry in entries if entry]


def nvml_files(files: HostFiles, directory: str) -> list[str]:
    """Return the paths in a directory that are NVML under any of its names."""
    if isinstance(names := files.names_in(directory), PathStatus):
        return []
    return [f"{directory}/{name}" for name in names if name.startswith(nvidia.NVML)]


def kernel_module_version(host: HostFiles) -> str:
    """Return the version of the loaded driver without asking NVML, or "" if it is unknown."""
    for path in ("/sys/module/nvidia/version", "/proc/driver/nvidia/version"):
        if isinstance(host.look(path), FileStat):
            with suppress(OSError):
                if match := nvidia.DRIVER_VERSION.search(decode(host.read(path))):
                    return match[0]
    return ""
