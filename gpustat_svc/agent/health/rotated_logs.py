"""Finds the kernel log's rotated files, whose last lines no server may have read."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc.agent.clock import Clock

# logrotate appends a number, or with `dateext` a date. Compressed files do not match.
_SUFFIX = r"[.-]\d[\d-]*"


class RotatedFile(NamedTuple):
    """A file that was once the log."""

    path: Path
    start: int  # The offset from which to read it.
    written_ns: int  # When it was last written.


def rotated_files(log: Path, max_bytes: int, clock: Clock) -> list[RotatedFile]:
    """Return this boot's rotated files, oldest first. `max_bytes` includes the log itself."""
    # gVisor's monotonic clock starts with the sandbox, so it does not tell when the host booted.
    boot_ns = 0 if proc.in_gvisor() else clock.time_ns() - round(clock.monotonic() * 1e9)
    files: list[RotatedFile] = []
    with suppress(OSError):
        if log.exists() and not log.is_file():
            return []
        room = max_bytes - (log.stat().st_size if log.exists() else 0)
        name = re.compile(re.escape(log.name) + _SUFFIX)
        found = {
            p: p.stat() for p in log.parent.iterdir() if name.fullmatch(p.name) and p.is_file()
        }
        for path, status in sorted(found.items(), key=lambda item: -item[1].st_mtime_ns):
            if room > 0 and status.st_mtime_ns >= boot_ns:
                files.insert(
                    0, RotatedFile(path, max(0, status.st_size - room), status.st_mtime_ns)
                )
            room -= status.st_size
    return files
