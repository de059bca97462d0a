"""Checks whether a program in the container can load NVML, and the right version of it.

Loading takes three things: the file is mounted, it has the name libnvidia-ml.so.1, and the loader
searches its directory. NVIDIA's specs leave the last two to createContainer hooks, which older
releases of runsc skip: https://github.com/google/gvisor/pull/13034
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from posixpath import basename, dirname, join, normpath

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.cdi import nvidia
from gpustat_svc.agent.cdi.checks.context import CheckContext
from gpustat_svc.agent.cdi.companions import EVERY_PROGRAM, omitted_companions
from gpustat_svc.agent.cdi.host_paths import ld_library_path, library_dir_mounts
from gpustat_svc.agent.cdi.nvidia import NVML, SONAME
from gpustat_svc.agent.cdi.runtime import (
    SKIPS_FAILING_HOOK_SINCE,
    parse_driver_version,
)
from gpustat_svc.agent.cdi.spec import SpecHook
from gpustat_svc.agent.hostfiles.host import FileStat, PathStatus
from gpustat_svc.model.findings import error, note, warning
from gpustat_svc.v1.finding_pb2 import Finding

_SYSTEM_DIRS = ("/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu", "/lib64", "/lib")
# Red Hat's loader searches these, but most images are built on Debian or Ubuntu.
_RED_HAT_DIRS = frozenset(("/usr/lib64", "/lib64"))
_CUDA_IMAGE_DIRS = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib")
# The loader of some common image searches each of these by default.
LOADER_DIRS = (*(f"/usr{path}" for path in _SYSTEM_DIRS), *_SYSTEM_DIRS, *_CUDA_IMAGE_DIRS)
_CUDA_SONAME = "libcuda.so.1"
_ADD_TO_PATH = "Add that directory to LD_LIBRARY_PATH, or to an update-ldcache hook as a --folder."


def check_loadable(context: CheckContext) -> Iterator[Finding]:
    """Yield the reason why a container with a GPU cannot load NVML, if there is one."""
    if context.runtime.legacy_visible_devices(context.container):
        yield from _check_capabilities(context)
    elif nvidia.has_gpu(context.container):
        files = _nvml_paths(context)
        running = [h for h in context.container.hooks if not context.runtime.why_skipped(h)]
        if not files:
            yield _explain_not_mounted(context)
        elif not _can_load(context, files, running):
            yield _explain_not_loadable(context, files, running)
        else:
            yield from _check_cuda(context, running)


def check_companions(context: CheckContext) -> Iterator[Finding]:
    """Yield a finding for each use of the GPU whose libraries the host has but does not share."""
    left_out = defaultdict(list)
    for companion in omitted_companions(context.container):
        found = (p for p in companion.paths if isinstance(context.host_paths.source(p), FileStat))
        if path := next(found, None):
            left_out[companion.needed_by].append(path)
    for use, paths in left_out.items():
        message = f"{use} needs the host's {short_list(paths)}, which {context.subject} leaves out."
        fix = f"Upgrade the NVIDIA Container Toolkit. {context.regenerate} Or add the mounts."
        make = error if use == EVERY_PROGRAM else warning
        yield make(Code.LIBRARY_NOT_MOUNTED, paths[0], message, fix)


def check_version(context: CheckContext) -> Iterator[Finding]:
    """Yield a finding if the mounted libraries belong to another driver than the running one."""
    names = [basename(mount.host_path) for mount in context.container.mounts]
    texts = [name.partition(".so.")[2] for name in names if name.startswith((NVML, "libcuda.so"))]
    for hook in context.container.hooks:
        texts += nvidia.flag_values(hook, "--host-driver-version")
    if not (versions := [text for text in texts if nvidia.DRIVER_VERSION.fullmatch(text)]):
        return
    if not (running := parse_driver_version(context.driver_version)):
        message = f"The running driver's version is unknown, so {versions[0]} was not checked."
        fix = "Run this where the driver is loaded."
        yield note(Code.NOT_CHECKED, "driver version", message, fix)
    elif stale := [version for version in versions if parse_driver_version(version) != running]:
        message = (
            f"The libraries in {context.subject} belong to driver {short_list(stale)}, but the "
            f"running driver is {context.driver_version}."
        )
        fix = f"{context.regenerate} Then recreate the containers that were made with the old one."
        yield error(Code.DRIVER_VERSION_STALE, context.subject, message, fix)


def _check_capabilities(context: CheckContext) -> Iterator[Finding]:
    """Check that the legacy hook, which mounts only the libraries it is asked for, mounts NVML."""
    value = nvidia.getenv(context.container, "NVIDIA_DRIVER_CAPABILITIES")
    capabilities = {word.strip() for word in value.split(",")}
    if value and not capabilities & {"all", "utility"} and not _nvml_paths(context):
        message = f"NVIDIA's hook leaves NVML out of {context.subject}, which lacks `utility`."
        fix = "Add `utility` to NVIDIA_DRIVER_CAPABILITIES."
        yield error(Code.NVML_NOT_MOUNTED, context.subject, message, fix)


def _check_cuda(context: CheckContext, running: Sequence[SpecHook]) -> Iterator[Finding]:
    """Check that a libcuda that is mounted loads too, which a fix for NVML alone does not bring."""
    paths = (normpath(mount.container_path) for mount in context.container.mounts)
    files = [path for path in paths if basename(path).startswith("libcuda.so.")]
    if files and not _can_load(context, files, running, _CUDA_SONAME):
        message = f"In {context.subject}, NVML loads, but programs will not find {_CUDA_SONAME}."
        fix = (
            f"Mount the library a second time as {_soname_path(files[0], _CUDA_SONAME)}, with its "
            "directory in LD_LIBRARY_PATH."
        )
        yield warning(Code.LIBRARY_NOT_MOUNTED, files[0], message, fix)


def _nvml_paths(context: CheckContext) -> list[str]:
    """Return the paths in the container at which NVML is mounted, under any of its names."""
    paths = [normpath(mount.container_path) for mount in context.container.mounts]
    for mount in library_dir_mounts(context.container):
        relative_paths = context.host_paths.libraries.get(mount.host_path, ())
        paths += [normpath(mount.container_path + path) for path in relative_paths]
    return [path for path in paths if basename(path).startswith(NVML)]


def _explain_not_mounted(context: CheckContext) -> Finding:
    host_paths = context.host_paths
    directories = {mount.host_path for mount in library_dir_mounts(context.container)}
    unlisted = sorted(directories - host_paths.libraries.keys())
    # A directory that could not be listed may hold the library, unless it is known to be absent.
    if unknown := [path for path in unlisted if host_paths.source(path) is not PathStatus.ABSENT]:
        message = f"NVML may be in {short_list(unknown)}, which cannot be listed from here."
        return note(Code.NOT_CHECKED, unknown[0], message, context.unseen_fix)
    message = f"There are GPU device nodes in {context.subject}, but no mount provides {SONAME}."
    if nvidia.is_tegra(context.container):
        fix = "This is normal on a Jetson before JetPack 6, which has no NVML."
        return note(Code.NVML_NOT_MOUNTED, context.subject, message, fix)
    fix = "Give the container a CDI device's mounts and hooks, not only its nodes."
    return error(Code.NVML_NOT_MOUNTED, context.subject, message, f"{fix} {context.regenerate}")


def _explain_not_loadable(
    context: CheckContext, files: list[str], running: Sequence[SpecHook]
) -> Finding:
    """Return why NVML does not load, though it is mounted at `files`."""
    subject, hooks = context.subject, context.container.hooks
    mount_again = f"mount the library a second time as {_soname_path(files[0])}"
    if directories := sorted(_RED_HAT_DIRS.intersection(_soname_dirs(files, running))):
        message = (
            f"In {subject}, {SONAME} is only in {directories[0]}, which the loader of a Debian or "
            "Ubuntu image does not search."
        )
        return warning(Code.NVML_NOT_ON_PATH, subject, message, _ADD_TO_PATH)
    if _can_load(context, files, hooks):
        # Some earlier releases run these hooks too, but fail on another one in NVIDIA's specs.
        runsc = f"runsc {SKIPS_FAILING_HOOK_SINCE}.0 or later"
        if not _can_load(context, files, [h for h in hooks if h.hook_name != "startContainer"]):
            stage, remedy = "startContainer", f"Make it a createContainer hook, under {runsc}."
        elif context.runtime.erofs:
            stage, remedy = "createContainer", f"Use a root that is not EROFS, with {runsc}."
        else:
            stage, remedy = "createContainer", f"Upgrade to {runsc}."
        why = context.runtime.why_skipped(SpecHook(hook_name=stage))
        message = f"In {subject}, programs find {SONAME} only once a hook has run, and {why}."
        fix = (
            f"{remedy} Or {mount_again}, with its directory in LD_LIBRARY_PATH; "
            "libcuda.so.1 needs the same."
        )
        return error(Code.NVML_SONAME_NEEDS_HOOK, subject, message, fix)
    if directories := _soname_dirs(files, hooks):
        message = f"In {subject}, {SONAME} is in {short_list(directories)}, off the loader's path."
        return warning(Code.NVML_NOT_ON_PATH, subject, message, _ADD_TO_PATH)
    message = f"In {subject}, programs ask for {SONAME}, but nothing gives {files[0]} that name."
    fix = f"Keep the spec's update-ldcache and create-symlinks hooks, or {mount_again}."
    return error(Code.NVML_SONAME_MISSING, subject, message, fix)


def _can_load(
    context: CheckContext, files: list[str], hooks: Sequence[SpecHook], soname: str = SONAME
) -> bool:
    """Return whether the loader finds a library once these hooks have run."""
    searched = set(LOADER_DIRS) - _RED_HAT_DIRS
    searched.update(ld_library_path(context.container), *map(_ldconfig_folders, hooks))
    return not searched.isdisjoint(_soname_dirs(files, hooks, soname))


def _soname_dirs(files: list[str], hooks: Sequence[SpecHook], soname: str = SONAME) -> list[str]:
    """Return the directories that have a library under its soname once these hooks have run."""
    # The create-symlinks hook takes each link as TARGET::LINK.
    links = [link.rpartition("::")[2] for h in hooks for link in nvidia.flag_values(h, "--link")]
    # ldconfig links every library in its directories under the library's soname.
    ldconfig_dirs = set(LOADER_DIRS if any(map(_runs_ldconfig, hooks)) else ())
    ldconfig_dirs.update(*map(_ldconfig_folders, hooks))
    links += [_soname_path(file, soname) for file in files if dirname(file) in ldconfig_dirs]
    return [dirname(path) for path in (*files, *links) if basename(path) == soname]


def _runs_ldconfig(hook: SpecHook) -> bool:
    return nvidia.action(hook) == "update-ldcache" or nvidia.program(hook).startswith("ldconfig")


def _ldconfig_folders(hook: SpecHook) -> list[str]:
    """Return the directories that a hook gives to ldconfig, beyond the image's own."""
    if nvidia.program(hook).startswith("ldconfig"):
        return list(map(normpath, hook.args[1:]))
    return nvidia.ldcache_folders(hook) if _runs_ldconfig(hook) else []


def _soname_path(file: str, soname: str = SONAME) -> str:
    return join(dirname(file), soname)
