"""Answers PreviewInjection: what CDI devices would do to a container, and what would go wrong."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpustat_svc._base.errors import Code, InputError, ServiceError, bad_request
from gpustat_svc._base.text import quoted, short_list, valid_unicode
from gpustat_svc.agent.cdi import advice, checks, injection, nvidia, oci
from gpustat_svc.agent.cdi.advice import MOUNT_HOST_ROOT
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.agent.cdi.host_paths import HostPaths
from gpustat_svc.agent.cdi.mapping import is_visible
from gpustat_svc.agent.cdi.registry import Definition
from gpustat_svc.agent.cdi.runtime import parse_runtime
from gpustat_svc.agent.cdi.spec import DeviceNode, Edits
from gpustat_svc.agent.cdi.state import CdiState
from gpustat_svc.agent.hostfiles.host import HostFiles, PathStatus
from gpustat_svc.agent.snapshots.query import MAX_SELECTORS
from gpustat_svc.model.findings import error, note, warning
from gpustat_svc.v1.config_pb2 import Injection
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest, PreviewInjectionResponse

SUBJECT = "the container"
NVPROXY_FLAG = "--nvproxy=true"
# An error's message travels in a gRPC trailer. If that is too long, the status is lost with it.
MAX_ERROR_LENGTH = 600

_GPU_KIND = re.compile(r"nvidia\.com/gpu[.=]|gpu\.nvidia\.com/")
_RUN_INJECT = "A server checks no path that a request names. Run `gpustat-svc inject` on the node."


def preview(
    request: PreviewInjectionRequest, state: CdiState, host: HostFiles | None = None
) -> PreviewInjectionResponse:
    """Return the config with the requested devices injected, and its findings. Raises ServiceError.

    The paths that the config itself names are looked up only if `host` is given. A server never
    gives it, so that remote callers cannot probe the host's files.
    """
    runtime = parse_runtime(request.runtime)
    config, names = _parse_request(request)
    definitions = [] if request.check_only else [_resolve(name, state) for name in names]
    edits = injection.collect_edits(definitions)
    host_paths = state.host_paths.subset(edits)
    original = oci.contents(config)
    nvidia_nodes = _nvidia_nodes(original.device_nodes, state)
    if host:
        host_paths.look_up(replace(original, device_nodes=nvidia_nodes), host)
    injection.apply(config, edits, host_paths.node)

    # An OCI config does not record the host paths of its nodes, so the checks get the nodes from
    # before the injection, which have them.
    known_nodes = (*nvidia_nodes, *edits.device_nodes)
    nodes = {node.path: node for node in (*original.device_nodes, *known_nodes)}
    container = replace(oci.contents(config), device_nodes=tuple(nodes.values()))
    unseen_fix = _RUN_INJECT if not host and original != Edits() else MOUNT_HOST_ROOT
    other_nodes = frozenset(original.device_nodes).difference(known_nodes)
    files = {definition.file.path: definition.file for definition in definitions}.values()
    regenerate = " ".join(file.regenerate for file in files) or advice.regenerate()
    context = CheckContext(
        SUBJECT,
        container,
        runtime,
        host_paths,
        state.driver_version,
        regenerate,
        unseen_fix,
        other_nodes,
    )
    findings = [*checks.check_container(context), *checks.check_entries(context)]
    findings += _check_numbers_known(edits, host_paths)
    for file in files:
        findings += [*state.check_device_set(file), *state.engine_findings.get(file.path, ())]
    has_gpu = nvidia.has_gpu(container)
    if request.check_only and not (has_gpu or runtime.legacy_visible_devices(container)):
        findings.append(_no_gpu_finding(names))

    response = PreviewInjectionResponse(injection=_summary(edits))
    if runtime.gvisor and (has_gpu or names or any(map(nvidia.is_toolkit_hook, container.hooks))):
        if runtime.has_nvproxy:
            response.runtime_flags.append(NVPROXY_FLAG)
    elif runtime.gvisor and container.device_nodes and not request.check_only:
        config["linux"]["devices"] = []
        findings.append(_devices_cleared_finding(container))
    response.oci_config_json = request.oci_config_json if request.check_only else oci.dump(config)
    response.findings.extend(state.redacted_findings(findings))
    return response


def _parse_request(request: PreviewInjectionRequest) -> tuple[oci.Config, list[str]]:
    """Return the config, and the CDI devices that the request and the config's annotations name."""
    if request.check_only and request.devices:
        raise bad_request("check_only changes nothing, so it takes no devices.")
    if request.check_only and not request.oci_config_json:
        raise bad_request("check_only needs a config to check, in oci_config_json.")
    try:
        config = oci.parse(request.oci_config_json)
        annotated = [name for name in oci.requested_devices(config) if name not in request.devices]
    except InputError as problem:
        raise bad_request(f"oci_config_json: {problem}.") from None
    if len(names := [*request.devices, *annotated]) > MAX_SELECTORS:
        raise bad_request(f"{len(names)} devices are requested; the limit is {MAX_SELECTORS}.")
    return config, names


def _resolve(name: str, state: CdiState) -> Definition:
    """Return the visible device with this name. Raises a ServiceError that lists similar names."""
    if definition := state.devices.get(name):
        return definition
    reason = state.redact(_why_unresolved(name, state))
    message = f"The CDI device {quoted(name)} cannot be resolved: {reason}."
    message = valid_unicode(message)[:MAX_ERROR_LENGTH]
    names = list(state.devices)
    qualified = [other for other in names if other.endswith(f"={name.strip()}")]
    nearest = qualified or difflib.get_close_matches(name[:200], names, cutoff=0.4) or names[:3]
    if nearest:
        message += f" Nearest: {short_list(nearest)}."
    raise ServiceError(Code.DEVICE_NOT_FOUND, message)


def _why_unresolved(name: str, state: CdiState) -> str:
    """Return why a name does not resolve. A hidden device gets the reason of a nonexistent one."""
    registry, (kind, _, device) = state.registry, name.partition("=")
    if not device or "/" not in kind or name != name.strip():
        return "a name is vendor/class=device without spaces, such as nvidia.com/gpu=0"
    conflicting = registry.conflicts.get(name, ())
    if conflicting and all(is_visible(definition, state.inventory) for definition in conflicting):
        return f"{short_list(d.file.path for d in conflicting)} each define it, which is a conflict"
    loaded = [f.path for f in registry.files if f.parsed.spec.kind == kind and not f.parsed.error]
    reasons = [f"no spec of kind {quoted(kind)} loads from {short_list(registry.directories)}"]
    if loaded:
        reasons = [f"it is not in {short_list(loaded)}"]
        if state.inventory.has_hidden_gpus:
            reasons[0] += " among the GPUs that CUDA_VISIBLE_DEVICES allows"
    for path, _priority, (spec, problem, _denied) in registry.files:
        if problem and spec.kind in ("", kind):
            reasons.append(f"{path} is ignored ({problem})")
    skipped = (f for f in registry.findings if f.code in (Code.SPEC_IGNORED, Code.SPEC_NOT_SCANNED))
    reasons += [f"{finding.subject} is ignored" for finding in skipped]
    return "; ".join(reasons)


def _nvidia_nodes(nodes: Sequence[DeviceNode], state: CdiState) -> tuple[DeviceNode, ...]:
    """Return NVIDIA's nodes among a config's, each with the host path that the specs give it."""
    sources = {n.path: n.source for d in state.devices.values() for n in d.edits.device_nodes}
    found = []
    for node in nodes:
        minor = nvidia.gpu_minor(node)
        name = node.path if minor is None else f"/dev/nvidia{minor}"
        if name.startswith("/dev/nvidia"):
            found.append(replace(node, host_path=sources.get(name, name)))
    return tuple(found)


def _check_numbers_known(edits: Edits, host_paths: HostPaths) -> Iterator[Finding]:
    """Yield a note if some injected nodes went into the config without their major and minor."""
    unseen = (n for n in edits.device_nodes if host_paths.node(n.source) is PathStatus.UNSEEN)
    if paths := [n.path for n in unseen if not n.has_numbers and nvidia.fixed_minor(n) is None]:
        message = f"The config lacks the numbers of {short_list(paths)}, which only the host knows."
        yield note(Code.NOT_CHECKED, paths[0], message, MOUNT_HOST_ROOT)


def _no_gpu_finding(names: Sequence[str]) -> Finding:
    """Return the finding for a checked config without a GPU, whose annotations request `names`."""
    if any(_GPU_KIND.search(name) for name in names):
        message = f"An annotation asks for {short_list(names)}, but the config has no GPU node."
        fix = "Turn CDI on in the container engine. In containerd before 2.0, set enable_cdi."
        return error(Code.CDI_NOT_INJECTED, SUBJECT, message, fix)
    message = "The config has no GPU device node, and asks no NVIDIA hook for one."
    fix = f"For a GPU, ask for a CDI device, or set {nvidia.VISIBLE_DEVICES} for the hook."
    return note(Code.NO_GPU_REQUESTED, SUBJECT, message, fix)


def _devices_cleared_finding(container: Edits) -> Finding:
    paths = short_list(node.path for node in container.device_nodes)
    message = f"The config asks for no GPU, so its devices were removed for runsc: {paths}."
    fix = "gVisor passes no such host device through. If the container needs one, use runc."
    return warning(Code.DEVICES_CLEARED, SUBJECT, message, fix)


def _summary(edits: Edits) -> Injection:
    """Return what the edits add to a container. Of two entries for a path, the later counts."""
    summary = Injection(env=injection.final_env(edits))
    for path, source in {node.path: node.source for node in edits.device_nodes}.items():
        summary.device_nodes.add(container_path=path, host_path=source)
    for path, source in {mount.container_path: mount.host_path for mount in edits.mounts}.items():
        summary.mounts.add(container_path=path, host_path=source)
    for hook in edits.hooks:
        summary.hooks.add(stage=hook.hook_name, path=hook.path, args=hook.args)
    return summary
