"""The code of the samplers in driver/table.py. Importing these modules registers them."""

from gpustat_svc.agent.driver.worker.samplers import (
    activity,
    errors,
    identity,
    links,
    memory,
    processes,
    sensors,
    topology,
    unified_memory,
)

__all__ = [
    "activity",
    "errors",
    "identity",
    "links",
    "memory",
    "processes",
    "sensors",
    "topology",
    "unified_memory",
]
