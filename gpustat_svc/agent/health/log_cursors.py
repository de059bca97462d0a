"""Tells whether a line of the kernel log comes before a stored cursor."""

from gpustat_svc.agent.driver.source import LogLine
from gpustat_svc.agent.store.records import LogCursor


def is_past(cursor: LogCursor, line: LogLine, boot_id: str) -> bool:
    """Return whether a line's number, or the age of its file, shows that it has been read."""
    is_same_boot = bool(boot_id) and cursor.boot_id == boot_id
    is_within = is_same_boot and 0 <= line.sequence <= cursor.sequence
    return is_within or 0 < line.rotated_ns < cursor.time_ns
