from dataclasses import dataclass

from gpustat_svc.cdi.evidence import Evidence
from gpustat_svc.cdi.runtime import Runtime
from gpustat_svc.cdi.spec import Edits


@dataclass(frozen=True)
class Case:
    """A container, and all that is known of where it would run."""

    subject: str  # What to call it in findings: a spec's path, or "the container".
    container: Edits
    runtime: Runtime
    evidence: Evidence
    driver_version: str  # Empty if unknown.
    # What to do about paths that were not seen.
    how_to_see: str = "In a container, mount the host's / read-only and name it with --host-root."
