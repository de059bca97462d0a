"""Finds and reads spec files, and decides which of them defines each device."""

import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from gpustat_svc.cdi import validation
from gpustat_svc.cdi.advice import HOW_TO_SEE
from gpustat_svc.cdi.spec import Edits, Spec, SpecDevice
from gpustat_svc.common.files import decode_document
from gpustat_svc.errors import Code, InputError
from gpustat_svc.findings import note, warning
from gpustat_svc.hostfs.host import FileStat, HostFiles, PathStatus
from gpustat_svc.v1.finding_pb2 import Finding

DEFAULT_DIRS = ("/etc/cdi", "/var/run/cdi")
SUFFIXES = (".json", ".yaml")


class ParsedSpec(NamedTuple):
    spec: Spec  # As much as was understood.
    error: str = ""  # Why runtimes ignore it.
    denied: bool = False  # It is only we who could not read it.


class SpecFile(NamedTuple):
    path: str
    priority: int
    parsed: ParsedSpec


class Definition(NamedTuple):
    """One file's idea of a device."""

    name: str  # Qualified.
    file: SpecFile
    device: SpecDevice

    @property
    def edits(self) -> Edits:
        return self.file.parsed.spec.container_edits + self.device.container_edits


@dataclass
class Registry:
    files: list[SpecFile] = field(default_factory=list)
    devices: dict[str, Definition] = field(default_factory=dict)
    conflicts: dict[str, list[Definition]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)  # About what was passed over.


def parse(data: bytes) -> ParsedSpec:
    # Imported here: a node without specs need never load PyYAML.
    from gpustat_svc.formats import decode, go_yaml

    try:
        if (document := go_yaml.load(decode_document(data))).value is None:
            raise InputError("the file is empty")
        spec = decode.decode(Spec, document)
    except InputError as error:
        return ParsedSpec(Spec(), str(error))
    return ParsedSpec(spec, next(validation.load_errors(spec), ""))


class SpecScanner:
    """Parses a file again only when it has changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, ParsedSpec]] = {}

    def scan(self, host: HostFiles, directories: Sequence[str]) -> Registry:
        registry = Registry()
        known, self._known = self._known, {}
        for priority, directory in enumerate(directories):
            for path in _spec_paths(host, directory, registry.findings):
                entry = host.look(path)
                seen, parsed = known.get(path, (None, None))
                if not parsed or seen != entry:
                    parsed = _read(host, path)
                self._known[path] = (entry, parsed)
                registry.files.append(SpecFile(path, priority, parsed))
        _resolve(registry)
        return registry


def _resolve(registry: Registry) -> None:
    for definition in _definitions(registry.files):
        name = definition.name
        rival = registry.devices.get(name)
        if rival and rival.file.priority == definition.file.priority:
            registry.conflicts.setdefault(name, []).extend((rival, definition))
        else:
            registry.devices[name] = definition
    for name in registry.conflicts:  # Even where a later directory defines it just once.
        del registry.devices[name]


def _definitions(files: list[SpecFile]) -> Iterator[Definition]:
    for file in files:
        spec, error, _denied = file.parsed
        for device in () if error else spec.devices:
            yield Definition(f"{spec.kind}={device.name}", file, device)


def _read(host: HostFiles, path: str) -> ParsedSpec:
    try:
        return parse(host.read(path))
    except OSError as error:
        cause = f"it cannot be read: {error.strerror}"
        if isinstance(error, PermissionError) or host.look(path) is PathStatus.UNSEEN:
            return ParsedSpec(Spec(), cause, denied=True)
        return ParsedSpec(Spec(), cause)


def _spec_paths(host: HostFiles, directory: str, findings: list[Finding]) -> Iterator[str]:
    def ignored(path: str, why: str, fix: str) -> None:
        findings.append(warning(Code.SPEC_IGNORED, path, f"Runtimes pass over {path}: {why}.", fix))

    found = host.look(directory, follow=False)
    if found is PathStatus.UNSEEN:
        message = f"The host's {directory} cannot be seen from here, and may hold specs."
        findings.append(note(Code.NOT_CHECKED, directory, message, HOW_TO_SEE))
    if isinstance(found, PathStatus):
        return
    if not stat.S_ISDIR(found.mode):
        why = "it is a symlink" if stat.S_ISLNK(found.mode) else "it is not a directory"
        ignored(directory, why, "Make it a real directory. The files in it may be symlinks.")
        return
    if isinstance(names := host.names_in(directory), PathStatus):
        message = f"This process may not list {directory}."
        findings.append(note(Code.NOT_CHECKED, directory, message, "Give its user access."))
        return
    for name in names:
        path = f"{directory.rstrip('/')}/{name}"
        if isinstance(entry := host.look(path, follow=False), FileStat) and stat.S_ISDIR(
            entry.mode
        ):
            inner = [] if name.startswith(".") else host.names_in(path)  # Not a ConfigMap's ..data.
            if not isinstance(inner, PathStatus) and any(n.endswith(SUFFIXES) for n in inner):
                ignored(path, "they read no subdirectory", f"Move its specs into {directory}.")
        elif name.endswith(SUFFIXES):
            yield path
        elif (suffix := PurePath(name).suffix.lower()) in (*SUFFIXES, ".yml"):
            better = PurePath(name).with_suffix(suffix.replace(".yml", ".yaml"))
            ignored(path, "only .yaml and .json count, in lower case", f"Rename it to {better}.")
