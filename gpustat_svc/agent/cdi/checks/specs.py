"""Checks that each spec file loads, and that it still describes this node's GPUs."""

from collections.abc import Iterator, Sequence

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.cdi import nvidia, validation
from gpustat_svc.agent.cdi.mapping import UUID, Inventory, devices_behind, is_visible
from gpustat_svc.agent.cdi.registry import Definition, Registry, SpecFile
from gpustat_svc.model.findings import error, note, warning
from gpustat_svc.v1.finding_pb2 import Finding

# A generated spec of this kind names every GPU. Specs of other kinds may rightly name only some.
COMPLETE_KIND = "nvidia.com/gpu"


def check_file(file: SpecFile, registry: Registry) -> Iterator[Finding]:
    """Yield findings for a file that is unreadable, invalid, nonconforming or overridden."""
    path, (spec, problem, denied) = file.path, file.parsed
    if denied:
        message = f"The devices of {path} are unknown, because {problem}."
        yield warning(Code.NOT_CHECKED, path, message, "Let this process read it, as runtimes can.")
    elif problem:
        message = f"Runtimes ignore all of {path}: {problem}."
        yield error(Code.SPEC_INVALID, path, message, "Correct that, or regenerate the file.")
    else:
        if problem := next(validation.conformance_errors(spec), ""):
            message = f"{path} loads, but breaks CDI's rules: {problem}."
            fix = "Correct it, because a later runtime may refuse it."
            yield warning(Code.SPEC_NONCONFORMING, path, message, fix)
        resolved = [registry.devices.get(f"{spec.kind}={device.name}") for device in spec.devices]
        if all(definition and definition.file.path != path for definition in resolved):
            others = short_list(definition.file.path for definition in resolved if definition)
            message = f"{path} has no effect, because {others} overrides all its devices."
            fix = "Edit that file instead, and remove this one."
            yield note(Code.SPEC_SHADOWED, path, message, fix)


def check_conflicts(registry: Registry, inventory: Inventory) -> Iterator[Finding]:
    """Yield one error for each set of files that define the same names, naming no hidden device."""
    names_by_files: dict[tuple[str, ...], list[str]] = {}
    for name, definitions in registry.conflicts.items():
        paths = tuple(dict.fromkeys(definition.file.path for definition in definitions))
        names = names_by_files.setdefault(paths, [])
        if all(is_visible(definition, inventory) for definition in definitions):
            names.append(name)
    for paths, names in names_by_files.items():
        devices = short_list(names) or "the same devices"
        message = f"{' and '.join(paths)} each define {devices}, so runtimes cannot resolve those."
        fix = "Remove all but one of the files."
        yield error(Code.DEVICE_CONFLICT, names[0] if names else paths[0], message, fix)


def check_device_set(
    file: SpecFile, visible: Sequence[Definition], inventory: Inventory
) -> Iterator[Finding]:
    """Yield a finding if a file does not match the GPUs. `visible` are the devices it resolves."""
    if not inventory.readable:
        if any(map(nvidia.has_gpu, file.parsed.spec.all_edits)):
            message = "Not every GPU can be read, so the specs were not compared with the GPUs."
            yield note(Code.NOT_CHECKED, "GPUs", message, "Run `gpustat-svc show` to see why.")
        return
    if inventory.limited_by_runtime and any(not inventory.find(d.device.name) for d in visible):
        message = "This container has only some GPUs, so the specs of others were not checked."
        yield note(Code.NOT_CHECKED, "GPUs", message, "Run this on the host.")
    if stale := list(_stale_uuids(visible, inventory)):
        message = f"{file.path} names GPUs that are gone or have moved: {short_list(stale)}."
        yield error(Code.DEVICE_SET_STALE, file.path, message, file.regenerate)
    elif names := [d.name for d in visible if _has_no_gpu(d, inventory)]:
        message = f"In {file.path}, no existing GPU or MIG device is behind {short_list(names)}."
        yield warning(Code.DEVICE_SET_STALE, file.path, message, file.regenerate)
    elif uuids := _unlisted_uuids(file, inventory):
        message = f"{file.path} has no device for {short_list(uuids)}."
        # The toolkit's refresh service does not notice MIG changes:
        # https://github.com/NVIDIA/nvidia-container-toolkit/issues/1828
        fix = f"Nothing refreshes a spec when MIG changes. {file.regenerate}"
        yield warning(Code.DEVICE_SET_STALE, file.path, message, fix)


def _stale_uuids(definitions: Sequence[Definition], inventory: Inventory) -> Iterator[str]:
    """Yield the device names that are UUIDs of GPUs which are gone or now have another node."""
    live_minors = {device.minor for device in inventory.devices}
    for definition in definitions:
        if not UUID.fullmatch(name := definition.device.name):
            continue
        minors = nvidia.gpu_minors(definition.edits)
        if device := inventory.find(name):
            if minors and device.minor not in (None, *minors):
                yield f"{name} (now /dev/nvidia{device.minor})"
        # If NVML lists only some GPUs, an unknown one is surely gone only if another has its node.
        elif not inventory.limited_by_runtime or live_minors.intersection(minors):
            yield name


def _has_no_gpu(definition: Definition, inventory: Inventory) -> bool:
    """Return whether a device has GPU nodes that are certain to lead to no GPU."""
    if inventory.limited_by_runtime or any(device.minor is None for device in inventory.devices):
        return False
    return bool(nvidia.gpu_minors(definition.edits)) and not devices_behind(definition, inventory)


def _unlisted_uuids(file: SpecFile, inventory: Inventory) -> list[str]:
    """Return the GPUs and MIG devices that are missing from a spec that should list them all."""
    spec = file.parsed.spec
    names = {device.name.lower() for device in spec.devices}
    if spec.kind != COMPLETE_KIND or "all" not in names:
        return []
    usable = [device for device in inventory.devices if not device.is_mig_parent]
    if any(map(UUID.fullmatch, names)):
        return [device.uuid for device in usable if device.uuid.lower() not in names]
    definitions = (Definition("", file, device) for device in spec.devices)
    listed = {device for d in definitions for device in devices_behind(d, inventory)}
    return [device.uuid for device in usable if device.minor is not None and device not in listed]
