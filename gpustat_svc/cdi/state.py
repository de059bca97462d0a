"""The node's CDI state at one moment. Taking it reads files; asking it things does not."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from gpustat_svc.cdi import checks, nvidia, validation
from gpustat_svc.cdi.advice import GENERATE, ranked
from gpustat_svc.cdi.checks import own_container, specs
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.cdi.host_paths import HostPaths, loaded_driver
from gpustat_svc.cdi.mapping import UUID, Inventory, is_visible, match_devices
from gpustat_svc.cdi.registry import Definition, Registry, SpecFile
from gpustat_svc.cdi.runtime import ContainerRuntime
from gpustat_svc.cdi.spec import Edits
from gpustat_svc.errors import Code
from gpustat_svc.findings import note
from gpustat_svc.hostfs.host import HostFiles
from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.config_pb2 import Cdi
from gpustat_svc.v1.finding_pb2 import Finding


class CdiState:
    def __init__(
        self,
        directories: Sequence[str],
        registry: Registry,
        inventory: Inventory,
        host: HostFiles,
        container: HostFiles | None,
    ) -> None:
        self.directories = directories
        self.registry = registry
        self.inventory = inventory
        self.driver_version = inventory.driver_version or loaded_driver(host)
        self.devices = {n: d for n, d in registry.devices.items() if is_visible(d, inventory)}
        self.uuids = {
            name: [unit.uuid for unit in match_devices(definition, inventory).devices]
            for name, definition in self.devices.items()
        }
        self._own_libraries = own_container.find_libraries(container) if container else None
        # By spec: the container that each of its devices would make, and all their parts as one.
        self._containers: dict[str, dict[Edits, None]] = {}
        for definition in registry.devices.values():
            self._containers.setdefault(definition.file.path, {})[self._shown_part(definition)] = (
                None
            )
        self._parts = {path: _union(list(found)) for path, found in self._containers.items()}
        self.host_paths = HostPaths()
        for parts in self._parts.values():
            self.host_paths.gather(parts, host)

    @cached_property
    def default_report(self) -> Cdi:
        """For runc and crun."""
        return self.report(ContainerRuntime())

    def report(self, runtime: ContainerRuntime) -> Cdi:
        cdi = Cdi(spec_dirs=map(valid_unicode, self.directories))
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
        """As callers get them."""
        return ranked(
            Finding(
                code=finding.code,
                severity=finding.severity,
                subject=self.redact(finding.subject),
                message=self.redact(finding.message),
                fix=self.redact(finding.fix),
            )
            for finding in findings
        )

    def redact(self, text: str) -> str:
        """Without UUIDs that may be of hidden GPUs: a path or a quoted fault can hold any."""
        text = valid_unicode(text)
        if not self.inventory.has_hidden_gpus:
            return text
        visible = {unit.uuid for unit in self.inventory.devices}
        return UUID.sub(lambda match: match[0] if match[0] in visible else "(a UUID)", text)

    def check_device_set(self, file: SpecFile) -> Iterator[Finding]:
        shown = [definition for definition in self.devices.values() if definition.file is file]
        return specs.check_device_set(file, shown, self.inventory)

    def _findings(self, runtime: ContainerRuntime) -> Iterator[Finding]:
        if self._own_libraries is not None:
            yield from own_container.check(self._own_libraries, runtime)
        yield from self.registry.findings
        yield from specs.check_conflicts(self.registry, self.inventory)
        for file in self.registry.files:
            yield from specs.check_file(file, self.registry)
            if parts := self._parts.get(file.path):
                context = CheckContext(
                    file.path, parts, runtime, self.host_paths, self.driver_version
                )
                for container in self._containers[file.path]:
                    yield from checks.of_container(replace(context, container=container))
                yield from checks.of_parts(context)
                yield from self.check_device_set(file)
        if not (self.registry.files or self.registry.findings):
            places = " or ".join(self.directories)
            fix = f"NVIDIA's own runtime needs none. For others, run {GENERATE}."
            yield note(Code.NO_SPECS, places, f"There is no CDI spec in {places}.", fix)
        if not self.inventory.readable and any(map(nvidia.has_gpu, self._parts.values())):
            message = "Not every GPU can be read, so the specs were not compared with them."
            yield note(Code.NOT_CHECKED, "GPUs", message, "`gpustat-svc show` tells what is amiss.")

    def _shown_part(self, definition: Definition) -> Edits:
        """A hidden device's libraries are still checked: they are no GPU's in particular."""
        edits = definition.edits
        if definition.name in self.devices:
            return edits
        nodes = tuple(node for node in edits.device_nodes if not nvidia.is_per_gpu(node))
        mounts = tuple(m for m in edits.mounts if nvidia.gpu_minor(nvidia.as_node(m)) is None)
        return replace(edits, device_nodes=nodes, mounts=mounts)


def _union(containers: list[Edits]) -> Edits:
    return Edits(
        env=tuple(dict.fromkeys(entry for c in containers for entry in c.env)),
        device_nodes=tuple(dict.fromkeys(node for c in containers for node in c.device_nodes)),
        mounts=tuple(dict.fromkeys(mount for c in containers for mount in c.mounts)),
        hooks=tuple(dict.fromkeys(hook for c in containers for hook in c.hooks)),
    )
