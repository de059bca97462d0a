"""The interface of a source of readings."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

SampleTimes = Mapping[str, float]  # When each sampler last ran on a GPU, by the sampler's name.


class Plan(NamedTuple):
    """What one reading is to sample. It also samples whatever a GPU still lacks."""

    started_at: float
    # Each of these samplers runs on every GPU where its sample is older than this time.
    required: Mapping[str, float] = {}
    # These samplers run on single GPUs, by UUID.
    required_on: Mapping[str, Set[str]] = {}
    # These are like `required`, but what does not fit in `spare_seconds` is left to a later poll.
    optional: Mapping[str, float] = {}
    spare_seconds: float = 0
    # Returns whether a caller is waiting for another reading, to which this one should give way.
    should_yield: Callable[[], bool] = lambda: False
    is_hurried: bool = False  # A fast stream depends on it, so it cannot wait for a slow GPU.


class Reading(NamedTuple):
    """The node as the driver sees it. agent/pipeline.py prepares it for callers."""

    header: Snapshot  # The driver's versions, or the outage in `error`.
    # Every GPU, under NVML's current index, with only the conditions that the driver reports.
    gpus: Sequence[Gpu] = ()
    sample_times: Mapping[str, SampleTimes] = {}  # By the UUID of each GPU that was read.
    has_late_call: bool = False  # The call has not returned, and another GPU has overtaken it.
    is_routine: bool = False  # Nothing but gauges has changed since the reading before.


class LogLine(NamedTuple):
    """Identifies a line of the kernel log, so that a later server can resume after it."""

    sequence: int  # The kernel's number for it within one boot, or -1 if it has none.
    # The line, with the sequence number or file offset that makes it unique. A line from a FIFO
    # may have neither, and could then be mistaken for an earlier one, so its text is left empty.
    text: str
    is_backlog: bool  # It was already there when the log was opened.
    rotated_ns: int = 0  # If it is from a rotated file, this is when that was last written.


class DriverEventKind(Enum):
    """What an event reports. NVML gives only the first kind, and the kernel log all of them."""

    XID = auto()  # Without a number, this is NVML's notice that the GPU has become unavailable.
    SXID = auto()  # An error of an NVSwitch.
    GPU_FAILED = auto()  # The driver could not start a GPU, or has lost it.
    BOOT = auto()  # The first line of a boot, in a file that outlasts reboots.
    NOT_UNDERSTOOD = auto()  # A line that seems to report an XID.


class DriverEvent(NamedTuple):
    """Something that the driver reports once, and that no sample may show."""

    device: str  # NVML gives the GPU's UUID, and the kernel log a PCI address.
    xid: int | None
    time_ns: int
    at: float  # The same moment on the monotonic clock.
    log_line: LogLine | None = None
    kind: DriverEventKind = DriverEventKind.XID
    is_fatal: bool | None = None  # What the words of its line say, if they say anything.

    @property
    def is_backlog(self) -> bool:
        return bool(self.log_line and self.log_line.is_backlog)


class SourceCallbacks(NamedTuple):
    """What a source calls when something happens between two readings."""

    on_event: Callable[[DriverEvent], None] = lambda _event: None
    # The latest reading is out of date, as when the source has failed or recovered.
    on_change: Callable[[], None] = lambda: None


class Source(Protocol):
    """Something that takes readings of the node's GPUs."""

    @property
    def sampler_totals(self) -> Mapping[str, Sequence[float]]:
        """The runs, seconds and failures of each sampler since the server started."""

    def sampler_costs(self) -> Mapping[str, float]:
        """Return the seconds that each sampler now takes to run once on every GPU."""

    def findings(self, visible: Sequence[Gpu]) -> Iterable[Finding]:
        """Return what an operator should know about how these GPUs are read."""

    async def run(self) -> None:
        """Keep the source working until cancelled, and then release everything that it holds."""

    async def read(self, plan: Plan) -> Reading | None:
        """Return a reading, or None if it gave way to another. Calls must not overlap."""
