"""Whether the host still has what a container's mounts and device nodes refer to."""

import posixpath
import stat
from collections.abc import Iterator

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.advice import GENERATE, REGENERATE
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.cdi.host_paths import LIBRARY, is_bind
from gpustat_svc.cdi.spec import DeviceNode
from gpustat_svc.errors import Code
from gpustat_svc.findings import error, note
from gpustat_svc.hostfs.host import FileStat, PathStatus
from gpustat_svc.text import short_list
from gpustat_svc.v1.finding_pb2 import Finding

_MAKE_NODES = "Run nvidia-smi and `nvidia-modprobe -u -c 0` on the host, to make the nodes."


def check_mounts(context: CheckContext) -> Iterator[Finding]:
    sources = (mount.host_path for mount in context.container.mounts if is_bind(mount))
    if gone := [path for path in sources if context.host_paths.source(path) is PathStatus.ABSENT]:
        gone.sort(key=lambda path: LIBRARY not in path)
        yield error(
            Code.MOUNT_SOURCE_MISSING,
            gone[0],
            f"The host has no {short_list(gone)}, to mount as {context.subject} asks.",
            f"Put it back, or start the driver's container. Otherwise, run {GENERATE}.",
        )
    for mount in context.container.mounts:
        found = context.host_paths.source(mount.host_path)
        named = posixpath.basename(mount.host_path).startswith(LIBRARY)
        if named and isinstance(found, FileStat) and stat.S_ISDIR(found.mode):
            yield error(
                Code.MOUNT_SOURCE_MISSING,
                mount.host_path,
                f"On the host, {mount.host_path} is a directory, and not the library.",
                "`docker -v` makes one of a missing source. Remove it, and reinstall the driver.",
            )


def check_hooks(context: CheckContext) -> Iterator[Finding]:
    running = (hook for hook in context.container.hooks if not context.runtime.why_skipped(hook))
    if gone := [hook.path for hook in running if hook.path in context.host_paths.absent_programs]:
        yield error(
            Code.HOOK_MISSING,
            gone[0],
            f"The host has no {short_list(gone)}, to run as a hook of {context.subject}.",
            f"Install it, or if it has moved, run {GENERATE}.",
        )


def check_nodes(context: CheckContext) -> Iterator[Finding]:
    gone, unusable = [], []
    for node in dict.fromkeys(context.host_nodes):
        found = context.host_paths.node(node.source)
        # With these, a runtime makes the node without a look at the host.
        self_sufficient = node.type and node.has_numbers
        if found is PathStatus.ABSENT:
            if not self_sufficient or node.path.startswith("/dev/nvidia"):
                gone.append(node.source)
        elif isinstance(found, FileStat):
            if not self_sufficient and (
                not found.node_type or node.type not in ("", found.node_type)
            ):
                unusable.append(node.source)
            elif _is_stale(node, found):
                yield error(
                    Code.DEVICE_NUMBER_STALE,
                    node.source,
                    f"{node.source} is {node.major}:{node.minor} in {context.subject}, but "
                    f"{found.major}:{found.minor} on the host: a different device.",
                    f"They can change at each boot, so keep specs out of /etc. {REGENERATE}.",
                )
    if gone:
        message = f"The host has no {short_list(gone)}, which {context.subject} needs."
        yield error(
            Code.DEVICE_NODE_MISSING, gone[0], message, f"{_MAKE_NODES} Otherwise, run {GENERATE}."
        )
    if unusable:
        yield error(
            Code.DEVICE_NODE_MISSING,
            unusable[0],
            f"On the host, {short_list(unusable)} is not the kind of device node that {context.subject} "
            "needs. Runtimes follow no symlink there.",
            f"Remove what stands in its place. {_MAKE_NODES}",
        )


def check_seen(context: CheckContext) -> Iterator[Finding]:
    container, host_paths = context.container, context.host_paths
    nodes = [n.source for n in context.host_nodes if host_paths.node(n.source) is PathStatus.UNSEEN]
    sources = [mount.host_path for mount in container.mounts if is_bind(mount)]
    if unseen := nodes + [path for path in sources if host_paths.source(path) is PathStatus.UNSEEN]:
        message = (
            f"Not seen on the host, and so not checked for {context.subject}: {short_list(unseen)}."
        )
        yield note(Code.NOT_CHECKED, context.subject, message, context.how_to_see)


def check_uvm(context: CheckContext) -> Iterator[Finding]:
    container = context.container
    if not nvidia.has_node(container, nvidia.CONTROL) or nvidia.has_node(container, nvidia.UVM):
        return
    mounted = any(m.container_path == "/dev" and is_bind(m) for m in container.mounts)
    needs_none = nvidia.is_tegra(container) or nvidia.has_node(container, nvidia.WSL)
    if not (mounted or needs_none or context.runtime.legacy_request(container)):
        yield error(
            Code.UVM_NOT_IN_SPEC,
            context.subject,
            f"There is no {nvidia.UVM} in {context.subject}, so NVML can work, but not CUDA.",
            f"Load its module with `nvidia-modprobe -u -c 0`. {REGENERATE}.",
        )


def _is_stale(node: DeviceNode, found: FileStat) -> bool:
    recorded = (node.major, node.minor)
    return bool(node.major and found.major) and recorded != (found.major, found.minor)
