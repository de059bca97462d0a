"""The settings of a node."""

from dataclasses import dataclass
from pathlib import Path

from gpustat_svc.agent.driver.simulated import DEMO, SimulatedLayout
from gpustat_svc.agent.health.xids import FATAL_XIDS
from gpustat_svc.model.visibility import Rule

# These bounds apply to --interval and to the interval of a stream.
MIN_INTERVAL_SECONDS = 0.1
MAX_INTERVAL_SECONDS = 3600.0


@dataclass(frozen=True)
class NodeSettings:
    """The options of `serve` that concern the node, with their defaults. Times are in seconds."""

    interval: float = 1.0
    simulate: bool = False
    simulated_layout: SimulatedLayout = DEMO  # Only `gpustat_svc.testing` has another.
    disable_sampler: tuple[str, ...] = ()
    pause_file: Path | None = None
    visibility_rule: Rule = "lenient"
    host_root: Path | None = None  # None means `/`, which in a container is not the host's root.
    cdi_spec_dir: tuple[Path, ...] = ()
    kubelet_socket: Path | None = None
    device_plugin_config: Path | None = None
    device_plugin_config_key: str | None = None
    ignore_pod: tuple[str, ...] = ()
    node_labels: Path | None = None
    lease_grace: float = 3.0
    idle_memory: int | None = None  # In bytes. None chooses a default for each GPU.
    idle_warning: float = 3600.0  # Zero turns it off.
    fatal_xids: tuple[int, ...] = FATAL_XIDS
    expect_gpus: int | None = None
    max_streams: int = 4096
    dcgm_host_label: str = "Hostname"
    state_dir: Path | None = None  # None keeps faults and events only in memory.
    kernel_log: Path | None = None
    # This is for `doctor`, which must neither change the state nor take lines out of a FIFO.
    read_only: bool = False
