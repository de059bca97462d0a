"""Finds the kernel log's rotated files, whose last lines no server may have read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DIGITS_OF_A_DATE = 6


class RotatedFile(NamedTuple):
    """A file that was once the log."""

    path: Path
    start: int  # The offset from which to read it.


def rotated_files(log: Path, max_bytes: int, boot_time: int | None) -> list[RotatedFile]:
    """Return this boot's rotated files, oldest first. `max_bytes` includes the log itself."""
    files: list[RotatedFile] = []
    with suppress(OSError):
        if log.exists() and not log.is_file():
            return []
        room = max_bytes - (log.stat().st_size if log.exists() else 0)
        for path, status in sorted(_in_order(log), key=lambda found: -found[1].st_mtime_ns):
            if room > 0 and status.st_mtime >= (boot_time or 0):
                files.append(RotatedFile(path, max(0, status.st_size - room)))
            room -= status.st_size
    return files[::-1]


def _in_order(log: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the rotated files, newest name first, without those that are newer than their names.

    Such a file was copied or unpacked by hand, so its time says nothing about its lines.
    """
    numbered: list[tuple[int, Path]] = []
    dated: list[tuple[int, Path]] = []
    for path in log.parent.iterdir():
        if (digits := _digits(log, path.name)) and path.is_file():
            (dated if len(digits) >= _DIGITS_OF_A_DATE else numbered).append((int(digits), path))
    for series in (sorted(numbered), sorted(dated, reverse=True)):
        latest_ns = None
        for _number, path in series:
            status = path.stat()
            if latest_ns is None or status.st_mtime_ns <= latest_ns:
                latest_ns = status.st_mtime_ns
                yield path, status


def _digits(log: Path, name: str) -> str:
    """Return the number or date in the name of an uncompressed rotated file, or else ""."""
    whole, stem, suffix = map(re.escape, (log.name, log.stem, log.suffix))
    # These are logrotate's default, its `dateext` and its `extension`.
    forms = rf"{whole}\.(\d+)|{whole}[._-](\d{{4}}[\d_-]+)|{stem}\.(\d+){suffix}"
    if found := re.fullmatch(forms, name, re.ASCII):
        return re.sub(r"\D", "", found[found.lastindex or 0])
    return "1" if name == f"{log.name}.old" else ""
