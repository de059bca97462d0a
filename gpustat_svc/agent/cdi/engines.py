"""Checks whether older, rootless or differently configured engines can use the specs too."""

import json
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from posixpath import dirname
from typing import NamedTuple

from gpustat_svc._base.errors import Code
from gpustat_svc._base.files import decode
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.cdi import validation
from gpustat_svc.agent.cdi.registry import DEFAULT_DIRS, Registry, SpecFile, spec_paths
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles
from gpustat_svc.model.findings import note, warning
from gpustat_svc.v1.finding_pb2 import Finding

# Each entry has an engine, its main config file, and the key that lists its spec directories.
_ENGINES = (
    ("Podman", "/etc/containers/containers.conf", "cdi_spec_dirs"),
    ("containerd", "/etc/containerd/config.toml", "cdi_spec_dirs"),
    ("CRI-O", "/etc/crio/crio.conf", "cdi_spec_dirs"),
    ("Docker", "/etc/docker/daemon.json", "cdi-spec-dirs"),
)
# For each cdiVersion, this has a release of Podman whose CDI library is too old for it.
_TOO_OLD = {"0.6.0": "4.3", "0.7.0": "5.0", "0.8.0": "5.1", "1.0.0": "5.4", "1.1.0": "5.8"}


class EngineSetting(NamedTuple):
    """The spec directories that an engine's config file lists, or why it cannot be read."""

    engine: str
    path: str
    directories: Sequence[str] = ()
    problem: str | None = None


def read_settings(host: HostFiles) -> Iterator[EngineSetting]:
    """Yield the settings of those engines that may not scan the default directories."""
    for engine, path, key in _ENGINES:
        if not isinstance(host.look(path), FileStat):
            continue
        try:
            text = decode(host.read(path))
            if key in text and (found := _find(_parse(text, path), key)) is not None:
                yield EngineSetting(engine, path, found)
        except OSError as error:
            yield EngineSetting(engine, path, problem=str(error.strerror))
        except (ValueError, RecursionError) as error:
            yield EngineSetting(engine, path, problem=str(error))


def check_file(
    file: SpecFile, files: HostFiles, settings: Sequence[EngineSetting]
) -> Iterator[Finding]:
    """Yield why some engines cannot use a spec that loads. `files` is the view it was read in."""
    yield from _check_version(file)
    if isinstance(found := files.look(file.path), FileStat) and not found.mode & stat.S_IROTH:
        message = f"Not every user can read {file.path}, so rootless engines ignore it."
        yield note(Code.SPEC_NOT_PORTABLE, file.path, message, "For those, give it mode 0644.")
    for engine, path, directories, problem in settings:
        if problem is not None:
            message = f"{path} cannot be read ({problem}), so what {engine} scans is unknown."
            yield note(Code.NOT_CHECKED, path, message, "Correct it, or run this as root.")
        elif files.locate(dirname(file.path)) not in map(files.locate, directories):
            listed = short_list(directories) or "no directory"
            message = f"{engine} does not find {file.path}, because {path} has it scan {listed}."
            fix = f"If {engine} should offer these devices, add {dirname(file.path)} there."
            yield warning(Code.SPEC_NOT_SCANNED, file.path, message, fix)


def check_default_dirs(registry: Registry, host: HostFiles) -> Iterator[Finding]:
    """Yield a finding for each spec in a default directory that the registry did not scan."""
    scanned = {os.path.realpath(directory) for directory in registry.directories}
    for directory in DEFAULT_DIRS:
        if host.locate(directory) in scanned:
            continue
        for path in spec_paths(host, directory, []):
            message = f"{path} was not scanned, because it is outside the given spec directories."
            fix = f"If your engine scans only those, add {directory} to its CDI spec directories."
            make = note if registry.devices else warning
            yield make(Code.SPEC_NOT_SCANNED, path, message, fix)


def _check_version(file: SpecFile) -> Iterator[Finding]:
    version = file.parsed.spec.cdi_version.removeprefix("v")
    if version not in _TOO_OLD:
        return
    needed, feature = validation.minimum_version(file.parsed.spec)
    reason, fix = "", f"For such engines, lower its cdiVersion to {needed}, which is enough."
    if needed in _TOO_OLD:
        reason, fix = f" It has {feature}, which needs {needed}.", "Upgrade any such engine."
    # See https://github.com/NVIDIA/nvidia-container-toolkit/issues/1860
    if feature == "additionalGids":
        fix += " Or generate it with the feature flag no-additional-gids-for-device-nodes."
    message = (
        f"{file.path} has cdiVersion {version}, so engines with an older CDI library, such as "
        f"Podman {_TOO_OLD[version]}, ignore all of it.{reason}"
    )
    yield note(Code.SPEC_NOT_PORTABLE, file.path, message, fix)


def _parse(text: str, path: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return json.loads(text) if path.endswith(".json") else tomllib.loads(text)


def _find(table: object, key: str) -> list[str] | None:
    """Return the strings listed under a key at any depth, because sections differ by version."""
    if not isinstance(table, dict):
        return None
    if isinstance(value := table.get(key), list):
        # In containers.conf, the entry {append = true} adds the list to the default one.
        appended = DEFAULT_DIRS if any(isinstance(entry, dict) for entry in value) else ()
        return [*appended, *(entry for entry in value if isinstance(entry, str))]
    return next((found for v in table.values() if (found := _find(v, key)) is not None), None)
