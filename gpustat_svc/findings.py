"""Makes findings, whose text may come from files, paths or the environment."""

from collections.abc import Callable
from functools import partial

from gpustat_svc.text import valid_unicode
from gpustat_svc.v1.finding_pb2 import (
    SEVERITY_ERROR,
    SEVERITY_INFO,
    SEVERITY_WARNING,
    Finding,
    Severity,
)

# Takes the code, the subject, the message and the fix.
Maker = Callable[[str, str, str, str], Finding]


def _make(severity: Severity.ValueType, code: str, subject: str, message: str, fix: str) -> Finding:
    subject, message, fix = map(valid_unicode, (subject, message, fix))
    return Finding(code=code, severity=severity, subject=subject, message=message, fix=fix)


error: Maker = partial(_make, SEVERITY_ERROR)
warning: Maker = partial(_make, SEVERITY_WARNING)
note: Maker = partial(_make, SEVERITY_INFO)
