"""Whether each spec file loads, and still describes this node's GPUs."""

from collections.abc import Iterator, Sequence

from gpustat_svc.cdi import validation
from gpustat_svc.cdi.advice import REGENERATE
from gpustat_svc.cdi.mapping import UUID, Inventory, is_visible, match_devices, minors_of
from gpustat_svc.cdi.registry import Definition, Registry, SpecFile
from gpustat_svc.errors import Code
from gpustat_svc.findings import error, note, warning
from gpustat_svc.text import short_list
from gpustat_svc.v1.finding_pb2 import Finding

# The kind whose generated specs name every GPU. Others may rightly name a few.
COMPLETE_KIND = "nvidia.com/gpu"


def check_file(file: SpecFile, registry: Registry) -> Iterator[Finding]:
    path, (spec, fault, denied) = file.path, file.parsed
    if denied:
        message = f"The devices of {path} are unknown, because {fault}."
        yield warning(Code.NOT_CHECKED, path, message, "Let this process read it, as runtimes can.")
    elif fault:
        message = f"Runtimes ignore all of {path}: {fault}."
        yield error(Code.SPEC_INVALID, path, message, "Correct that, or generate the file anew.")
    else:
        if lapse := next(validation.conformance_errors(spec), None):
            message = f"{path} loads, but breaks CDI's rules: {lapse}."
            yield warning(
                Code.SPEC_NONCONFORMING, path, message, "Correct it before a runtime objects."
            )
        winners = [registry.devices.get(f"{spec.kind}={device.name}") for device in spec.devices]
        if all(winner and winner.file.path != path for winner in winners):
            others = short_list(winner.file.path for winner in winners if winner)
            message = f"{path} has no effect: {others} defines all its devices, and outranks it."
            yield note(
                Code.SPEC_SHADOWED, path, message, "Edit that file instead, and remove this one."
            )


def check_conflicts(registry: Registry, inventory: Inventory) -> Iterator[Finding]:
    names_by_files: dict[tuple[str, ...], list[str]] = {}
    for name, rivals in registry.conflicts.items():
        names = names_by_files.setdefault(tuple(dict.fromkeys(r.file.path for r in rivals)), [])
        if all(is_visible(rival, inventory) for rival in rivals):
            names.append(name)
    for paths, names in names_by_files.items():
        yield error(
            Code.DEVICE_CONFLICT,
            names[0] if names else paths[0],
            f"{' and '.join(paths)} each define {short_list(names) or 'the same devices'}, so "
            "runtimes resolve those from none.",
            "Remove all but one of the files.",
        )


def check_device_set(
    file: SpecFile, shown: Sequence[Definition], inventory: Inventory
) -> Iterator[Finding]:
    """`shown` are the visible devices that resolve to this file."""
    if not inventory.readable:
        return
    live = {unit.uuid.lower(): unit for unit in inventory.devices}
    live_minors = {unit.minor for unit in inventory.devices}
    wrong = []
    for definition in shown:
        name, minors = definition.device.name, minors_of(definition.edits)
        if not UUID.fullmatch(name):
            continue
        if unit := live.get(name.lower()):
            if minors and unit.minor not in (None, *minors):
                wrong.append(f"{name} (now /dev/nvidia{unit.minor})")
        elif not inventory.limited_by_runtime or live_minors.intersection(minors):
            wrong.append(name)
    if wrong:
        message = f"{file.path} names GPUs that are gone or have moved: {short_list(wrong)}."
        yield error(Code.DEVICE_SET_STALE, file.path, message, f"{REGENERATE}.")
    elif idle := [d.name for d in shown if _stands_for_nothing(d, inventory)]:
        message = f"In {file.path}, no GPU or MIG device of this node is behind {short_list(idle)}."
        yield warning(Code.DEVICE_SET_STALE, file.path, message, f"{REGENERATE}.")
    elif lacking := _lacking(file, inventory):
        message = f"{file.path} has no device for {short_list(lacking)}."
        fix = f"Nothing refreshes a spec when MIG changes. {REGENERATE}."
        yield warning(Code.DEVICE_SET_STALE, file.path, message, fix)


def _stands_for_nothing(definition: Definition, inventory: Inventory) -> bool:
    if inventory.limited_by_runtime or any(unit.minor is None for unit in inventory.devices):
        return False
    return bool(minors_of(definition.edits)) and not match_devices(definition, inventory).devices


def _lacking(file: SpecFile, inventory: Inventory) -> list[str]:
    spec = file.parsed.spec
    names = {device.name.lower() for device in spec.devices}
    units = [unit for unit in inventory.devices if not unit.is_mig_parent]
    if spec.kind != COMPLETE_KIND or "all" not in names:
        return []
    if any(map(UUID.fullmatch, names)):
        return [unit.uuid for unit in units if unit.uuid.lower() not in names]
    definitions = (Definition("", file, device) for device in spec.devices)
    covered = {
        unit for definition in definitions for unit in match_devices(definition, inventory).devices
    }
    return [unit.uuid for unit in units if unit.minor is not None and unit not in covered]
