"""Which specs the Go library loads. It stops at the first fault, and so does `faults`' caller."""

import re
from collections.abc import Iterator

from gpustat_svc.cdi.spec import Edits, Located, Spec
from gpustat_svc.text import quoted

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
HOOK_STAGES = (
    "prestart",
    "createRuntime",
    "createContainer",
    "startContainer",
    "poststart",
    "poststop",
)

_KIND_PART = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*[A-Za-z0-9]")
_DEVICE_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?")
_ANNOTATION = re.compile(
    r"([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?[a-z0-9]([\w.-]{0,61}[a-z0-9])?", re.A
)


def minimum_version(spec: Spec) -> tuple[str, str]:
    """The oldest version that has all that the spec uses, and what needs it."""
    return next(_needs(spec, spec.all_edits), (VERSIONS[0], ""))


def load_errors(spec: Spec) -> Iterator[str]:
    version = spec.cdi_version.removeprefix("v")
    if version not in VERSIONS:
        known = ", ".join(VERSIONS)
        yield f"invalid version {quoted(spec.cdi_version)}: cdiVersion must be one of {known}"
        return
    # The library's loops see only the last device's mounts and nodes.
    needed, why = next(_needs(spec, spec.all_edits[:1] + spec.all_edits[-1:]), (version, ""))
    if VERSIONS.index(version) < VERSIONS.index(needed):
        yield f"cdiVersion is {version}, but {why} needs at least {needed}"
    vendor, _, device_class = spec.kind.partition("/")
    if not (_KIND_PART.fullmatch(vendor) and _KIND_PART.fullmatch(device_class)):
        yield (
            f"kind {quoted(spec.kind)} is not vendor/class, as in nvidia.com/gpu: each half starts "
            "with a letter, ends with a letter or digit, and has at least two characters"
        )
    yield from _edit_faults(spec.container_edits)
    lines: dict[str, int] = {}
    for device in spec.devices:
        name = quoted(device.name)
        if not _DEVICE_NAME.fullmatch(device.name):
            yield _at(device, f"the name {name} is not letters and digits, with _-.: only between")
        if device.container_edits == Edits():
            yield _at(device, "this device has no containerEdits")
        yield from _edit_faults(device.container_edits)
        if device.name in lines:
            yield _at(device, f"this device has the name of the one on line {lines[device.name]}")
        lines[device.name] = device.line
    if not spec.devices:
        yield "the spec has no devices"


def conformance_errors(spec: Spec) -> Iterator[str]:
    """What CDI's specification forbids, but the library lets pass."""
    vendor, _, device_class = spec.kind.partition("/")
    if len(vendor) > 253 or len(device_class) > 63:
        yield "kind is longer than 253 characters of vendor or 63 of class"
    needed, why = minimum_version(spec)
    if VERSIONS.index(needed) > VERSIONS.index(spec.cdi_version.removeprefix("v")):
        yield f"{why} needs cdiVersion {needed}, as newer runtimes insist"
    for annotations in (spec.annotations, *(device.annotations for device in spec.devices)):
        for key in annotations:
            if not _ANNOTATION.fullmatch(key.lower()):
                yield f"the annotation key {quoted(key)} is not a Kubernetes-style name"
    for hook in (hook for edits in spec.all_edits for hook in edits.hooks):
        if not hook.path.startswith("/"):
            yield _at(hook, f"the hook's path {quoted(hook.path)} is not absolute")
        if hook.timeout is not None and hook.timeout <= 0:
            yield _at(hook, "the hook's timeout is not above zero")


def _needs(spec: Spec, searched: list[Edits]) -> Iterator[tuple[str, str]]:
    """Newest first. Only `searched` are looked at for mounts and nodes."""
    rdts = [edits.intel_rdt for edits in spec.all_edits if edits.intel_rdt]
    if any(edits.net_devices for edits in spec.all_edits):
        yield "1.1.0", "netDevices"
    if any(rdt.schemata is not None or rdt.enable_monitoring for rdt in rdts):
        yield "1.1.0", "intelRdt's schemata or enableMonitoring"
    if rdts:
        yield "0.7.0", "intelRdt"
    if any(edits.additional_gids for edits in spec.all_edits):
        yield "0.7.0", "additionalGids"
    if spec.annotations or any(device.annotations for device in spec.devices):
        yield "0.6.0", "an annotation"
    if "." in spec.kind.partition("/")[2]:
        yield "0.6.0", "a dot in the class"
    if any(re.match("[0-9]", device.name) for device in spec.devices):
        yield "0.5.0", "a device name that starts with a digit"
    if any(node.host_path for edits in searched for node in edits.device_nodes):
        yield "0.5.0", "a device node's hostPath"
    if any(mount.type for edits in searched for mount in edits.mounts):
        yield "0.4.0", "a mount's type"


def _edit_faults(edits: Edits) -> Iterator[str]:
    yield from _env_faults(edits, edits.env)
    for node in edits.device_nodes:
        if not node.path:
            yield _at(node, "this device node has no path")
        if node.type not in ("", "b", "c", "u", "p"):
            yield _at(node, f"the type {quoted(node.type)} is not b, c, u or p")
        if node.permissions.strip("rwm"):
            yield _at(node, f"the permissions {quoted(node.permissions)} are not drawn from rwm")
    for hook in edits.hooks:
        if hook.hook_name not in HOOK_STAGES:
            yield _at(
                hook, f"hookName {quoted(hook.hook_name)} is none of {', '.join(HOOK_STAGES)}"
            )
        if not hook.path:
            yield _at(hook, "this hook has no path")
        yield from _env_faults(hook, hook.env)
    for mount in edits.mounts:
        if not (mount.host_path and mount.container_path):
            yield _at(mount, "a mount needs both hostPath and containerPath")
    if (rdt := edits.intel_rdt) and (name := rdt.clos_id) != "/":
        too_long = len(name.encode()) >= 4096
        if too_long or name in (".", "..") or "/" in name or "\n" in name:
            yield _at(rdt, f"closID {quoted(name)} is not a file name")
    seen: set[tuple[str, str]] = set()
    for net in edits.net_devices:
        names = {("host", net.host_interface_name), ("container", net.name)}
        if not (net.host_interface_name and net.name) or names & seen:
            yield _at(net, "a net device needs a hostInterfaceName and a name that no other has")
        seen |= names


def _env_faults(place: Located, env: tuple[str, ...]) -> Iterator[str]:
    for entry in env:
        if entry.find("=") <= 0:
            yield _at(place, f"the env entry {quoted(entry)} is not NAME=value")


def _at(place: Located, fault: str) -> str:
    return f"line {place.line}: {fault}"
