"""The files that say how GPUs are shared. They are read again only when they change."""

import errno
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpustat_svc.errors import Code, InputError
from gpustat_svc.findings import error, warning
from gpustat_svc.hostfs.host import FileStat, HostFiles
from gpustat_svc.sharing.replicas import labels
from gpustat_svc.sharing.replicas.labels import Labels
from gpustat_svc.text import quoted
from gpustat_svc.v1.finding_pb2 import Finding

if TYPE_CHECKING:
    from gpustat_svc.sharing.replicas.plugin_config import PluginConfig

DEFAULT_LABELS = "/etc/kubernetes/node-feature-discovery/features.d/gfd"
DEFAULT_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
MAX_IGNORED = 10

T = TypeVar("T")


@dataclass(frozen=True)
class SharingPaths:
    """Paths that are not given are the usual ones, under `host_root`."""

    host_root: Path
    kubelet_socket: Path | None = None
    plugin_config: Path | None = None
    plugin_config_key: str = ""
    node_labels: Path | None = None


@dataclass
class SharingFiles:
    config: "PluginConfig | None" = None
    labels: Labels | None = None
    socket: str | None = None  # The kubelet's, if it is worth dialling.
    findings: list[Finding] = field(default_factory=list)


class SharingFileReader:
    def __init__(self, paths: SharingPaths) -> None:
        self._paths = paths
        self._files = SharingFiles()
        self._looked_at: list[HostFiles] = []

    def read(self) -> SharingFiles:
        """The same object for as long as nothing changes. It may block."""
        if self._looked_at and not any(host.changed() for host in self._looked_at):
            return self._files
        paths, files = self._paths, SharingFiles()
        host, local = self._looked_at = [HostFiles(paths.host_root), HostFiles(Path("/"))]
        if paths.kubelet_socket:
            files.socket = str(paths.kubelet_socket.absolute())
        elif isinstance(host.look(DEFAULT_SOCKET), FileStat):
            files.socket = host.locate(DEFAULT_SOCKET)
        if paths.node_labels:
            files.labels = _labels(local, str(paths.node_labels.absolute()), files)
        elif isinstance(host.look(DEFAULT_LABELS), FileStat):
            files.labels = _labels(host, DEFAULT_LABELS, files)
        if paths.plugin_config:
            key = paths.plugin_config_key or (files.labels.config_key if files.labels else "")
            files.config = _config(local, str(paths.plugin_config.absolute()), key, files)
        self._files = files
        return files


def _labels(host: HostFiles, path: str, files: SharingFiles) -> Labels | None:
    host.look(path)
    return _reported(
        lambda: labels.parse(host.read(path)),
        (Code.NODE_LABELS_UNREADABLE, Code.NODE_LABELS_INVALID),
        path,
        files,
    )


def _config(host: HostFiles, path: str, key: str, files: SharingFiles) -> "PluginConfig | None":
    # Imported here: a node without a config need never load PyYAML.
    from gpustat_svc.sharing.replicas.manifests import choose, find_config

    def read() -> "PluginConfig":
        found = host.look(path)
        if not (isinstance(found, FileStat) and stat.S_ISDIR(found.mode)):
            return find_config(host.read(path), key)
        if not isinstance(names := host.names_in(path), list):  # A mounted ConfigMap.
            raise OSError(errno.EACCES, "Permission denied")
        name = choose([name for name in names if not name.startswith(".")], key)
        host.look(f"{path}/{name}")
        try:
            return find_config(host.read(f"{path}/{name}"), "")
        except InputError as problem:
            raise InputError(f"in {quoted(name)}, {problem}") from None

    config = _reported(
        read, (Code.PLUGIN_CONFIG_UNREADABLE, Code.PLUGIN_CONFIG_INVALID), path, files
    )
    for clause in config.ignored[:MAX_IGNORED] if config else ():
        message = f"The device plugin ignores part of {path}: {clause}."
        fix = "Correct or remove it. The figures here are what the plugin makes of the file."
        files.findings.append(warning(Code.PLUGIN_CONFIG_IGNORED, path, message, fix))
    return config


def _reported(
    read: Callable[[], T], codes: tuple[Code, Code], path: str, files: SharingFiles
) -> T | None:
    try:
        return read()
    except OSError as problem:
        is_pipe = path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/fd/"))
        cause = "It is read again and again, so it must be a file" if is_pipe else problem.strerror
        message = f"Cannot read {path}: {cause}."
        fix = "Check the path and its permissions. In a container, mount its directory."
        files.findings.append(warning(codes[0], path, message, fix))
    except InputError as problem:
        fix = "Correct the file. Until then it is left out of the figures here."
        files.findings.append(error(codes[1], path, f"{path}: {problem}.", fix))
    return None
