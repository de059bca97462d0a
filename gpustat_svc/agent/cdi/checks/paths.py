"""Checks that the host still has what a container's mounts, hooks and device nodes refer to."""

import posixpath
from collections.abc import Iterator

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.agent.cdi.companions import omitted_nodes
from gpustat_svc.agent.hostfiles.host import FileStat, PathStatus
from gpustat_svc.model.findings import error, note
from gpustat_svc.v1.finding_pb2 import Finding

_MAKE_NODES = "Run nvidia-smi and `nvidia-modprobe -u -c 0` on the host, to make the nodes."


def check_mounts(context: CheckContext) -> Iterator[Finding]:
    sources = {path: context.host_paths.source(path) for path in context.container.bind_sources}
    if missing := [path for path, found in sources.items() if found is PathStatus.ABSENT]:
        missing.sort(key=lambda path: nvidia.NVML not in path)  # The message names NVML first.
        message = f"The host has no {short_list(missing)}, which {context.subject} mounts."
        fix = f"Put it back, or start the driver's container. {_otherwise(context)}"
        yield error(Code.MOUNT_SOURCE_MISSING, missing[0], message, fix)
    for path, found in sources.items():
        is_nvml = posixpath.basename(path).startswith(nvidia.NVML)
        if is_nvml and isinstance(found, FileStat) and found.is_directory:
            message = f"On the host, {path} is a directory, and not the library."
            fix = "Remove it and reinstall the driver. `docker -v` makes such directories."
            yield error(Code.MOUNT_SOURCE_MISSING, path, message, fix)


def check_hooks(context: CheckContext) -> Iterator[Finding]:
    running = [hook for hook in context.container.hooks if not context.runtime.why_skipped(hook)]
    if in_image := [hook.path for hook in running if hook.hook_name == "startContainer"]:
        message = f"Whether the image has {short_list(in_image)}, which is a hook, is unknown."
        yield note(Code.NOT_CHECKED, in_image[0], message, "Make sure that the image has it.")
    programs = {hook.path: context.host_paths.program(hook.path) for hook in running}
    if missing := [path for path, found in programs.items() if found is PathStatus.ABSENT]:
        message = f"The host has no {short_list(missing)}, which {context.subject} runs as a hook."
        fix = f"Install it. {_otherwise(context)}"
        yield error(Code.HOOK_MISSING, missing[0], message, fix)


def check_nodes(context: CheckContext) -> Iterator[Finding]:
    """Yield findings for nodes that the host lacks, or has with another type or other numbers."""
    missing, wrong_type = [], []
    for node in dict.fromkeys(context.host_nodes):
        found = context.host_paths.node(node.source)
        # Given a node's type and numbers, a runtime makes it without looking at the host.
        needs_host = not (node.type and node.has_numbers)
        if found is PathStatus.ABSENT and (needs_host or node.path.startswith("/dev/nvidia")):
            missing.append(node.source)
        if not isinstance(found, FileStat):
            continue
        if needs_host and not (found.node_type and node.type in ("", found.node_type)):
            wrong_type.append(node.source)
        elif node.major and found.major and (node.major, node.minor) != (found.major, found.minor):
            message = (
                f"{node.source} is {node.major}:{node.minor} in {context.subject}, but "
                f"{found.major}:{found.minor} on the host, so the container gets another device."
            )
            fix = f"{context.regenerate} The numbers can change at each boot, so do that at boot."
            yield error(Code.DEVICE_NUMBER_STALE, node.source, message, fix)
    if missing:
        message = f"The host has no {short_list(missing)}, which {context.subject} needs."
        fix = f"{_MAKE_NODES} {_otherwise(context)}"
        yield error(Code.DEVICE_NODE_MISSING, missing[0], message, fix)
    if wrong_type:
        message = (
            f"On the host, {short_list(wrong_type)} is not the kind of device node that "
            f"{context.subject} needs. Runtimes do not follow a symlink to a node."
        )
        fix = f"Remove what is at that path. {_MAKE_NODES}"
        yield error(Code.DEVICE_NODE_MISSING, wrong_type[0], message, fix)


def check_unseen(context: CheckContext) -> Iterator[Finding]:
    """Yield a note on the paths that the other checks skipped because they could not be seen."""
    host, sources = context.host_paths, context.container.bind_sources
    unseen = [n.source for n in context.host_nodes if host.node(n.source) is PathStatus.UNSEEN]
    unseen += [path for path in sources if host.source(path) is PathStatus.UNSEEN]
    hooks = (h for h in context.container.hooks if not context.runtime.why_skipped(h))
    programs = (hook.path for hook in hooks if hook.hook_name != "startContainer")
    unseen += [path for path in programs if host.program(path) is PathStatus.UNSEEN]
    if unseen:
        message = f"The host's {short_list(unseen)} could not be seen to check {context.subject}."
        yield note(Code.NOT_CHECKED, context.subject, message, context.unseen_fix)


def check_uvm(context: CheckContext) -> Iterator[Finding]:
    """Yield an error if a container with a GPU lacks /dev/nvidia-uvm, which CUDA needs."""
    container, uvm = context.container, nvidia.UVM_NODE
    if not nvidia.has_node(container, nvidia.CONTROL_NODE) or nvidia.has_node(container, uvm):
        return
    needs_no_uvm = nvidia.is_tegra(container) or nvidia.has_node(container, nvidia.WSL_NODE)
    if not (needs_no_uvm or _gets_nodes_otherwise(context)):
        message = f"There is no {uvm} in {context.subject}, so NVML can work, but CUDA cannot."
        fix = f"Load its module with `nvidia-modprobe -u -c 0`. {context.regenerate}"
        yield error(Code.UVM_NOT_IN_SPEC, context.subject, message, fix)


def check_optional_nodes(context: CheckContext) -> Iterator[Finding]:
    """Yield a note for each node that some programs need, if only the host has it."""
    # gVisor does not proxy these nodes, so adding them would not help.
    if context.runtime.gvisor or _gets_nodes_otherwise(context):
        return
    for path, use in omitted_nodes(context.container).items():
        if isinstance(found := context.host_paths.node(path), FileStat) and found.node_type:
            message = f"{use} need the host's {path}, which {context.subject} leaves out."
            fix = f"{context.regenerate} If that is done at boot, make the node first."
            yield note(Code.NODE_NOT_IN_SPEC, path, message, fix)


def _gets_nodes_otherwise(context: CheckContext) -> bool:
    """Return whether a mount of /dev, or NVIDIA's legacy hook, adds nodes that are not listed."""
    container = context.container
    mounts_dev = any(mount.container_path == "/dev" and mount.is_bind for mount in container.mounts)
    return mounts_dev or bool(context.runtime.legacy_visible_devices(container))


def _otherwise(context: CheckContext) -> str:
    return f"Otherwise, {context.regenerate[0].lower()}{context.regenerate[1:]}"
