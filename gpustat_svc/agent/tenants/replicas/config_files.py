"""Reads the files that describe GPU sharing: the device plugin's config and the node's labels."""

import errno
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gpustat_svc._base.errors import Code, InputError
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles
from gpustat_svc.agent.tenants.replicas import labels
from gpustat_svc.agent.tenants.replicas.labels import Labels
from gpustat_svc.model.findings import error, warning
from gpustat_svc.v1.finding_pb2 import Finding

if TYPE_CHECKING:
    from gpustat_svc.agent.tenants.replicas.plugin_config import PluginConfig

DEFAULT_LABELS = "/etc/kubernetes/node-feature-discovery/features.d/gfd"
DEFAULT_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
MAX_IGNORED_FINDINGS = 10


@dataclass(frozen=True)
class SharingPaths:
    """Where the sources are. The socket and labels default to their usual paths in `host_root`."""

    host_root: Path
    kubelet_socket: Path | None = None
    plugin_config: Path | None = None
    plugin_config_key: str = ""
    node_labels: Path | None = None


@dataclass
class SharingFiles:
    """The parsed files, each None if absent or unusable, and the findings from reading them."""

    config: "PluginConfig | None" = None
    labels: Labels | None = None
    socket: str | None = None  # The kubelet's socket, if one was given or the default one exists.
    findings: list[Finding] = field(default_factory=list)


class SharingFileReader:
    """Reads `SharingFiles`, and parses them again only after a file has changed."""

    def __init__(self, paths: SharingPaths) -> None:
        self._paths = paths
        self._files = SharingFiles()
        self._roots: list[HostFiles] = []  # These remember every path that the last read used.

    def has_changed(self) -> bool:
        """Return whether `read` has anything new to read. This may block."""
        return not self._roots or any(root.changed() for root in self._roots)

    def read(self) -> SharingFiles:
        """Return the files, as the same object for as long as none changes. This may block."""
        if not self.has_changed():
            return self._files
        paths, files = self._paths, SharingFiles()
        host, local = self._roots = [HostFiles(paths.host_root), HostFiles(Path("/"))]
        if paths.kubelet_socket:
            files.socket = str(paths.kubelet_socket.absolute())
        elif isinstance(host.look(DEFAULT_SOCKET), FileStat):
            files.socket = host.locate(DEFAULT_SOCKET)
        if paths.node_labels:
            _load_labels(files, local, str(paths.node_labels.absolute()))
        elif isinstance(host.look(DEFAULT_LABELS), FileStat):
            _load_labels(files, host, DEFAULT_LABELS)
        if paths.plugin_config:
            # The option comes before the node's label nvidia.com/device-plugin.config.
            key = paths.plugin_config_key or (files.labels.config_key if files.labels else "")
            _load_config(files, local, str(paths.plugin_config.absolute()), key)
        self._files = files
        return files


def _load_labels(files: SharingFiles, root: HostFiles, path: str) -> None:
    """Set `files.labels`, or add a finding that says why not."""
    root.look(path)  # This records the path, so that `changed` watches it.
    with _reporting(files, path, Code.NODE_LABELS_UNREADABLE, Code.NODE_LABELS_INVALID):
        files.labels = labels.parse(root.read(path))


def _load_config(files: SharingFiles, root: HostFiles, path: str, key: str) -> None:
    """Set `files.config` if it is usable, and add findings for whatever is wrong with it."""
    with _reporting(files, path, Code.PLUGIN_CONFIG_UNREADABLE, Code.PLUGIN_CONFIG_INVALID):
        files.config = _read_config(root, path, key)
    for clause in files.config.ignored[:MAX_IGNORED_FINDINGS] if files.config else ():
        message = f"The device plugin ignores part of {path}: {clause}."
        fix = "Correct or remove that part. This report ignores it too."
        files.findings.append(warning(Code.PLUGIN_CONFIG_IGNORED, path, message, fix))


def _read_config(root: HostFiles, path: str, key: str) -> "PluginConfig":
    """Return the plugin's config from a file, or from the directory of a mounted ConfigMap."""
    # This import is local so that a node without a config never loads PyYAML.
    from gpustat_svc.agent.tenants.replicas.manifests import choose, find_config

    found = root.look(path)
    if not (isinstance(found, FileStat) and stat.S_ISDIR(found.mode)):
        return find_config(root.read(path), key)
    if not isinstance(names := root.names_in(path), list):
        raise OSError(errno.EACCES, "Permission denied")
    name = choose([name for name in names if not name.startswith(".")], key)
    root.look(f"{path}/{name}")
    try:
        return find_config(root.read(f"{path}/{name}"), "")
    except InputError as problem:
        raise InputError(f"in {quoted(name)}, {problem}") from None


@contextmanager
def _reporting(files: SharingFiles, path: str, unreadable: Code, invalid: Code) -> Iterator[None]:
    """Turn a failure to read or parse a file into a finding with one of the two codes."""
    try:
        yield
    except OSError as problem:
        is_pipe = path.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/fd/"))
        cause = "It is read repeatedly, so it must be a file" if is_pipe else problem.strerror
        fix = "Check the path and its permissions. In a container, mount its directory."
        files.findings.append(warning(unreadable, path, f"Cannot read {path}: {cause}.", fix))
    except InputError as problem:
        fix = "Correct the file. Until then it is ignored."
        files.findings.append(error(invalid, path, f"{path}: {problem}.", fix))
