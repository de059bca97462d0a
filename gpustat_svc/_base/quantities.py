"""Parses sizes and durations as users write them. Each function raises ValueError."""

import re

from gpustat_svc._base.text import quoted

MAX_SIZE_BYTES = (1 << 63) - 1

_QUANTITY = re.compile(r"([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}) ?([a-z]*)")
_MILLISECONDS_PER_UNIT = {
    "": 1000,
    "ms": 1,
    "s": 1000,
    "m": 60_000,
    "h": 3_600_000,
    "d": 86_400_000,
}
# A bare G is not accepted, because Kubernetes reads it as 10^9 but Slurm and Docker as 2^30.
_BYTES_PER_UNIT = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_duration(text: str, minimum: float, maximum: float) -> float:
    """Return the seconds in a duration, such as 250ms."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _MILLISECONDS_PER_UNIT:
        raise ValueError(f"{quoted(text)} is not a duration such as 250ms, 2s or 12h.")
    seconds = float(match[1]) * _MILLISECONDS_PER_UNIT[match[2]] / 1000
    if not minimum <= seconds <= maximum:
        raise ValueError(f"{quoted(text)} is not between {minimum:g}s and {maximum:.0f}s.")
    return seconds


def parse_size(text: str) -> int:
    """Return the bytes in a size, such as 8GiB. The unit is required."""
    from decimal import Decimal

    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _BYTES_PER_UNIT:
        raise ValueError(f"{quoted(text)} is not a size with a unit, such as 8GiB, 8GB or 8000MiB.")
    count = int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2]])
    if count > MAX_SIZE_BYTES:
        raise ValueError(f"{quoted(text)} is too large.")
    return count
