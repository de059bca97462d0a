"""The node's CDI state at one moment, and the report on it that GetConfig returns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.agent.cdi import checks, engines, nvidia, validation
from gpustat_svc.agent.cdi.advice import generate_command
from gpustat_svc.agent.cdi.checks import own_container, specs
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.agent.cdi.host_paths import HostPaths, kernel_module_version
from gpustat_svc.agent.cdi.mapping import UUID, Inventory, devices_behind, is_visible
from gpustat_svc.agent.cdi.registry import Definition, Registry, SpecFile
from gpustat_svc.agent.cdi.runtime import ContainerRuntime
from gpustat_svc.agent.cdi.spec import Edits
from gpustat_svc.agent.hostfiles.host import HostFiles
from gpustat_svc.model.findings import note
from gpustat_svc.v1.config_pb2 import Cdi
from gpustat_svc.v1.finding_pb2 import Finding


class CdiState:
    """The specs, the visible CDI devices, and what the host has at the paths that they name.

    Only the constructor reads files. `own_libraries` are NVML's files in this process's own root,
    and are given only if it has a GPU but NVML failed to load.
    """

    def __init__(
        self,
        registry: Registry,
        inventory: Inventory,
        host: HostFiles,
        own_libraries: list[str] | None,
    ) -> None:
        self.registry = registry
        self.inventory = inventory
        self.driver_version = inventory.driver_version or kernel_module_version(host)
        self.devices = {n: d for n, d in registry.devices.items() if is_visible(d, inventory)}
        self.uuids = {
            name: [device.uuid for device in devices_behind(definition, inventory)]
            for name, definition in self.devices.items()
        }
        self._own_libraries = own_libraries
        # Directories that the user gave are not the host's, so its engines' settings say nothing.
        is_hosts = registry.source is host
        settings = list(engines.read_settings(host)) if is_hosts and registry.devices else []
        self.engine_findings = {
            file.path: list(engines.check_file(file, registry.source, settings))
            for file in registry.files
            if not file.parsed.error
        }
        if not is_hosts:
            registry.findings += engines.check_default_dirs(registry, host)
        # Each spec's path maps to the container that each of its devices would make.
        self._containers: dict[str, list[Edits]] = defaultdict(list)
        for definition in registry.devices.values():
            self._containers[definition.file.path].append(self._checked_edits(definition))
        self._unions = {path: _union(containers) for path, containers in self._containers.items()}
        self.host_paths = HostPaths()
        for union in self._unions.values():
            self.host_paths.look_up(union, host)

    @cached_property
    def default_report(self) -> Cdi:
        """The report for runc and crun."""
        return self.report(ContainerRuntime())

    def report(self, runtime: ContainerRuntime) -> Cdi:
        """Return the specs, the visible devices, and the findings under this runtime."""
        cdi = Cdi(spec_dirs=map(valid_unicode, self.registry.directories))
        for path, _priority, (spec, error, _denied) in self.registry.files:
            cdi.specs.add(
                path=self.redact(path),
                kind=spec.kind,
                version=spec.cdi_version,
                minimum_version=validation.minimum_version(spec)[0] if spec.kind else "",
                error=self.redact(error),
            )
        for name, definition in self.devices.items():
            path = self.redact(definition.file.path)
            cdi.devices.add(name=name, spec_path=path, uuids=self.uuids[name])
        cdi.findings.extend(self.redacted_findings(self._findings(runtime)))
        return cdi

    def redacted_findings(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return findings as callers get them: redacted, distinct, and the most severe first."""
        distinct = {}
        for found in findings:
            subject, message, fix = map(self.redact, (found.subject, found.message, found.fix))
            distinct[found.code, subject, message] = Finding(
                code=found.code, severity=found.severity, subject=subject, message=message, fix=fix
            )
        return sorted(distinct.values(), key=lambda finding: -finding.severity)

    def redact(self, text: str) -> str:
        """Return the text without any UUID that may be a hidden GPU's.

        File names and errors that quote a spec can hold any UUID.
        """
        text = valid_unicode(text)
        if not self.inventory.has_hidden_gpus:
            return text
        visible = {device.uuid for device in self.inventory.devices}
        return UUID.sub(lambda match: match[0] if match[0] in visible else "(a UUID)", text)

    def check_device_set(self, file: SpecFile) -> Iterator[Finding]:
        """Yield a finding if a spec's visible devices no longer match the node's GPUs."""
        visible = [definition for definition in self.devices.values() if definition.file is file]
        return specs.check_device_set(file, visible, self.inventory)

    def _findings(self, runtime: ContainerRuntime) -> Iterator[Finding]:
        if self._own_libraries is not None:
            yield from own_container.check(self._own_libraries, runtime)
        yield from self.registry.findings
        yield from specs.check_conflicts(self.registry, self.inventory)
        for file in self.registry.files:
            yield from specs.check_file(file, self.registry)
            yield from self.engine_findings.get(file.path, ())
            if union := self._unions.get(path := file.path):
                context = CheckContext(
                    path, union, runtime, self.host_paths, self.driver_version, file.regenerate
                )
                for container in dict.fromkeys(self._containers[path]):
                    yield from checks.check_container(replace(context, container=container))
                yield from checks.check_entries(context)
                yield from self.check_device_set(file)
        if not (self.registry.files or self.registry.findings):
            places = " or ".join(self.registry.directories)
            fix = f"NVIDIA's own runtime needs none. For other runtimes, run {generate_command()}."
            yield note(Code.NO_SPECS, places, f"There is no CDI spec in {places}.", fix)

    def _checked_edits(self, definition: Definition) -> Edits:
        """Return a device's edits, without the nodes of particular GPUs if the device is hidden.

        The libraries and hooks of a hidden device are still checked, since all GPUs share them.
        """
        edits = definition.edits
        if definition.name in self.devices:
            return edits
        nodes = tuple(filter(nvidia.is_shared_node, edits.device_nodes))
        mounts = tuple(m for m in edits.mounts if nvidia.gpu_minor(nvidia.as_node(m)) is None)
        return replace(edits, device_nodes=nodes, mounts=mounts)


def _union(containers: list[Edits]) -> Edits:
    """Return every variable, node, mount and hook of these containers, each once."""
    return Edits(
        env=tuple(dict.fromkeys(entry for c in containers for entry in c.env)),
        device_nodes=tuple(dict.fromkeys(node for c in containers for node in c.device_nodes)),
        mounts=tuple(dict.fromkeys(mount for c in containers for mount in c.mounts)),
        hooks=tuple(dict.fromkeys(hook for c in containers for hook in c.hooks)),
    )
