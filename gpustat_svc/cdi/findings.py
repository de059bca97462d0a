"""Makes findings from text that files and requests supply."""

from collections.abc import Callable, Iterable
from functools import partial

from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.finding_pb2 import (
    SEVERITY_ERROR,
    SEVERITY_INFO,
    SEVERITY_WARNING,
    Finding,
    Severity,
)

LISTED = 4
HOW_TO_SEE = "In a container, mount the host's / recursively, and name it with --host-root."
GENERATE = "`nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`"
REGENERATE = f"Generate the spec anew with {GENERATE}"

# Takes the code, the subject, the message and the fix.
Maker = Callable[[str, str, str, str], Finding]


def _make(severity: Severity.ValueType, code: str, subject: str, message: str, fix: str) -> Finding:
    subject, message, fix = map(valid_unicode, (subject, message, fix))
    return Finding(code=code, severity=severity, subject=subject, message=message, fix=fix)


error: Maker = partial(_make, SEVERITY_ERROR)
warning: Maker = partial(_make, SEVERITY_WARNING)
note: Maker = partial(_make, SEVERITY_INFO)


def some_of(names: Iterable[str]) -> str:
    """A list for a sentence, cut short if it is long."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - LISTED} more" if len(distinct) > LISTED else ""
    return ", ".join(name[:200] for name in distinct[:LISTED]) + more


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, the gravest first."""
    distinct = {(f.code, f.subject, f.message): f for f in findings}
    return sorted(distinct.values(), key=lambda finding: -finding.severity)
