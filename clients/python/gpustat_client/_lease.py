"""The state of a lease, shared by both clients. This module makes no gRPC calls.

A background thread or task keeps the HoldLease call open, and passes each response and error to a
`LeaseSession`. The session puts events on a queue. The caller of `lease()` passes those events to a
`GrantWaiter` until the lease is granted.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from grpc import StatusCode

from gpustat_client._errors import GpuStatsError, timed_out
from gpustat_client._requests import Seconds, timeout_seconds
from gpustat_client._retry import ReconnectPolicy
from gpustat_svc.errors import Code
from gpustat_svc.v1.capacity_pb2 import Lease, Waiting
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Condition

OnWait = Callable[[Waiting], object]
OnLost = Callable[[GpuStatsError], object]

# Programs configure the logger by this name, so it does not follow the name of the module.
log = logging.getLogger("gpustat_client.lease")


@dataclass
class HeldLease:
    """A granted lease, as yielded by `Client.lease` and `AsyncClient.lease`.

    The client updates the attributes in the background while the `with` block runs.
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


# A new position in the queue, the grant, or the error that ends the wait.
LeaseEvent = Waiting | HeldLease | GpuStatsError


@dataclass
class LeaseSession:
    """The state of one lease across all the HoldLease calls that request or reclaim it."""

    request: HoldLeaseRequest  # The request for the next call.
    publish: Callable[[LeaseEvent], object]
    on_lost: OnLost | None
    _policy: ReconnectPolicy | None = None  # There are no retries before the first response.
    _lease: HeldLease | None = None
    _logged_xids: set[int] = field(default_factory=set)

    def handle_response(self, response: HoldLeaseResponse) -> None:
        """Apply a response from the server, and publish it if the caller is still waiting."""
        self._policy = self._policy or ReconnectPolicy(0, _log_disconnect)
        self._policy.record_success()
        if response.HasField("waiting"):
            self.publish(response.waiting)
        elif response.HasField("granted"):
            self._handle_grant(response.granted)

    def handle_error(self, error: GpuStatsError) -> float | None:
        """Return the seconds to wait before calling again, or None if the error is final."""
        if self._lease:
            self._lease.held = False
        if self._policy:
            with suppress(GpuStatsError):
                return self._policy.delay_after(error)
        if self._lease:
            self._lease.lost = error
            (self.on_lost or _log_loss)(error)
        else:
            self.publish(error)
        return None

    def close(self) -> None:
        """Mark the lease as released, or wake a caller who is still waiting for the grant."""
        if self._lease:
            self._lease.held = False
        else:
            self.publish(GpuStatsError("The client was closed.", StatusCode.CANCELLED))

    def _handle_grant(self, grant: Lease) -> None:
        # From now on, a new call reclaims the same devices instead of joining the queue.
        self.request.reclaim.CopyFrom(grant)
        self.request.reclaim.ClearField("faults")
        self.request.reclaim.ClearField("xids")
        is_first_grant = self._lease is None
        lease = self._lease = self._lease or HeldLease(tuple(grant.uuids))
        for fault in grant.faults:
            if all(fault.code != known.code for known in lease.faults):
                log.warning("A leased GPU has a fault, %s: %s", fault.code, fault.message)
        for xid in grant.xids:
            is_fault = any(fault.code == f"XID_{xid.code}" for fault in grant.faults)
            if not is_fault and xid.code not in self._logged_xids:
                self._logged_xids.add(xid.code)
                log.warning("A leased GPU had XID %d: %s.", xid.code, xid.message)
        lease.attributed, lease.faults, lease.held = grant.attributed, tuple(grant.faults), True
        if is_first_grant:
            self.publish(lease)


class GrantWaiter:
    """The caller's wait for a grant, with its two deadlines.

    `timeout` limits the wait for the server's first answer, and `wait` the time in the queue.
    """

    def __init__(
        self, address: str, timeout: float, wait: bool | Seconds, on_wait: OnWait | None
    ) -> None:
        self._address = address
        self._on_wait = on_wait
        self._answer_deadline = time.monotonic() + timeout
        # `wait=False` needs no deadline, because the server then answers with a grant or an error.
        limit = math.inf if isinstance(wait, bool) or not wait else timeout_seconds(wait, "wait")
        self._grant_deadline = time.monotonic() + limit
        self._waiting: Waiting | None = None

    @property
    def remaining_seconds(self) -> float | None:
        """The time left to wait for the next event, or None if there is no limit."""
        deadline = self._grant_deadline if self._waiting else self._answer_deadline
        return None if deadline == math.inf else max(0, deadline - time.monotonic())

    def handle(self, event: LeaseEvent) -> HeldLease | None:
        """Return the lease if the event is the grant, or None if the caller should keep waiting.

        An event that is an error is raised.
        """
        if isinstance(event, GpuStatsError):
            raise event
        if isinstance(event, HeldLease):
            return event
        self._waiting = event
        if self._on_wait:
            self._on_wait(event)
        return None

    def timeout_error(self) -> GpuStatsError:
        """Return the error for a wait in which no event came within `remaining_seconds`."""
        if not self._waiting:
            return timed_out(self._address)
        reasons = " ".join(verdict.message for verdict in self._waiting.verdicts if verdict.message)
        message = f"The lease was not granted in time. {reasons}"
        return GpuStatsError(message, StatusCode.RESOURCE_EXHAUSTED, Code.NO_ROOM.value)


def _log_disconnect(error: GpuStatsError) -> None:
    log.warning("Reconnecting a lease: %r", str(error))


def _log_loss(error: GpuStatsError) -> None:
    log.error("The lease is lost, so its memory may be granted to others: %r", str(error))
