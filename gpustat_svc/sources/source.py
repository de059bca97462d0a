"""The interface of a source of readings.

A reading is a `Snapshot` as the driver sees the node: every GPU, under the driver's current index,
with only the health conditions that the driver reports. node/pipeline.py prepares it for callers.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpustat_svc.v1.snapshot_pb2 import Snapshot, Xid


class SourceCallbacks(NamedTuple):
    """What a source calls when something happens between two readings."""

    # The driver reported an XID on the GPU with this UUID.
    on_xid: Callable[[str, Xid], None] = lambda _uuid, _xid: None
    # The source failed or recovered, so the latest reading is out of date.
    on_change: Callable[[], None] = lambda: None


class Source(Protocol):
    """Something that takes readings of the node's GPUs."""

    async def run(self) -> None:
        """Keep the source working until cancelled, and then release everything that it holds."""

    async def read(self) -> Snapshot:
        """Return a new reading. A failure is its `error` field. Calls must not overlap."""
