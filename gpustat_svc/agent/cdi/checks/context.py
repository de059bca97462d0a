"""The input of the container checks."""

from dataclasses import dataclass

from gpustat_svc.agent.cdi.advice import MOUNT_HOST_ROOT
from gpustat_svc.agent.cdi.host_paths import HostPaths
from gpustat_svc.agent.cdi.runtime import ContainerRuntime
from gpustat_svc.agent.cdi.spec import DeviceNode, Edits


@dataclass(frozen=True)
class CheckContext:
    """A container, and what is known of the runtime and the host that it would run on."""

    subject: str  # Findings call the container by this: a spec's path, or "the container".
    container: Edits
    runtime: ContainerRuntime
    host_paths: HostPaths
    driver_version: str  # It is empty if unknown.
    regenerate: str  # This sentence says how to have the container's spec written anew.
    # This is the fix to suggest for host paths that could not be seen.
    unseen_fix: str = MOUNT_HOST_ROOT
    # An OCI config gives these nodes by their numbers, so their paths on the host are unknown.
    nodes_without_source: frozenset[DeviceNode] = frozenset()

    @property
    def host_nodes(self) -> list[DeviceNode]:
        """The container's device nodes whose paths on the host are known."""
        return [n for n in self.container.device_nodes if n not in self.nodes_without_source]
