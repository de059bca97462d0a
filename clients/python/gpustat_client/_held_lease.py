"""The object that stands for a granted lease, and the table that ties it to its keeper."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpustat_client._errors import GpuStatsError
from gpustat_svc.v1.snapshot_pb2 import Condition, Xid

if TYPE_CHECKING:
    from gpustat_client._lease_calls import LeaseKeeper

# The keeper of each lease that has not ended, by its key. This keeps a lease held when its caller
# drops it, and lets a `HeldLease` be plain data.
KEEPERS: dict[str, "LeaseKeeper"] = {}


@dataclass
class HeldLease:
    """A granted lease, as `lease` yields it, and as `acquire` and `reclaim` return it.

    The client updates the attributes in the background, but not those of a copy.
    """

    uuids: tuple[str, ...]
    """The UUIDs of the leased devices. Join them with commas for CUDA_VISIBLE_DEVICES."""
    attributed: bool = False
    """Whether the owner's memory use counts within the lease, and not in addition to it."""
    faults: tuple[Condition, ...] = ()
    """The current faults of the leased devices. The server never revokes a lease for a fault."""
    held: bool = True
    """Whether the lease is in force: False while reconnecting, and once lost or released."""
    lost: GpuStatsError | None = None
    """The error that ended the lease, if it could not be reclaimed after a disconnection."""
    warnings: tuple[Condition, ...] = ()
    """The overruns and intruders on the leased devices now: LEASE_OVERRUN and LEASE_INTRUDED."""
    xids: tuple[Xid, ...] = ()
    """The recent XIDs of the leased GPUs since the grant, an application's own included."""
    token: str = field(default="", repr=False)
    """The text that `reclaim` takes. It is a secret, because it lets anyone take the lease over."""

    _keeper_key = ""  # Without an annotation, this is no field of the dataclass.

    def release(self) -> None:
        """End the lease now, even if it has a linger. Any thread may call this, at any time.

        It does nothing once the lease has ended or was taken over, once its client is closed, or
        in another process.
        """
        if (ended := self._begin_release()) and not sys.is_finalizing():
            ended.result()

    def _begin_release(self) -> Future[None] | None:
        self.held = False
        if not (keeper := keeper_of(self)):
            return None
        keeper.release()
        return keeper.ended


class AsyncHeldLease(HeldLease):
    """The `HeldLease` of an `AsyncClient`."""

    def release(self) -> Awaitable[None]:  # type: ignore[override]
        """Begin to end the lease, as `HeldLease.release` does. Await the result to see it ended."""
        return Ending(self._begin_release())


class Ending:
    """Waits for the end of a lease. Unlike a coroutine, it need not be awaited."""

    def __init__(self, ended: Future[None] | None) -> None:
        self._ended = ended

    def __await__(self) -> Generator[Any, None, None]:
        if self._ended:
            yield from asyncio.wrap_future(self._ended).__await__()


def keeper_of(lease: HeldLease) -> "LeaseKeeper | None":
    """Return the keeper of a lease, or None if it has ended or belongs to another process."""
    keeper = KEEPERS.get(lease._keeper_key)
    return keeper if keeper and keeper.pid == os.getpid() else None  # A fork inherits the table.
