"""Recognises the lines of the kernel log that have been read before."""

import re

from gpustat_svc.agent.driver.source import LogLine
from gpustat_svc.agent.store.records import LogCursor

_OFFSET_AND_EXACT_TIME = re.compile(r"\d+ ((?:(?!NVRM|SXid).)*\d[.,]\d{6}.*)", re.IGNORECASE)


def identity(text: str) -> str:
    """Return what tells a `LogLine`'s text from all others, even after the file is rewritten.

    A time in microseconds is enough for that, so such a line's offset is left out.
    """
    return found[1] if (found := _OFFSET_AND_EXACT_TIME.fullmatch(text)) else text


def is_recognisable_if_moved(line: LogLine) -> bool:
    """Return whether a line can be recognised if it comes again at another place."""
    return line.sequence >= 0 or identity(line.text) != line.text


def is_past(cursor: LogCursor, line: LogLine, boot_id: str) -> bool:
    """Return whether a cursor is after a line, by its sequence number or the age of its file."""
    is_same_boot = bool(boot_id) and cursor.boot_id == boot_id
    is_within = is_same_boot and 0 <= line.sequence <= cursor.sequence
    # A rotated file that was last written before the cursor has no news, even if no server read it
    # because it was compressed then. That can be wrong only if the clock has been set back.
    return is_within or 0 < line.rotated_ns < cursor.time_ns
