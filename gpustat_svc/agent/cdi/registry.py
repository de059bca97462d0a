"""Finds and reads spec files, and decides which of them defines each device.

The rules are those of spec-dirs.go and cache.go in
https://github.com/cncf-tags/container-device-interface/tree/v1.1.0/pkg/cdi
"""

import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from gpustat_svc._base.errors import Code, InputError
from gpustat_svc.agent.cdi import advice, validation
from gpustat_svc.agent.cdi.advice import MOUNT_HOST_ROOT
from gpustat_svc.agent.cdi.spec import Edits, Spec, SpecDevice
from gpustat_svc.agent.hostfiles.documents import decode_document
from gpustat_svc.agent.hostfiles.formats.decode import decode
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles, PathStatus
from gpustat_svc.model.findings import note, warning
from gpustat_svc.v1.finding_pb2 import Finding

DEFAULT_DIRS = ("/etc/cdi", "/var/run/cdi")
SUFFIXES = (".json", ".yaml")


class ParsedSpec(NamedTuple):
    """The result of reading a spec file. `spec` is blank if the file could not be decoded."""

    spec: Spec
    error: str = ""  # This says why the file is not loaded, and is empty if it is.
    denied: bool = False  # This process cannot read the file, but a runtime probably can.


class SpecFile(NamedTuple):
    """A file in a spec directory. Its priority is that directory's position in the list."""

    path: str
    priority: int
    parsed: ParsedSpec

    @property
    def regenerate(self) -> str:
        """A sentence that says how to have this file written anew."""
        return advice.regenerate(self.path, self.parsed.spec.kind)


class Definition(NamedTuple):
    """A CDI device as one file defines it, under a qualified name such as nvidia.com/gpu=0."""

    name: str
    file: SpecFile
    device: SpecDevice

    @property
    def edits(self) -> Edits:
        """The file's shared edits, followed by the device's own."""
        return self.file.parsed.spec.container_edits + self.device.container_edits


@dataclass
class Registry:
    """The spec files in some directories, and the devices that a runtime resolves from them."""

    directories: Sequence[str]
    source: HostFiles  # The view in which the directories were read.
    files: list[SpecFile] = field(default_factory=list)
    devices: dict[str, Definition] = field(default_factory=dict)
    conflicts: dict[str, list[Definition]] = field(default_factory=dict)
    # These are about the files and directories that were skipped.
    findings: list[Finding] = field(default_factory=list)


def parse(data: bytes) -> ParsedSpec:
    """Return a file's spec, with the first error that the Go library would find in it.

    As in that library, a .json file is read as YAML too.
    """
    # The import is here so that a node without specs never loads PyYAML.
    from gpustat_svc.agent.hostfiles.formats import go_yaml

    try:
        if (document := go_yaml.load(decode_document(data))).value is None:
            raise InputError("the file is empty")
        spec = decode(Spec, document)
    except InputError as error:
        return ParsedSpec(Spec(), str(error))
    return ParsedSpec(spec, next(validation.load_errors(spec), ""))


class SpecScanner:
    """Makes registries, and parses a file again only if it has changed since the last one."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, FileStat | PathStatus], ParsedSpec] = {}

    def scan(self, host: HostFiles, directories: Sequence[str]) -> Registry:
        registry = Registry(directories, host)
        previous, self._cache = self._cache, {}
        for priority, directory in enumerate(directories):
            for path in spec_paths(host, directory, registry.findings):
                version = (path, host.look(path))
                self._cache[version] = previous.get(version) or _read(host, path)
                registry.files.append(SpecFile(path, priority, self._cache[version]))
        _resolve_names(registry)
        return registry


def _resolve_names(registry: Registry) -> None:
    """Fill in the registry's devices and conflicts from its files."""
    for file in registry.files:
        spec, error, _denied = file.parsed
        for device in () if error else spec.devices:
            name = f"{spec.kind}={device.name}"
            definition, earlier = Definition(name, file, device), registry.devices.get(name)
            if earlier and earlier.file.priority == file.priority:
                registry.conflicts.setdefault(name, []).extend((earlier, definition))
            else:
                registry.devices[name] = definition
    # A name in conflict does not resolve even if a later directory defines it just once.
    for name in registry.conflicts:
        del registry.devices[name]


def _read(host: HostFiles, path: str) -> ParsedSpec:
    try:
        return parse(host.read(path))
    except OSError as error:
        denied = isinstance(error, PermissionError) or host.look(path) is PathStatus.UNSEEN
        return ParsedSpec(Spec(), f"it cannot be read: {error.strerror}", denied)


def spec_paths(host: HostFiles, directory: str, findings: list[Finding]) -> Iterator[str]:
    """Yield the files that a runtime reads in a directory, and add findings for what it skips."""

    def ignored(path: str, why: str, fix: str) -> None:
        findings.append(warning(Code.SPEC_IGNORED, path, f"Runtimes ignore {path}: {why}.", fix))

    found = host.look(directory, follow=False)
    if found is PathStatus.UNSEEN:
        message = f"The host's {directory} cannot be seen from here, and may hold specs."
        findings.append(note(Code.NOT_CHECKED, directory, message, MOUNT_HOST_ROOT))
    if isinstance(found, PathStatus):
        return
    if not found.is_directory:
        why = "it is a symlink" if stat.S_ISLNK(found.mode) else "it is not a directory"
        ignored(directory, why, "Make it a real directory. The files in it may be symlinks.")
        return
    if isinstance(names := host.names_in(directory), PathStatus):
        message = f"This process is not allowed to list {directory}."
        findings.append(note(Code.NOT_CHECKED, directory, message, "Give its user access."))
        return
    for name in names:
        path = f"{directory.rstrip('/')}/{name}"
        if isinstance(entry := host.look(path, follow=False), FileStat) and entry.is_directory:
            # A mounted ConfigMap keeps its files in a hidden subdirectory, which is no mistake.
            inner = [] if name.startswith(".") else host.names_in(path)
            if isinstance(inner, list) and any(n.endswith(SUFFIXES) for n in inner):
                ignored(path, "they read no subdirectory", f"Move its specs into {directory}.")
        elif name.endswith(SUFFIXES):
            yield path
        elif (suffix := PurePath(name).suffix.lower()) in (*SUFFIXES, ".yml"):
            better = PurePath(name).with_suffix(suffix.replace(".yml", ".yaml"))
            ignored(path, "they read only lower-case .yaml and .json", f"Rename it to {better}.")
