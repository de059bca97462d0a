"""What verdicts.py is given, what it remembers between two calls, and what it returns.

Times in `*_at` are monotonic, and those in `*_ns` are Unix times.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpustat_svc.agent.driver.source import DriverEvent
from gpustat_svc.agent.health import fabric
from gpustat_svc.agent.health.allocation import Allocation
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.store.records import Fault, Records
from gpustat_svc.v1.snapshot_pb2 import Condition, Gpu, Health, Xid

RECENT_XID_COUNT = 8


class Policy(NamedTuple):
    """What stays the same for as long as a server runs."""

    hostname: str
    boot_id: str  # Empty where it does not show the host's reboots.
    fatal_xids: Collection[int]
    goes_by_words: bool  # An XID is also fatal if its line in the kernel log says so.
    expect_gpus: int | None = None


@dataclass
class NodeReading:
    """What a reading shows of the whole node, hidden GPUs included."""

    gpus: Sequence[Gpu]  # All that this server has seen.
    listed_count: int  # How many NVML lists now.
    outage: str
    freshness: Freshness

    @cached_property
    def most_links(self) -> dict[str, int]:
        """The most NVLinks that any GPU of each model has up, among those that use NVSwitches."""
        on_board = (gpu for gpu in self.gpus if fabric.is_on_switch_board(gpu))
        return dict(sorted((gpu.name, gpu.nvlink_up_count) for gpu in on_board))


class Evidence(NamedTuple):
    """All that a verdict rests on, besides the history."""

    at: float
    time_ns: int
    gpus: Sequence[Gpu]  # Those to judge.
    reading: NodeReading
    is_new_reading: bool
    events: Mapping[str, Sequence[DriverEvent]]  # New ones by UUID, and the node's under "".
    records: Records
    loaded_at: float  # When `records` last came from the disk.
    faults_unknown: Condition | None  # Why some faults may not be known yet.
    has_log: bool
    allocation: Allocation


@dataclass
class Heard:
    """The last time that an XID was counted, by which later reports are known to be repeats."""

    event: DriverEvent
    sources: set[bool]  # Whether NVML (False) and the kernel log (True) have each reported it.


@dataclass
class Degradation:
    """An XID that is neither fatal nor harmless."""

    first: DriverEvent
    begins_at: float
    ends_at: float


@dataclass
class ResetWatch:
    """The evidence so far that a GPU has been reset since a stored fault."""

    fault: Fault  # As this server last saw or wrote it.
    since_at: float  # Earlier samples say nothing about it.
    low_count: int = 0  # The energy samples in a row that were below the fault's.


@dataclass
class GpuHistory:
    """What is remembered of one GPU, besides its stored faults."""

    is_new: bool = True  # Its stored faults have not been seen yet.
    was_read: bool = False
    conditions: dict[str, Condition] = field(default_factory=dict)  # Those that readings show.
    recent_xids: deque[Xid] = field(default_factory=lambda: deque(maxlen=RECENT_XID_COUNT))
    heard: dict[object, Heard] = field(default_factory=dict)  # By XID.
    worded_at: dict[int, float] = field(default_factory=dict)  # When a line last told its severity.
    degradations: dict[int, Degradation] = field(default_factory=dict)  # By XID.
    context_timeout: DriverEvent | None = None  # An XID 109 that may yet turn out to be fatal.
    watches: dict[str, ResetWatch] = field(default_factory=dict)  # By the fault's code.
    energy: tuple[float, float | None] = (-math.inf, None)  # The last sample's time and joules.
    energy_fell_at: float = -math.inf
    is_mig: bool = False
    is_after_outage: bool = False  # The driver could not be read at the last reading.
    link_count: int | None = None  # The NVLinks that were last accepted as all that it has up.
    links_low_at: float | None = None  # The start of the reading that first showed too few.
    # While it has fewer links up than the other GPUs, their number and when that was first seen.
    fewer_links: tuple[int, int] | None = None


@dataclass
class NodeHistory:
    """What is remembered of the node and all its GPUs."""

    # The key is the UUID, or the index of a GPU whose UUID has never been read.
    gpus: defaultdict[str | int, GpuHistory] = field(
        default_factory=lambda: defaultdict(GpuHistory)
    )
    conditions: dict[str, Condition] = field(default_factory=dict)
    heard: dict[object, Heard] = field(default_factory=dict)  # By an SXid and its switch.
    found_addresses: set[str] = field(default_factory=set)  # Where it has ended GPU_MISSING.
    stalled_at: float | None = None  # When the outage NVML_UNRESPONSIVE began.


class News(NamedTuple):
    """An event with its words and remedy."""

    gpu: Gpu | None  # None for an event of the node.
    event: DriverEvent
    words: Condition
    is_fatal: bool


@dataclass
class HealthVerdict:
    """The health of each GPU and of the node, and what is to be stored or reported."""

    health: list[Health] = field(default_factory=list)  # In the order of `Evidence.gpus`.
    node_conditions: list[Condition] = field(default_factory=list)
    # Each fault that has begun, changed or ended, as it was and as it is.
    changes: list[tuple[Fault | None, Fault | None]] = field(default_factory=list)
    endings: list[tuple[Gpu, str]] = field(default_factory=list)  # Why a fault has ended.
    news: list[News] = field(default_factory=list)
    repeats: list[News] = field(default_factory=list)  # The kernel log's lines that are no news.
    has_log: bool = False  # The kernel log is read, so a line may follow what NVML has reported.
    changes_at: float = math.inf  # When time alone will next change this verdict.
