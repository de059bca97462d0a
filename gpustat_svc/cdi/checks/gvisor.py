"""What gVisor's nvproxy does not carry into the sandbox."""

import re
from collections.abc import Iterator

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.cdi.runtime import FAILING_HOOK, SKIPS_FAILING_HOOK, driver_number
from gpustat_svc.errors import Code
from gpustat_svc.findings import error, note, warning
from gpustat_svc.text import short_list
from gpustat_svc.v1.finding_pb2 import Finding

_UNPROXIED = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", "/dev/dri/", "/dev/nvidia-caps/")
_OTHER_DRIVERS = (nvidia.WSL, *nvidia.TEGRA)
_MIG_REQUEST = re.compile(r"MIG-|[0-9]:[0-9]")


def check(context: CheckContext) -> Iterator[Finding]:
    yield from _check_hooks(context)
    request = context.runtime.legacy_request(context.container)
    if request or nvidia.has_gpu(context.container):
        yield from _check_nodes(context, request or "")
        yield from _check_driver(context)


def _check_hooks(context: CheckContext) -> Iterator[Finding]:
    runtime, hooks = context.runtime, context.container.hooks
    if any(map(runtime.fails_on, hooks)):
        yield error(
            Code.GVISOR_HOOK_FAILS,
            context.subject,
            f"This runsc runs the {FAILING_HOOK} hook in {context.subject}, which fails the start.",
            f"Use runsc {SKIPS_FAILING_HOOK}.0 or later, which skips it when nvidia-cdi-hook runs "
            f"it. Or generate the spec with --disable-hook {FAILING_HOOK}.",
        )
    for why in dict.fromkeys(filter(None, map(runtime.why_skipped, hooks))):
        skipped = [hook for hook in hooks if runtime.why_skipped(hook) == why]
        # What skipping NVIDIA's hooks costs is judged by the library check.
        yield (note if all(map(nvidia.is_nvidias, skipped)) else warning)(
            Code.GVISOR_HOOK_SKIPPED,
            context.subject,
            f"In {context.subject}, {short_list(map(nvidia.action, skipped))} will not run: {why}.",
            "If the container needs their work, do it in its image or entry point.",
        )
    if runtime.release is None and any(hook.hook_name == "createContainer" for hook in hooks):
        message = "Which hooks runsc runs depends on its release. The latest was assumed."
        yield note(
            Code.NOT_CHECKED, "runtime.release", message, "Give the date in `runsc --version`."
        )


def _check_nodes(context: CheckContext, request: str) -> Iterator[Finding]:
    nodes = context.container.device_nodes
    if any(map(nvidia.mig_instance, nodes)) or _MIG_REQUEST.search(request):
        yield error(
            Code.GVISOR_MIG_UNSUPPORTED,
            context.subject,
            f"There are MIG devices in {context.subject}, and nvproxy does not support MIG.",
            "Give gVisor containers whole GPUs, or run these under runc.",
        )
    if paths := [node.path for node in nodes if node.path.startswith(_OTHER_DRIVERS)]:
        message = f"nvproxy does not proxy {short_list(paths)}, through which this GPU is used."
        yield error(
            Code.NODE_NOT_PROXIED, paths[0], message, "On WSL and Jetson, use runc or crun."
        )
    elif paths := [node.path for node in nodes if node.path.startswith(_UNPROXIED)]:
        message = f"nvproxy does not proxy {short_list(paths)}, though the sandbox will show it."
        yield note(
            Code.NODE_NOT_PROXIED, paths[0], message, "Do nothing: CUDA and NVML work without."
        )
    if request == "all" and nvidia.has_gpu(context.container):
        yield note(
            Code.GVISOR_ADDS_GPUS,
            context.subject,
            f"runsc acts on {nvidia.VISIBLE_DEVICES}=all, so {context.subject} may get more GPUs "
            "than its device nodes say.",
            "Take that variable out of the container's environment; CUDA images set it.",
        )


def _check_driver(context: CheckContext) -> Iterator[Finding]:
    driver = driver_number(context.driver_version)
    if not (driver and context.runtime.supported_drivers):
        yield note(
            Code.NOT_CHECKED,
            "runtime.supported_drivers",
            "Whether runsc supports the driver is unknown without its list and the version.",
            "Give the output of `runsc nvproxy list-supported-drivers`, on the node.",
        )
    elif driver not in context.runtime.supported_drivers:
        yield error(
            Code.GVISOR_DRIVER_UNSUPPORTED,
            context.driver_version,
            f"This runsc does not support driver {context.driver_version}. It must match exactly.",
            "Install one that `runsc nvproxy list-supported-drivers` prints, or a newer runsc.",
        )
