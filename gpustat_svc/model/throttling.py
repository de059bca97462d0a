"""Converts between NVML's mask of throttle reasons and their names."""

from collections.abc import Iterable

# nvidia-smi's names for the bits of nvmlClocksEventReasons, lowest first.
_NAMES = (
    "gpu_idle",
    "applications_clocks_setting",
    "sw_power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
    "display_clocks_setting",
    "board_limit",
    "reliability",
)


def names_of(mask: int) -> list[str]:
    """Return the name of each bit that is set, or its value in hexadecimal if it has no name."""
    bits = (bit for bit in range(mask.bit_length()) if mask >> bit & 1)
    return [_NAMES[bit] if bit < len(_NAMES) else hex(1 << bit) for bit in bits]


def mask_of(names: Iterable[str]) -> int:
    return sum(1 << _NAMES.index(name) if name in _NAMES else int(name, 16) for name in names)
