"""What the host shows of a container's paths, taken once so that the checks need no I/O."""

import posixpath
import re
from dataclasses import dataclass, field

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.spec import Edits, Mount
from gpustat_svc.common.files import decode
from gpustat_svc.hostfs.host import FileStat, HostFiles, PathStatus

LIBRARY = "libnvidia-ml.so"
SONAME = f"{LIBRARY}.1"
DRIVER_VERSION = re.compile(r"(?<![0-9.])[0-9]{3}\.[0-9]{1,3}(?:\.[0-9]{1,3})?(?![0-9.])")

# A mounted directory of such a name may bring libraries, in itself or in one of these.
_LIBRARY_HOLDER = re.compile(r"lib(32|64)?|\w+-linux-gnu|usr|current|wsl|driver|[\w-]*nvidia")
_LIBRARY_SUBDIRS = ("", "/lib64", "/lib", "/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu")


@dataclass
class HostPaths:
    """A path that is in none of these was not looked at."""

    nodes: dict[str, FileStat | PathStatus] = field(default_factory=dict)
    sources: dict[str, FileStat | PathStatus] = field(default_factory=dict)
    # For a mounted directory, the paths within it that are NVML under some name.
    libraries: dict[str, list[str]] = field(default_factory=dict)
    absent_programs: set[str] = field(default_factory=set)

    def gather(self, edits: Edits, host: HostFiles) -> None:
        for node in edits.device_nodes:
            if node.source not in self.nodes:
                self.nodes[node.source] = host.look(node.source, follow=False)
        for mount in filter(is_bind, edits.mounts):
            source = mount.host_path
            if source not in self.sources and source.startswith("/"):
                self.sources[source] = host.look(source)
        for source in (mount.host_path for mount in library_holders(edits)):
            if isinstance(self.sources.get(source), FileStat):
                self.libraries[source] = _libraries_in(source, host)
        # Often only the host's libraries are mounted for us, and none of its programs.
        if edits.hooks and isinstance(host.look("/usr/bin/env"), FileStat):
            paths = {hook.path for hook in edits.hooks if hook.hook_name != "startContainer"}
            self.absent_programs |= {
                p for p in paths if p[:1] == "/" and host.look(p) is PathStatus.ABSENT
            }

    def about(self, edits: Edits) -> "HostPaths":
        """The part that concerns these edits."""
        nodes = {node.source for node in edits.device_nodes}
        sources = {mount.host_path for mount in edits.mounts}
        return HostPaths(
            {path: found for path, found in self.nodes.items() if path in nodes},
            {path: found for path, found in self.sources.items() if path in sources},
            {path: found for path, found in self.libraries.items() if path in sources},
            self.absent_programs & {hook.path for hook in edits.hooks},
        )

    def node(self, path: str) -> FileStat | PathStatus:
        return self.nodes.get(path, PathStatus.UNSEEN)

    def source(self, path: str) -> FileStat | PathStatus:
        return self.sources.get(path, PathStatus.UNSEEN)


def is_bind(mount: Mount) -> bool:
    return mount.type in ("", "bind", "none") or bool({"bind", "rbind"} & set(mount.options))


def library_holders(container: Edits) -> list[Mount]:
    """The mounts that may be directories of libraries, by their names or the loader's settings."""
    searched = set(library_path(container)).union(*map(nvidia.folders, container.hooks))
    holders = []
    for mount in filter(is_bind, container.mounts):
        inside = posixpath.normpath(mount.container_path)
        is_searched = any(inside + below in searched for below in _LIBRARY_SUBDIRS)
        if is_searched or _LIBRARY_HOLDER.fullmatch(posixpath.basename(inside)):
            holders.append(mount)
    return holders


def library_path(container: Edits) -> list[str]:
    entries = nvidia.value_of(container.env, "LD_LIBRARY_PATH").split(":")
    return [posixpath.normpath(entry) for entry in entries if entry]


def loaded_driver(host: HostFiles) -> str:
    """The kernel module's version, for when NVML cannot tell it. Empty if unknown."""
    for path in ("/sys/module/nvidia/version", "/proc/driver/nvidia/version"):
        try:
            if isinstance(host.look(path), FileStat) and (
                match := DRIVER_VERSION.search(decode(host.read(path)))
            ):
                return match[0]
        except OSError:
            continue
    return ""


def _libraries_in(directory: str, host: HostFiles) -> list[str]:
    found = []
    for below in _LIBRARY_SUBDIRS:
        if not isinstance(names := host.names_in(directory + below), PathStatus):
            found += [f"{below}/{name}" for name in names if name.startswith(LIBRARY)]
    return found
