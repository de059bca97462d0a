"""Whether a program in the container can load NVML.

That takes three things: the file is mounted, it has the name libnvidia-ml.so.1, and the loader
searches its directory. NVIDIA's specs leave the last two to createContainer hooks.
"""

import posixpath
from collections.abc import Iterator

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.advice import REGENERATE
from gpustat_svc.cdi.checks.context import CheckContext
from gpustat_svc.cdi.host_paths import (
    DRIVER_VERSION,
    LIBRARY,
    SONAME,
    library_holders,
    library_path,
)
from gpustat_svc.cdi.runtime import RUNS_CREATE_CONTAINER_HOOKS, SKIPS_FAILING_HOOK, driver_number
from gpustat_svc.cdi.spec import SpecHook
from gpustat_svc.errors import Code
from gpustat_svc.findings import error, note, warning
from gpustat_svc.hostfs.host import PathStatus
from gpustat_svc.text import short_list
from gpustat_svc.v1.finding_pb2 import Finding

# Where some common image's loader looks without being told. The last two are CUDA images'.
LOADER_DIRS = (
    *(
        prefix + directory
        for prefix in ("/usr", "")
        for directory in ("/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu", "/lib64", "/lib")
    ),
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
)


def check(context: CheckContext) -> Iterator[Finding]:
    container = context.container
    if context.runtime.legacy_request(container):
        yield from _check_capabilities(context)
    elif nvidia.has_gpu(container):
        if files := _library_files(context):
            yield from _check_loading(context, files)
        else:
            yield _not_mounted(context)


def check_version(context: CheckContext) -> Iterator[Finding]:
    drivers = (LIBRARY, "libcuda.so")
    names = [posixpath.basename(mount.host_path) for mount in context.container.mounts]
    texts = [name.partition(".so.")[2] for name in names if name.startswith(drivers)]
    texts += [
        v for hook in context.container.hooks for v in nvidia.option(hook, "--host-driver-version")
    ]
    versions = [text for text in texts if DRIVER_VERSION.fullmatch(text)]
    if not versions:
        return
    if not (running := driver_number(context.driver_version)):
        message = (
            f"The running driver's version is unknown, so {versions[0]} was not compared with it."
        )
        yield note(
            Code.NOT_CHECKED, "driver version", message, "Run this where the driver is loaded."
        )
    elif stale := [version for version in versions if driver_number(version) != running]:
        yield error(
            Code.DRIVER_VERSION_STALE,
            context.subject,
            f"The libraries in {context.subject} are of driver {short_list(stale)}, but the running "
            f"driver is {context.driver_version}.",
            f"{REGENERATE}. Then recreate the containers that were made with the old one.",
        )


def _library_files(context: CheckContext) -> list[str]:
    """Its paths in the container, under any of its names."""
    paths = [posixpath.normpath(mount.container_path) for mount in context.container.mounts]
    for mount in library_holders(context.container):
        inside = context.host_paths.libraries.get(mount.host_path, ())
        paths += [posixpath.normpath(mount.container_path + below) for below in inside]
    return [path for path in paths if posixpath.basename(path).startswith(LIBRARY)]


def _not_mounted(context: CheckContext) -> Finding:
    unlisted = {
        m.host_path for m in library_holders(context.container)
    } - context.host_paths.libraries.keys()
    if unseen := sorted(
        path for path in unlisted if context.host_paths.source(path) is not PathStatus.ABSENT
    ):
        message = f"No mount names NVML, but it may be in {short_list(unseen)}, which was not seen."
        return note(Code.NOT_CHECKED, unseen[0], message, context.how_to_see)
    message = f"There are GPU device nodes in {context.subject}, but no mount provides {SONAME}."
    if nvidia.is_tegra(context.container):
        return note(
            Code.NVML_NOT_MOUNTED, context.subject, message, "Before JetPack 6, Jetsons have none."
        )
    fix = f"Give the container a CDI device's mounts and hooks, not only its nodes. {REGENERATE}."
    return error(Code.NVML_NOT_MOUNTED, context.subject, message, fix)


def _check_loading(context: CheckContext, files: list[str]) -> Iterator[Finding]:
    hooks = context.container.hooks
    running = [hook for hook in hooks if not context.runtime.why_skipped(hook)]
    if _loads(context, files, running):
        return
    if _loads(context, files, list(hooks)):
        early = [hook for hook in hooks if hook.hook_name != "startContainer"]
        stage = "createContainer" if _loads(context, files, early) else "startContainer"
        why = context.runtime.why_skipped(SpecHook(hook_name=stage))
        remedy = "Use a root that is not EROFS, with" if context.runtime.erofs else "Upgrade to"
        remedy = remedy if stage == "createContainer" else "Make it a createContainer hook, under"
        yield error(
            Code.NVML_SONAME_NEEDS_HOOK,
            context.subject,
            f"In {context.subject}, programs find {SONAME} only once a hook has run, and {why}.",
            f"{remedy} runsc {RUNS_CREATE_CONTAINER_HOOKS}.0 or later (best, "
            f"{SKIPS_FAILING_HOOK}.0). Or mount the library a second time as {_beside(files[0])}, "
            "with its directory in LD_LIBRARY_PATH; libcuda.so.1 needs the same.",
        )
    elif named := _named_directories(files, list(hooks)):
        yield warning(
            Code.NVML_NOT_ON_PATH,
            context.subject,
            f"In {context.subject}, {SONAME} is in {short_list(named)}, off the loader's path.",
            "Add that directory to LD_LIBRARY_PATH, or to an update-ldcache hook as a --folder.",
        )
    else:
        yield error(
            Code.NVML_SONAME_MISSING,
            context.subject,
            f"In {context.subject}, {files[0]} is mounted, but nothing gives it the name {SONAME}, "
            "which is what programs load.",
            f"Keep the spec's update-ldcache and create-symlinks hooks, or mount the library a "
            f"second time as {_beside(files[0])}.",
        )


def _loads(context: CheckContext, files: list[str], hooks: list[SpecHook]) -> bool:
    searched = {*LOADER_DIRS, *_cached_directories(hooks), *library_path(context.container)}
    return not searched.isdisjoint(_named_directories(files, hooks))


def _named_directories(files: list[str], hooks: list[SpecHook]) -> list[str]:
    """Those in which the name SONAME exists once these hooks have run."""
    links = [link.rpartition("::")[2] for hook in hooks for link in nvidia.option(hook, "--link")]
    cached = _cached_directories(hooks)  # ldconfig links each library under its soname.
    paths = [*files, *links, *(_beside(f) for f in files if posixpath.dirname(f) in cached)]
    return [posixpath.dirname(path) for path in paths if posixpath.basename(path) == SONAME]


def _cached_directories(hooks: list[SpecHook]) -> set[str]:
    found: set[str] = set()
    for hook in hooks:
        if nvidia.action(hook) == "update-ldcache":
            found.update(LOADER_DIRS, nvidia.folders(hook))
        elif nvidia.program(hook).startswith("ldconfig"):
            found.update(LOADER_DIRS, map(posixpath.normpath, hook.args[1:]))
    return found


def _check_capabilities(context: CheckContext) -> Iterator[Finding]:
    value = nvidia.value_of(context.container.env, "NVIDIA_DRIVER_CAPABILITIES")
    granted = {word.strip() for word in value.split(",")}
    if value and not granted & {"all", "utility"} and not _library_files(context):
        yield error(
            Code.NVML_NOT_MOUNTED,
            context.subject,
            f"NVIDIA's hook leaves NVML out of {context.subject}: it is not asked for `utility`.",
            "Add `utility` to NVIDIA_DRIVER_CAPABILITIES.",
        )


def _beside(file: str) -> str:
    return posixpath.join(posixpath.dirname(file), SONAME)
