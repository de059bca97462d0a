"""Decides whether the Go library would load a spec, and whether the spec follows CDI's rules."""

import re
from collections.abc import Iterator

from gpustat_svc._base.text import quoted
from gpustat_svc.agent.cdi.spec import Edits, Located, Spec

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
    """Return the oldest version with every feature that the spec uses, and the newest feature."""
    return _required_version(spec, spec.all_edits)


def load_errors(spec: Spec) -> Iterator[str]:
    """Yield the reasons why the library would refuse the spec, in the order that it checks them."""
    version = spec.cdi_version.removeprefix("v")
    if version not in VERSIONS:
        known = ", ".join(VERSIONS)
        yield f"invalid version {quoted(spec.cdi_version)}: cdiVersion must be one of {known}"
        return
    # The library's version check misses the mounts and nodes of every device but the last:
    # https://github.com/cncf-tags/container-device-interface/blob/v1.1.0/specs-go/version.go
    needed, feature = _required_version(spec, [spec.container_edits, spec.all_edits[-1]])
    if VERSIONS.index(version) < VERSIONS.index(needed):
        yield f"cdiVersion is {version}, but {feature} needs at least {needed}"
    vendor, _, device_class = spec.kind.partition("/")
    if not (_KIND_PART.fullmatch(vendor) and _KIND_PART.fullmatch(device_class)):
        yield (
            f"kind {quoted(spec.kind)} is not vendor/class, as in nvidia.com/gpu: each half starts "
            "with a letter, ends with a letter or digit, and has at least two characters"
        )
    yield from _edit_errors(spec.container_edits)
    lines: dict[str, int] = {}
    for device in spec.devices:
        name = quoted(device.name)
        if not _DEVICE_NAME.fullmatch(device.name):
            yield _at(device, f"the name {name} must be letters and digits, with _-.: only inside")
        if device.container_edits == Edits():
            yield _at(device, "this device has no containerEdits")
        yield from _edit_errors(device.container_edits)
        if device.name in lines:
            yield _at(device, f"this device has the name of the one on line {lines[device.name]}")
        lines[device.name] = device.line
    if not spec.devices:
        yield "the spec has no devices"


def conformance_errors(spec: Spec) -> Iterator[str]:
    """Yield what CDI's specification forbids in a spec that the library loads anyway."""
    vendor, _, device_class = spec.kind.partition("/")
    if len(vendor) > 253 or len(device_class) > 63:
        yield "kind has a vendor of over 253 characters or a class of over 63"
    needed, feature = minimum_version(spec)
    if VERSIONS.index(needed) > VERSIONS.index(spec.cdi_version.removeprefix("v")):
        yield f"{feature} needs cdiVersion {needed}, which newer runtimes enforce"
    for key in spec.annotation_keys:
        if not _ANNOTATION.fullmatch(key.lower()):
            yield f"the annotation key {quoted(key)} is not a Kubernetes-style name"
    for hook in (hook for edits in spec.all_edits for hook in edits.hooks):
        if not hook.path.startswith("/"):
            yield _at(hook, f"the hook's path {quoted(hook.path)} is not absolute")
        if hook.timeout is not None and hook.timeout <= 0:
            yield _at(hook, "the hook's timeout is not above zero")


def _required_version(spec: Spec, searched: list[Edits]) -> tuple[str, str]:
    """Return what `minimum_version` does, but count only the mounts and nodes in `searched`."""
    rdts = [edits.intel_rdt for edits in spec.all_edits if edits.intel_rdt]
    nodes = (node for edits in searched for node in edits.device_nodes)
    names = (device.name for device in spec.devices)
    features = [
        ("1.1.0", "netDevices", any(edits.net_devices for edits in spec.all_edits)),
        ("1.1.0", "intelRdt's schemata", any(rdt.schemata is not None for rdt in rdts)),
        ("1.1.0", "intelRdt's enableMonitoring", any(rdt.enable_monitoring for rdt in rdts)),
        ("0.7.0", "intelRdt", bool(rdts)),
        ("0.7.0", "additionalGids", any(edits.additional_gids for edits in spec.all_edits)),
        ("0.6.0", "an annotation", bool(spec.annotation_keys)),
        ("0.6.0", "a dot in the class", "." in spec.kind.partition("/")[2]),
        ("0.5.0", "a name that starts with a digit", any(re.match("[0-9]", n) for n in names)),
        ("0.5.0", "a device node's hostPath", any(node.host_path for node in nodes)),
        ("0.4.0", "a mount's type", any(m.type for edits in searched for m in edits.mounts)),
    ]
    return next(((version, name) for version, name, used in features if used), (VERSIONS[0], ""))


def _edit_errors(edits: Edits) -> Iterator[str]:
    yield from _env_errors(edits, edits.env)
    for node in edits.device_nodes:
        if not node.path:
            yield _at(node, "this device node has no path")
        if node.type not in ("", "b", "c", "u", "p"):
            yield _at(node, f"the type {quoted(node.type)} is not b, c, u or p")
        if node.permissions.strip("rwm"):
            yield _at(node, f"the permissions {quoted(node.permissions)} may have only r, w and m")
    for hook in edits.hooks:
        if hook.hook_name not in HOOK_STAGES:
            stages = ", ".join(HOOK_STAGES)
            yield _at(hook, f"hookName {quoted(hook.hook_name)} is not one of {stages}")
        if not hook.path:
            yield _at(hook, "this hook has no path")
        yield from _env_errors(hook, hook.env)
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


def _env_errors(part: Located, env: tuple[str, ...]) -> Iterator[str]:
    for entry in env:
        if entry.find("=") <= 0:
            yield _at(part, f"the env entry {quoted(entry)} is not NAME=value")


def _at(part: Located, error: str) -> str:
    """Return the error with the line of the part that it is about."""
    return f"line {part.line}: {error}"
