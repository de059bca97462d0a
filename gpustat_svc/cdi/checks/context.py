from dataclasses import dataclass

from gpustat_svc.cdi.advice import HOW_TO_SEE
from gpustat_svc.cdi.host_paths import HostPaths
from gpustat_svc.cdi.runtime import ContainerRuntime
from gpustat_svc.cdi.spec import DeviceNode, Edits


@dataclass(frozen=True)
class CheckContext:
    """A container, and all that is known of where it would run."""

    subject: str  # What to call it in findings: a spec's path, or "the container".
    container: Edits
    runtime: ContainerRuntime
    host_paths: HostPaths
    driver_version: str  # Empty if unknown.
    # What to do about paths that were not seen.
    how_to_see: str = HOW_TO_SEE
    # Nodes that a config has by their numbers alone. Their paths say nothing of the host's.
    numbered: frozenset[DeviceNode] = frozenset()

    @property
    def host_nodes(self) -> list[DeviceNode]:
        return [node for node in self.container.device_nodes if node not in self.numbered]
