"""Creates and logs `Finding` messages, which tell an operator of a problem and its fix."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from gpustat_svc._base.errors import Code, ServiceError
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.v1.finding_pb2 import (
    SEVERITY_ERROR,
    SEVERITY_INFO,
    SEVERITY_WARNING,
    Finding,
    Severity,
)
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse

# The type of `error`, `warning` and `note`. The arguments are the code, subject, message and fix.
Maker = Callable[[Code, str, str, str], Finding]


def _make(
    severity: Severity.ValueType, code: Code, subject: str, message: str, fix: str
) -> Finding:
    # The text may come from paths or the environment, which need not be valid UTF-8.
    subject, message, fix = map(valid_unicode, (subject, message, fix))
    return Finding(code=code, severity=severity, subject=subject, message=message, fix=fix)


error: Maker = partial(_make, SEVERITY_ERROR)
warning: Maker = partial(_make, SEVERITY_WARNING)
note: Maker = partial(_make, SEVERITY_INFO)


class FindingLogger:
    """Logs each warning and error when it appears, and `all_clear` when the last one has gone."""

    def __init__(self, log: logging.Logger, all_clear: str) -> None:
        self._log = log
        self._all_clear = all_clear
        self._logged: set[str] = set()

    def record(self, findings: Iterable[Finding]) -> None:
        problems = [finding for finding in findings if finding.severity != SEVERITY_INFO]
        before, self._logged = self._logged, {finding.message for finding in problems}
        for finding in problems:
            if finding.message not in before:
                level = logging.ERROR if finding.severity == SEVERITY_ERROR else logging.WARNING
                self._log.log(level, "%s: %s %s", finding.code, finding.message, finding.fix)
        if before and not problems:
            self._log.info(self._all_clear)


def as_error(finding: Finding) -> ServiceError:
    """Return the error with which a call fails because of this finding."""
    return ServiceError(Code(finding.code), f"{finding.message} {finding.fix}")


def all_findings(config: GetConfigResponse) -> list[Finding]:
    parts = (config.server, config.health, config.gpu_filtering, config.cdi, config.time_slicing)
    return [finding for part in parts for finding in part.findings]
