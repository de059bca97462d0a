"""The table of samplers: which fields of `Gpu` each one fills, and how often it runs.

The code of each is the function of the same name in worker/samplers. To add one, see
CONTRIBUTING.md.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

Samplers = frozenset[str]  # The names of some samplers.


class Sampler(NamedTuple):
    """One subject that is read from each GPU, with as few NVML calls as it takes."""

    name: str
    # The paths within `Gpu` that it fills. "a.b,c" is short for "a.b a.c".
    paths: str
    # The least time between two polls that run it, in seconds. Callers can ask for it sooner.
    period: float = 0
    # It also runs at once whenever the result of one of these samplers has changed.
    follows: tuple[str, ...] = ()
    # It asks the GPU itself. If all such samplers fail, the GPU as a whole is unreachable.
    is_sensor: bool = True

    @property
    def fields(self) -> list[str]:
        groups = (group.rpartition(".") for group in self.paths.split())
        return [parent + dot + name for parent, dot, names in groups for name in names.split(",")]


# Samplers run in this order. Memory and processes come before the health of a GPU, so that a grant
# never rests on health from before the room was freed.
_TABLE = (
    Sampler("handle", "", is_sensor=False),  # NVML's indices can shift, so this finds the UUID.
    # These two run only until they succeed, so their period is that of the retries.
    Sampler("identity", "name pci_bus_id minor_number compute_capability", 10, is_sensor=False),
    Sampler("events", "health.recent_xids", 10, is_sensor=False),
    Sampler("memory", "memory"),
    Sampler("unified_memory", "unified_memory", follows=("identity",), is_sensor=False),
    Sampler("mig_mode", "mig_enabled", 10, is_sensor=False),
    Sampler("mig_devices", "mig_devices", follows=("mig_mode",), is_sensor=False),
    Sampler(
        "processes",
        "processes",
        5,
        follows=("memory", "unified_memory", "mig_devices"),
        is_sensor=False,
    ),
    Sampler("utilization", "utilization.gpu_percent,memory_percent"),
    Sampler("video", "utilization.encoder_percent,decoder_percent"),
    Sampler("power", "power.draw_watts"),
    Sampler("thermal", "thermal.gpu_celsius,memory_celsius"),
    Sampler("clocks", "clocks.sm_mhz,memory_mhz,throttle_reasons"),
    Sampler("recovery_action", "errors.recovery_action"),
    Sampler("nvlink", "nvlink"),
    Sampler("activity", "activity", is_sensor=False),
    Sampler("compute_mode", "compute_mode", 10),
    Sampler("errors", "errors.ecc_corrected_count,ecc_uncorrected_count", 10),
    Sampler("remapped_rows", "errors.remapped_rows", 10),
    Sampler("repairs", "errors.page_retirement_pending,repair_pending", 10),
    Sampler("fabric", "fabric", 10),
    Sampler("nvlink_state", "nvlink_up_count", 10),
    # Links take a while to come up after a reset, which the energy counter shows.
    Sampler("energy", "power.energy_joules", follows=("nvlink_state",)),
    Sampler("persistence_mode", "persistence_mode", 10, is_sensor=False),
    Sampler("process_utilization", "processes.sm_percent", 5, is_sensor=False),
    Sampler("power_limits", "power.limit_watts,management_limit_watts", 10),
    Sampler("fan", "thermal.fan_percent", 10),
    Sampler("performance_state", "clocks.performance_state", 10),
    Sampler("pcie", "pcie.generation,lane_count errors.pcie_replay_count", 10),
    Sampler(
        "counters",
        "errors.lifetime_ecc_corrected_count,lifetime_ecc_uncorrected_count "
        "errors.retired_pages_corrected_count,retired_pages_uncorrected_count "
        "errors.nvlink_flit_crc_count,nvlink_data_crc_count "
        "errors.nvlink_replay_count,nvlink_recovery_count "
        "clocks.power_throttled_seconds,thermal_throttled_seconds",
        10,
    ),
    Sampler("vgpu", "vgpu_licensed,vgpu_license_required", 10, is_sensor=False),
    # This one runs for all GPUs together, and only when a GPU or an NVLink comes or goes.
    Sampler("topology", "topology", math.inf, is_sensor=False),
)
SAMPLERS = {sampler.name: sampler for sampler in _TABLE}
ALL: Samplers = frozenset(SAMPLERS) - {"topology"}
CAN_BE_DISABLED = sorted(SAMPLERS.keys() - {"handle"})
# These keep their period however slow they are.
NEVER_SLOWED: Samplers = frozenset({"memory", "unified_memory", "mig_devices", "utilization"})
# MIG on any GPU makes links read as down. So when one of these changes, both are sampled again on
# every GPU, and a change of MIG between two samples cannot pass for a fault.
MIG_AND_LINKS: Samplers = frozenset({"mig_mode", "nvlink_state"})
# No verdict or event follows from the fields that begin like this, which change all the time.
GAUGES = (
    *("utilization.gpu", "utilization.memory", "power.", "thermal.", "nvlink.", "activity"),
    *("clocks.sm_mhz", "clocks.memory_mhz", "mig_devices.activity"),
)

MEMORY: Samplers = frozenset({"memory", "unified_memory", "mig_devices"})
HEALTH: Samplers = frozenset(
    {"clocks", "recovery_action", "errors", "remapped_rows", "repairs", "fabric"}
    | {"nvlink_state", "mig_mode"}
)
# Everything that decides whether a demand fits on a GPU.
FIT = MEMORY | HEALTH | {"handle", "processes", "utilization", "compute_mode"}
# These fields of `Gpu` are computed from, or read with the help of, the fields of other samplers.
_DERIVED_FROM = {
    "health": HEALTH | {"energy", "persistence_mode", "vgpu"},
    "sharing": FIT,
    "missing": ALL,
    "memory": MEMORY,
    "unified_memory": MEMORY,
    "processes": MEMORY | {"processes", "utilization"},
    "mig_devices": FIT | {"activity"},
}


def samplers_for(paths: Iterable[str]) -> Samplers:
    """Return the samplers behind these paths within `Gpu`. No paths stand for all of them."""
    needed = {"handle"}
    for path in paths or ["missing"]:
        needed |= _DERIVED_FROM.get(path.partition(".")[0], frozenset())
        needed |= {name for name in ALL if any(_overlap(path, f) for f in SAMPLERS[name].fields)}
    return frozenset(needed)


def _overlap(path: str, other: str) -> bool:
    return f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}.")
