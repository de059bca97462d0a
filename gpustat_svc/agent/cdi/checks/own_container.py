"""Finds out why NVML does not load in the container that this process itself runs in."""

from collections.abc import Iterator

from gpustat_svc._base.errors import Code
from gpustat_svc.agent.cdi.checks.library import LOADER_DIRS
from gpustat_svc.agent.cdi.host_paths import nvml_files
from gpustat_svc.agent.cdi.nvidia import CONTROL_NODE, NVML, SONAME
from gpustat_svc.agent.cdi.runtime import RUNS_CREATE_CONTAINER_HOOKS_SINCE, ContainerRuntime
from gpustat_svc.agent.cdi.spec import SpecHook
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles
from gpustat_svc.model.findings import error
from gpustat_svc.v1.finding_pb2 import Finding


def find_libraries(files: HostFiles) -> list[str] | None:
    """Return NVML's files in the usual directories, or None if the container was given no GPU."""
    if not isinstance(files.look(CONTROL_NODE), FileStat):
        return None
    directories = (*LOADER_DIRS, "/usr/lib/x86_64-linux-gnu/nvidia/current")
    paths = [path for directory in directories for path in nvml_files(files, directory)]
    # An empty file is a mount point that was left in an image saved from a running container.
    return [p for p in paths if isinstance(found := files.look(p), FileStat) and found.size]


def check(libraries: list[str], runtime: ContainerRuntime) -> Iterator[Finding]:
    """Yield a finding unless the files from `find_libraries` include libnvidia-ml.so.1."""
    if not libraries:
        message = f"This container has {CONTROL_NODE}, but no {NVML} in any usual directory."
        fix = (
            "Give it a CDI device's mounts and hooks, not only its nodes. To check the spec, run "
            "`gpustat-svc doctor` on the host."
        )
        yield error(Code.NVML_NOT_MOUNTED, "this container", message, fix)
    elif not any(path.endswith(SONAME) for path in libraries):
        why = runtime.why_skipped(SpecHook(hook_name="createContainer"))
        code = Code.NVML_SONAME_NEEDS_HOOK if why else Code.NVML_SONAME_MISSING
        why = why or f"runsc before {RUNS_CREATE_CONTAINER_HOOKS_SINCE}.0 skips it"
        message = (
            f"{libraries[0]} is here, but not under the name {SONAME}. In a container, a "
            f"createContainer hook should have linked it; {why}."
        )
        fix = "Run ldconfig here. For containers, move to a runtime that runs the hook."
        yield error(code, libraries[0], message, fix)
