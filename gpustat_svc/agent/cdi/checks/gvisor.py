"""Checks for what does not work under gVisor, whose nvproxy passes GPU calls to the host's driver.

Its limits are described in https://github.com/google/gvisor/blob/master/g3doc/user_guide/gpu.md
"""

import re
import stat
from collections.abc import Iterator

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.agent.cdi.runtime import (
    FAILING_HOOK,
    SKIPS_FAILING_HOOK_SINCE,
    parse_driver_version,
)
from gpustat_svc.agent.hostfiles.host import FileStat
from gpustat_svc.model.findings import error, note, warning
from gpustat_svc.v1.finding_pb2 import Finding

# nvproxy proxies neither kind of node. A GPU works without the first kind, but not the second.
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", "/dev/dri/", "/dev/nvidia-caps/")
_ESSENTIAL_NODES = (nvidia.WSL_NODE, *nvidia.TEGRA_PREFIXES)
_NVIDIA_SOCKETS = ("/nvidia-persistenced/socket", "/nvidia-fabricmanager/socket")
_MIG_REQUEST = re.compile(r"MIG-|[0-9]:[0-9]")


def check(context: CheckContext) -> Iterator[Finding]:
    yield from _check_hooks(context)
    yield from _check_sockets(context)
    request = context.runtime.legacy_visible_devices(context.container)
    if request or nvidia.has_gpu(context.container):
        if not context.runtime.has_nvproxy:
            release = f"{context.runtime.release}.0"
            message = f"runsc {release} has no nvproxy, so no container can use a GPU under it."
            fix = f"Upgrade to runsc {SKIPS_FAILING_HOOK_SINCE}.0 or later."
            yield error(Code.GVISOR_NO_NVPROXY, "runtime.release", message, fix)
            return
        yield from _check_nodes(context, request or "")
        yield from _check_driver(context)


def _check_hooks(context: CheckContext) -> Iterator[Finding]:
    subject, runtime, hooks = context.subject, context.runtime, context.container.hooks
    if any(map(runtime.fails_on, hooks)):
        message = f"This runsc runs the {FAILING_HOOK} hook in {subject}, and then fails to start."
        fix = (
            f"Use runsc {SKIPS_FAILING_HOOK_SINCE}.0 or later, which skips it when nvidia-cdi-hook "
            f"runs it. Or generate the spec with --disable-hook {FAILING_HOOK}."
        )
        yield error(Code.GVISOR_HOOK_FAILS, subject, message, fix)
    for why in dict.fromkeys(filter(None, map(runtime.why_skipped, hooks))):
        skipped = [hook for hook in hooks if runtime.why_skipped(hook) == why]
        # NVIDIA's hooks get only a note, because the library check reports any harm from that.
        make = note if all(map(nvidia.is_toolkit_hook, skipped)) else warning
        message = f"In {subject}, {short_list(map(nvidia.action, skipped))} will not run: {why}."
        fix = "If the container needs their work, do it in its image or entry point."
        yield make(Code.GVISOR_HOOK_SKIPPED, subject, message, fix)
    if runtime.release is None and any(hook.hook_name == "createContainer" for hook in hooks):
        message = "Which hooks runsc runs depends on its release. The latest was assumed."
        fix = "Give the date that `runsc --version` prints."
        yield note(Code.NOT_CHECKED, "runtime.release", message, fix)


def _check_sockets(context: CheckContext) -> Iterator[Finding]:
    """Warn of a mounted socket. See https://github.com/google/gvisor/issues/14214"""
    for mount in context.container.mounts:
        found = context.host_paths.source(mount.host_path)
        is_socket = isinstance(found, FileStat) and stat.S_ISSOCK(found.mode)
        if is_socket or mount.host_path.endswith(_NVIDIA_SOCKETS):
            message = (
                f"The socket {mount.container_path} is mounted in {context.subject}. runsc fails "
                "to start if that path is already a socket, as when the host's /run is mounted too."
            )
            fix = "Remove that mount for gVisor's containers, which cannot use it by default."
            yield warning(Code.GVISOR_SOCKET_MOUNT, mount.container_path, message, fix)


def _check_nodes(context: CheckContext, request: str) -> Iterator[Finding]:
    """Check the device nodes, and the GPUs that `request` would add through the legacy hook."""
    subject, nodes = context.subject, context.container.device_nodes
    if any(map(nvidia.mig_instance, nodes)) or _MIG_REQUEST.search(request):
        message = f"There are MIG devices in {subject}, and nvproxy does not support MIG."
        fix = "Give gVisor containers whole GPUs, or run these under runc."
        yield error(Code.GVISOR_MIG_UNSUPPORTED, subject, message, fix)
    if paths := [node.path for node in nodes if node.path.startswith(_ESSENTIAL_NODES)]:
        message = f"nvproxy does not proxy {short_list(paths)}, through which this GPU is used."
        fix = "On WSL and Jetson, use runc or crun."
        yield error(Code.NODE_NOT_PROXIED, paths[0], message, fix)
    elif paths := [node.path for node in nodes if node.path.startswith(_OPTIONAL_NODES)]:
        message = f"nvproxy does not proxy {short_list(paths)}, though the sandbox will show it."
        fix = "Do nothing: CUDA and NVML work without it."
        yield note(Code.NODE_NOT_PROXIED, paths[0], message, fix)
    if request == "all" and nvidia.has_gpu(context.container):
        message = f"runsc acts on {nvidia.VISIBLE_DEVICES}=all, so {subject} may get extra GPUs."
        fix = "Take that variable, which CUDA images set, out of the container's environment."
        yield note(Code.GVISOR_ADDS_GPUS, subject, message, fix)


def _check_driver(context: CheckContext) -> Iterator[Finding]:
    version, supported = context.driver_version, context.runtime.supported_drivers
    if not ((driver := parse_driver_version(version)) and supported):
        message = "Whether runsc supports the driver is unknown without its list and the version."
        fix = "Give the output of `runsc nvproxy list-supported-drivers`, and run this on the node."
        yield note(Code.NOT_CHECKED, "runtime.supported_drivers", message, fix)
    elif driver not in supported:
        message = f"This runsc does not support driver {version}. The version must match exactly."
        fix = "Install one that `runsc nvproxy list-supported-drivers` prints, or a newer runsc."
        yield error(Code.GVISOR_DRIVER_UNSUPPORTED, version, message, fix)
