"""The interface of a source of readings.

A reading is a `Snapshot` as the driver sees the node: every GPU, under the driver's current index,
with only the health conditions that the driver reports. node/pipeline.py prepares it for callers.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from gpustat_svc.agent.driver.schedule import Fields
from gpustat_svc.v1.snapshot_pb2 import Snapshot


class LogLine(NamedTuple):
    """Identifies a line of the kernel log, so that a later server can resume after it."""

    sequence: int  # The kernel's number for it within one boot, or -1 if it has none.
    # The line, with the sequence number or file offset that makes it unique. A line from a FIFO
    # may have neither, and could then be mistaken for an earlier one, so its text is left empty.
    text: str
    is_backlog: bool  # It was already there when the log was opened.


class DriverEvent(NamedTuple):
    """An XID, or the driver's notice that a GPU has become unavailable."""

    device: str  # NVML gives the GPU's UUID, and the kernel log its PCI address.
    xid: int | None  # None for the notice.
    time_ns: int
    at: float  # The same moment on the monotonic clock.
    log_line: LogLine | None = None


class SamplerTotals(NamedTuple):
    """What a sampler has done on all GPUs together."""

    runs: int = 0
    seconds: float = 0.0
    failures: int = 0


class SourceCallbacks(NamedTuple):
    """What a source calls when something happens between two readings."""

    on_event: Callable[[DriverEvent], None] = lambda _event: None
    # The latest reading is out of date, as when the source has failed or recovered.
    on_change: Callable[[], None] = lambda: None


class Source(Protocol):
    """Something that takes readings of the node's GPUs."""

    @property
    def sampler_totals(self) -> Mapping[str, SamplerTotals]:
        """The totals since the server started, by the name of each sampler."""

    async def run(self) -> None:
        """Keep the source working until cancelled, and then release everything that it holds."""

    async def read(self, fields: Fields) -> Snapshot:
        """Return a reading in which at least these fields are new. Calls must not overlap.

        A failure is the reading's `error` field.
        """
