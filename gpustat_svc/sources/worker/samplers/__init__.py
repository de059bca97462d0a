"""The table of samplers. Each module of this package reads one subject from NVML.

To add a reading, see CONTRIBUTING.md.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from gpustat_svc.model.devices import IDENTITY_FIELDS
from gpustat_svc.sources.worker.probe import Probe
from gpustat_svc.sources.worker.samplers import (
    clocks,
    compute_mode,
    errors,
    fabric,
    identity,
    memory,
    mig,
    nvlink,
    nvlink_state,
    power,
    processes,
    thermal,
    utilization,
    vgpu,
)


class Group(Enum):
    """A stage in the read of a GPU."""

    IDENTITY = auto()
    # If every sampler of this group fails, the GPU as a whole is reported as unreachable.
    SENSORS = auto()
    USAGE = auto()


class Sampler(NamedTuple):
    """Reads one subject into `probe.gpu`."""

    # Returns True if what it read cannot change. It then runs no more for this GPU.
    read: Callable[[Probe], bool | None]
    # The fields of `Gpu` that it fills.
    fields: tuple[str, ...]
    # The IDs that it passes to `probe.field_value`, each with its NVML scope.
    field_values: Mapping[int, int] = {}


# The samplers run in this order.
SAMPLERS = {
    Group.IDENTITY: [Sampler(identity.read, IDENTITY_FIELDS)],
    Group.SENSORS: [
        Sampler(memory.read, ("memory",)),
        Sampler(utilization.read, ("utilization",)),
        Sampler(power.read, ("power",)),
        Sampler(thermal.read, ("thermal",), thermal.FIELD_VALUES),
        Sampler(clocks.read, ("clocks",)),
        Sampler(errors.read, ("errors",), errors.FIELD_VALUES),
        Sampler(nvlink.read, ("nvlink",), nvlink.FIELD_VALUES),
        Sampler(nvlink_state.read, ("nvlink_up_count",), nvlink_state.FIELD_VALUES),
        Sampler(fabric.read, ("fabric",)),
        Sampler(compute_mode.read, ("compute_mode",)),
    ],
    Group.USAGE: [
        Sampler(mig.read, ("mig_enabled", "mig_devices")),
        Sampler(vgpu.read, ("vgpu_licensed",)),
        Sampler(processes.read, ("processes",)),
    ],
}

FIELD_SCOPES = {
    field_id: scope
    for group in SAMPLERS.values()
    for sampler in group
    for field_id, scope in sampler.field_values.items()
}
