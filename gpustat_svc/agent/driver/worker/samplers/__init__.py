"""The table of samplers. Each module of this package reads one subject from NVML.

To add a reading, see CONTRIBUTING.md.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from gpustat_svc.agent.driver.worker.probe import Probe
from gpustat_svc.agent.driver.worker.samplers import (
    activity,
    clocks,
    compute_mode,
    counters,
    errors,
    fabric,
    identity,
    memory,
    mig,
    nvlink,
    nvlink_state,
    pcie,
    power,
    processes,
    thermal,
    utilization,
    vgpu,
)
from gpustat_svc.model.devices import IDENTITY_FIELDS


class Group(Enum):
    """A stage in the read of a GPU."""

    IDENTITY = auto()
    # If every sampler of this group fails, the GPU as a whole is reported as unreachable.
    SENSORS = auto()
    USAGE = auto()


class Sampler(NamedTuple):
    """Reads one subject into `probe.gpu`. sources/schedule.py says how often its fields are due."""

    name: str
    # Returns True if what it read cannot change. It then runs no more for this GPU.
    read: Callable[[Probe], bool | None]
    # The paths within `Gpu` that it fills.
    fields: tuple[str, ...]
    # The IDs that it passes to `probe.field_value`, each with its NVML scope.
    field_values: Mapping[int, int] = {}
    # Returns whether what earlier samplers have just read makes this one's last result invalid.
    is_also_due: Callable[[Probe], bool] | None = None


def _within(parent: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names)


# The samplers run in this order.
SAMPLERS = {
    Group.IDENTITY: [Sampler("identity", identity.read, IDENTITY_FIELDS)],
    Group.SENSORS: [
        Sampler("memory", memory.read, ("memory",)),
        Sampler(
            "utilization", utilization.read, _within("utilization", "gpu_percent", "memory_percent")
        ),
        Sampler(
            "video",
            utilization.read_video,
            _within("utilization", "encoder_percent", "decoder_percent"),
        ),
        Sampler("power", power.read, _within("power", "draw_watts", "energy_joules")),
        Sampler(
            "power_limits",
            power.read_limits,
            _within("power", "limit_watts", "management_limit_watts"),
        ),
        Sampler(
            "thermal",
            thermal.read,
            _within("thermal", "gpu_celsius", "memory_celsius"),
            thermal.FIELD_VALUES,
        ),
        Sampler("fan", thermal.read_fan, ("thermal.fan_percent",)),
        Sampler(
            "clocks", clocks.read, _within("clocks", "sm_mhz", "memory_mhz", "throttle_reasons")
        ),
        Sampler("performance_state", clocks.read_performance_state, ("clocks.performance_state",)),
        Sampler("errors", errors.read, errors.FIELDS),
        Sampler(
            "recovery_action",
            errors.read_recovery_action,
            ("errors.recovery_action",),
            errors.FIELD_VALUES,
        ),
        Sampler("counters", counters.read, counters.FIELDS, counters.FIELD_VALUES),
        Sampler("nvlink", nvlink.read, ("nvlink",), nvlink.FIELD_VALUES),
        Sampler("nvlink_state", nvlink_state.read, ("nvlink_up_count",), nvlink_state.FIELD_VALUES),
        Sampler("fabric", fabric.read, ("fabric",)),
        Sampler("pcie", pcie.read, ("pcie",)),
        Sampler("compute_mode", compute_mode.read, ("compute_mode",)),
    ],
    Group.USAGE: [
        Sampler("mig_mode", mig.read_mode, ("mig_enabled",)),
        Sampler(
            "mig_devices", mig.read_devices, ("mig_devices",), is_also_due=mig.are_devices_needed
        ),
        Sampler("vgpu", vgpu.read, ("vgpu_licensed",)),
        Sampler(
            "processes", processes.read, ("processes",), is_also_due=processes.memory_has_changed
        ),
        Sampler("activity", activity.read, ("activity",), is_also_due=activity.has_mig_devices),
    ],
}
