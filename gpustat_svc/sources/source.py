"""What every source of readings promises.

A reading is a `Snapshot` as the driver sees the node: every GPU, under the driver's index of the
moment, with only the health conditions that the driver reports. Telemetry makes it fit to serve.
"""

from typing import Protocol

from gpustat_svc.v1.snapshot_pb2 import (
    Snapshot,
    Xid,
)


class Listener(Protocol):
    """Hears what happens between reads."""

    def on_xid(self, uuid: str, xid: Xid) -> None:
        """The driver reported an XID on this GPU."""

    def on_change(self) -> None:
        """The source failed or came back, so the latest reading no longer holds."""


class Source(Protocol):
    async def run(self, listener: Listener) -> None:
        """Keep the source alive until cancelled, then let go of all that it holds."""

    async def read(self) -> Snapshot:
        """Take a reading, one at a time. A failure is its `error`, never an exception."""
