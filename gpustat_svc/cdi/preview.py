"""What a runtime would make of a container's config and CDI devices, and what would go wrong."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpustat_svc.cdi import checks, injection, nvidia, oci
from gpustat_svc.cdi.advice import HOW_TO_SEE
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.cdi.host_paths import HostPaths
from gpustat_svc.cdi.mapping import is_visible
from gpustat_svc.cdi.registry import Definition
from gpustat_svc.cdi.runtime import parse_runtime
from gpustat_svc.cdi.spec import DeviceNode, Edits
from gpustat_svc.cdi.state import CdiState
from gpustat_svc.errors import Code, InputError, ServiceError, bad_request
from gpustat_svc.findings import error, note, warning
from gpustat_svc.hostfs.host import HostFiles, PathStatus
from gpustat_svc.telemetry.query import MAX_SELECTORS
from gpustat_svc.text import quoted, short_list, valid_unicode
from gpustat_svc.v1.config_pb2 import Injection
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest, PreviewInjectionResponse

SUBJECT = "the container"
NVPROXY_FLAG = "--nvproxy=true"
# It ends up in a gRPC trailer, where a long one would be dropped with the status.
MAX_REFUSAL_LENGTH = 600

_GPU_KIND = re.compile(r"nvidia\.com/gpu[.=]|gpu\.nvidia\.com/")
_ASK_LOCALLY = "A server probes no path that a request names. Run `gpustat-svc inject` on the node."


def preview(
    request: PreviewInjectionRequest, state: CdiState, host: HostFiles | None = None
) -> PreviewInjectionResponse:
    """The config's own paths are probed only if `host` is given. Raises ServiceError."""
    runtime = parse_runtime(request.runtime)
    config, names = _read(request)
    definitions = [] if request.check_only else [_resolve(name, state) for name in names]
    edits = injection.collect(definitions)
    host_paths = state.host_paths.about(edits)
    brought = oci.contents(config)
    traced = _traced(brought.device_nodes, state)
    if host:
        host_paths.gather(replace(brought, device_nodes=traced), host)
    injection.apply(config, edits, host_paths.node)

    # A config does not tell where on the host its nodes are from, so they are put back as found.
    nodes = {node.path: node for node in (*brought.device_nodes, *traced, *edits.device_nodes)}
    container = replace(oci.contents(config), device_nodes=tuple(nodes.values()))
    advice = _ASK_LOCALLY if not host and brought != Edits() else HOW_TO_SEE
    numbered = frozenset(brought.device_nodes) - {*traced, *edits.device_nodes}
    context = CheckContext(
        SUBJECT, container, runtime, host_paths, state.driver_version, advice, numbered
    )
    findings = [
        *checks.of_container(context),
        *checks.of_parts(context),
        *_guesses(edits, host_paths),
    ]
    for file in {definition.file.path: definition.file for definition in definitions}.values():
        findings += state.check_device_set(file)
    wants_gpu = nvidia.has_gpu(container) or any(map(nvidia.is_nvidias, container.hooks))
    if request.check_only and not (nvidia.has_gpu(container) or runtime.legacy_request(container)):
        findings.append(_no_gpu(names))

    response = PreviewInjectionResponse(injection=_summary(edits))
    if runtime.gvisor and (wants_gpu or names):
        response.runtime_flags.append(NVPROXY_FLAG)
    elif runtime.gvisor and container.device_nodes and not request.check_only:
        config["linux"]["devices"] = []
        findings.append(_cleared(container))
    response.oci_config_json = request.oci_config_json if request.check_only else oci.dump(config)
    response.findings.extend(state.redacted_findings(findings))
    return response


def _read(request: PreviewInjectionRequest) -> tuple[oci.Config, list[str]]:
    """The config, and every CDI device that is asked for."""
    if request.check_only and request.devices:
        raise bad_request("check_only changes nothing, so it takes no devices.")
    if request.check_only and not request.oci_config_json:
        raise bad_request("check_only needs a config to check, in oci_config_json.")
    try:
        config = oci.parse(request.oci_config_json)
        annotated = [name for name in oci.requests(config) if name not in request.devices]
    except InputError as problem:
        raise bad_request(f"oci_config_json: {problem}.") from None
    if len(names := [*request.devices, *annotated]) > MAX_SELECTORS:
        raise bad_request(f"{len(names)} devices are asked for; the limit is {MAX_SELECTORS}.")
    return config, names


def _resolve(name: str, state: CdiState) -> Definition:
    if definition := state.devices.get(name):
        return definition
    reason = state.redact(_why_not(name, state))
    message = f"The CDI device {quoted(name)} cannot be resolved: {reason}."
    names = list(state.devices)
    nearest = difflib.get_close_matches(name[:200], names, cutoff=0.4) or names[:3]
    if alike := [other for other in names if other.endswith(f"={name.strip()}")]:
        nearest = alike
    message = valid_unicode(message)[:MAX_REFUSAL_LENGTH]
    raise ServiceError(
        Code.DEVICE_NOT_FOUND, message + f" Nearest: {short_list(nearest)}." * bool(nearest)
    )


def _why_not(name: str, state: CdiState) -> str:
    """The same for a hidden device as for one that does not exist."""
    registry, (kind, _, device) = state.registry, name.partition("=")
    if not device or "/" not in kind or name != name.strip():
        return "a name is vendor/class=device without spaces, such as nvidia.com/gpu=0"
    rivals = registry.conflicts.get(name, ())
    if rivals and all(is_visible(rival, state.inventory) for rival in rivals):
        return (
            f"{short_list(rival.file.path for rival in rivals)} each define it, which is a conflict"
        )
    loaded = [f for f in registry.files if f.parsed.spec.kind == kind and not f.parsed.error]
    reasons = [f"no spec of kind {quoted(kind)} loads from {short_list(state.directories)}"]
    if loaded:
        visible = (
            " among the GPUs that CUDA_VISIBLE_DEVICES allows" * state.inventory.has_hidden_gpus
        )
        reasons = [f"it is not in {short_list(file.path for file in loaded)}{visible}"]
    for path, _priority, (spec, fault, _denied) in registry.files:
        if fault and spec.kind in ("", kind):
            reasons.append(f"{path} is ignored ({fault})")
    reasons += [f"{f.subject} is ignored" for f in registry.findings if f.code == Code.SPEC_IGNORED]
    return "; ".join(reasons)


def _traced(nodes: Sequence[DeviceNode], state: CdiState) -> tuple[DeviceNode, ...]:
    """NVIDIA's nodes among these, each with its host path, which a spec may move."""
    sources = {n.path: n.source for d in state.devices.values() for n in d.edits.device_nodes}
    traced = []
    for node in nodes:
        minor = nvidia.gpu_minor(node)
        name = node.path if minor is None else f"/dev/nvidia{minor}"
        if name.startswith("/dev/nvidia"):
            traced.append(replace(node, host_path=sources.get(name, name)))
    return tuple(traced)


def _guesses(edits: Edits, host_paths: HostPaths) -> Iterator[Finding]:
    unknown = [
        node.path
        for node in edits.device_nodes
        if host_paths.node(node.source) is PathStatus.UNSEEN
        and not (node.has_numbers or nvidia.fixed_minor(node) is not None)
    ]
    if unknown:
        message = (
            f"The config lacks the numbers of {short_list(unknown)}, which only the host knows."
        )
        yield note(Code.NOT_CHECKED, unknown[0], message, HOW_TO_SEE)


def _no_gpu(requests: Sequence[str]) -> Finding:
    if any(_GPU_KIND.search(name) for name in requests):
        return error(
            Code.CDI_NOT_INJECTED,
            SUBJECT,
            f"An annotation asks for {short_list(requests)}, but the config has no GPU device node.",
            "Turn CDI on in the container engine: enable_cdi in containerd before 2.0.",
        )
    message = "The config has no GPU device node, and asks no NVIDIA hook for one."
    fix = f"For a GPU, ask for a CDI device, or set {nvidia.VISIBLE_DEVICES} for the hook."
    return note(Code.NO_GPU_REQUESTED, SUBJECT, message, fix)


def _cleared(container: Edits) -> Finding:
    paths = short_list(node.path for node in container.device_nodes)
    return warning(
        Code.DEVICES_CLEARED,
        SUBJECT,
        f"The config asks for no GPU, so for runsc its device list was cleared of {paths}.",
        "gVisor passes no such host device through. If the container needs one, use runc.",
    )


def _summary(edits: Edits) -> Injection:
    summary = Injection(env=injection.final_env(edits))
    for path, source in {node.path: node.source for node in edits.device_nodes}.items():
        summary.device_nodes.add(container_path=path, host_path=source)
    for path, source in {mount.container_path: mount.host_path for mount in edits.mounts}.items():
        summary.mounts.add(container_path=path, host_path=source)
    for hook in edits.hooks:
        summary.hooks.add(stage=hook.hook_name, path=hook.path, args=hook.args)
    return summary
