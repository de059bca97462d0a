"""Says how often each field of `Gpu` is sampled, and which fields a caller needs.

A reading asks the worker for a set of fields. The worker runs the samplers of those, and repeats
its last values for the rest.
"""

from collections.abc import Iterable

from gpustat_svc.model.devices import READING_FIELDS
from gpustat_svc.v1.snapshot_pb2 import Gpu

Fields = frozenset[str]

SETTINGS_PERIOD_SECONDS = 10.0
# These change seldom, and are sampled only that often. All other fields are sampled at each poll.
_SETTINGS = (
    "clocks.performance_state",
    "clocks.power_throttled_seconds",
    "clocks.thermal_throttled_seconds",
    "compute_mode",
    "fabric",
    "mig_enabled",
    "nvlink_up_count",
    "pcie",
    "power.limit_watts",
    "power.management_limit_watts",
    "thermal.fan_percent",
    "topology",
    "vgpu_licensed",
)
# These are messages whose fields have different samplers.
_DIVIDED = ("clocks", "errors", "power", "thermal", "utilization")


def _parts(name: str) -> list[str]:
    message = Gpu.DESCRIPTOR.fields_by_name[name].message_type
    return (
        [f"{name}.{part.name}" for part in message.fields]
        if message and name in _DIVIDED
        else [name]
    )


ALL: Fields = frozenset(part for name in READING_FIELDS for part in _parts(name))


def covering(paths: Iterable[str]) -> Fields:
    """Return the members of ALL that are these paths, or lie within them, or contain them."""
    return frozenset(
        field
        for path in paths
        for field in ALL
        if f"{field}.".startswith(f"{path}.") or path.startswith(f"{field}.")
    )


# The recovery action comes with a call that each poll makes anyway.
SETTINGS = covering([*_SETTINGS, "errors"]) - {"errors.recovery_action"}
POLLED = ALL - SETTINGS

MEMORY = covering(["memory", "mig_devices"])
_HEALTH = covering(
    [
        *("errors.ecc_uncorrected_count", "errors.remapped_rows", "errors.recovery_action"),
        *("errors.page_retirement_pending", "errors.repair_pending", "clocks.throttle_reasons"),
        *("fabric", "nvlink_up_count", "mig_enabled", "power.energy_joules"),
    ]
)
# A waiter needs only these. The worker lists the processes too whenever memory use has changed.
FOR_WAITERS = MEMORY | {"utilization.gpu_percent"}
FOR_FIT = FOR_WAITERS | _HEALTH | {"processes", "compute_mode"}
# For each field that is computed or read with the help of others, those others.
_INPUTS = {
    "health": _HEALTH,
    "sharing": FOR_FIT,
    "missing": ALL,
    "memory": MEMORY,
    "processes": FOR_WAITERS,
    "mig_devices": FOR_FIT | {"activity"},
}


def needed_for(paths: Iterable[str]) -> Fields:
    """Return the fields to sample for a caller who selects these paths. No paths select all."""
    needed: set[str] = set()
    for path in paths or ["missing"]:
        needed |= covering([path]) | _INPUTS.get(path.partition(".")[0], frozenset())
    return frozenset(needed)
