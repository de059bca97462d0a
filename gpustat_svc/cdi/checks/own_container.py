"""Why NVML does not load in the very container that this process runs in."""

from collections.abc import Iterator

from gpustat_svc.cdi import nvidia
from gpustat_svc.cdi.checks.library import LOADER_DIRS
from gpustat_svc.cdi.host_paths import LIBRARY, SONAME
from gpustat_svc.cdi.runtime import RUNS_CREATE_CONTAINER_HOOKS, ContainerRuntime
from gpustat_svc.cdi.spec import SpecHook
from gpustat_svc.errors import Code
from gpustat_svc.findings import error
from gpustat_svc.hostfs.host import FileStat, HostFiles, PathStatus
from gpustat_svc.v1.finding_pb2 import Finding


def find_libraries(container: HostFiles) -> list[str] | None:
    """NVML's files in the usual places. None if the container was given no GPU at all."""
    if not isinstance(container.look(nvidia.CONTROL), FileStat):
        return None
    found = []
    for directory in (*LOADER_DIRS, "/usr/lib/x86_64-linux-gnu/nvidia/current"):
        if not isinstance(names := container.names_in(directory), PathStatus):
            paths = [f"{directory}/{name}" for name in names if name.startswith(LIBRARY)]
            # The empty ones are mount points, left in an image that was saved from a container.
            found += [p for p in paths if isinstance(e := container.look(p), FileStat) and e.size]
    return found


def check(libraries: list[str], runtime: ContainerRuntime) -> Iterator[Finding]:
    if not libraries:
        yield error(
            Code.NVML_NOT_MOUNTED,
            "this container",
            f"This container has {nvidia.CONTROL}, but no {LIBRARY} in any usual directory.",
            "Give it a CDI device's mounts and hooks, not only its nodes. `gpustat-svc doctor` on "
            "the host checks the spec.",
        )
    elif not any(path.endswith(SONAME) for path in libraries):
        why = runtime.why_skipped(SpecHook(hook_name="createContainer"))
        why_or_guess = why or f"runsc before {RUNS_CREATE_CONTAINER_HOOKS}.0 skips it"
        yield error(
            Code.NVML_SONAME_NEEDS_HOOK if why else Code.NVML_SONAME_MISSING,
            libraries[0],
            f"This container has {libraries[0]}, but not under the name {SONAME}. A "
            f"createContainer hook should have linked it; {why_or_guess}.",
            "For now, run ldconfig in the container. For good, use a runtime that runs the hook.",
        )
