"""Advice that several findings share, and how they are listed."""

from collections.abc import Iterable

from gpustat_svc.v1.finding_pb2 import Finding

HOW_TO_SEE = "In a container, mount the host's / recursively, and name it with --host-root."
GENERATE = "`nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`"
REGENERATE = f"Generate the spec anew with {GENERATE}"


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, the gravest first."""
    distinct = {(f.code, f.subject, f.message): f for f in findings}
    return sorted(distinct.values(), key=lambda finding: -finding.severity)
