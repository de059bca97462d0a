"""A lease as its holder sees it, and what both clients do to get one and keep it."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from grpc import StatusCode

from gpustat_client import _errors
from gpustat_client._errors import GpuStatsError
from gpustat_client._requests import Seconds, deadline_seconds
from gpustat_client._retry import ReconnectPolicy
from gpustat_svc.errors import Code
from gpustat_svc.v1.capacity_pb2 import Waiting
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse
from gpustat_svc.v1.snapshot_pb2 import Condition

OnWait = Callable[[Waiting], object]
OnLost = Callable[[GpuStatsError], object]

log = logging.getLogger(__name__)


@dataclass
class HeldLease:
    """The client keeps it up to date."""

    uuids: tuple[str, ...]
    """Joined with commas, a value for CUDA_VISIBLE_DEVICES."""
    attributed: bool = False
    """The owner's use counts within the lease. Otherwise it counts on top."""
    faults: tuple[Condition, ...] = ()
    """What is wrong with its devices now. A lease is never revoked for that."""
    held: bool = True
    """False while the server is out of reach, and once the lease is lost or released."""
    lost: GpuStatsError | None = None
    """Why it could not be reclaimed."""


# What the side that keeps the call open hands to the side that waits for the grant.
LeaseEvent = Waiting | HeldLease | GpuStatsError


class LeaseSession:
    """The life of one lease over any number of calls, without the calls themselves."""

    def __init__(
        self,
        request: HoldLeaseRequest,
        publish: Callable[[LeaseEvent], object],
        on_lost: OnLost | None,
    ) -> None:
        self.request = request  # For the next call.
        self._publish = publish
        self._on_lost = on_lost or _log_loss
        self._policy: ReconnectPolicy | None = None  # Until the server answers, a failure is final.
        self._lease: HeldLease | None = None

    def handle_response(self, response: HoldLeaseResponse) -> None:
        self._policy = self._policy or ReconnectPolicy(0, _log_gap)
        self._policy.succeeded()
        if response.HasField("waiting"):
            self._publish(response.waiting)
        if not response.HasField("granted"):
            return
        granted, is_first = response.granted, self._lease is None
        self.request.reclaim.CopyFrom(granted)
        self.request.reclaim.ClearField("faults")
        lease = self._lease = self._lease or HeldLease(tuple(granted.uuids))
        for fault in granted.faults:
            if all(fault.code != known.code for known in lease.faults):
                log.warning("A leased GPU has a fault, %s: %s", fault.code, fault.message)
        lease.attributed, lease.faults, lease.held = granted.attributed, (*granted.faults,), True
        if is_first:
            self._publish(lease)

    def delay_after(self, error: GpuStatsError) -> float | None:
        """How long to wait before the next call. None if there is to be none."""
        if self._lease:
            self._lease.held = False
        if self._policy:
            with suppress(GpuStatsError):
                return self._policy.delay_after(error)
        if self._lease:
            self._lease.lost = error
            self._on_lost(error)
        else:
            self._publish(error)
        return None

    def end(self) -> None:
        """There will be no more calls. If anyone still waits, the client was closed."""
        if self._lease:
            self._lease.held = False
        else:
            self._publish(GpuStatsError("The client was closed.", StatusCode.CANCELLED))


class GrantWaiter:
    """The caller's wait for the grant: how long it may last, and what each piece of news means."""

    def __init__(
        self, address: str, timeout: float, wait: bool | Seconds, on_wait: OnWait | None
    ) -> None:
        self._address = address
        self._on_wait = on_wait
        self._answer_by = time.monotonic() + timeout
        limit = math.inf if isinstance(wait, bool) or not wait else deadline_seconds(wait, "wait")
        self._grant_by = time.monotonic() + limit
        self._waiting: Waiting | None = None

    @property
    def remaining_seconds(self) -> float | None:
        deadline = self._grant_by if self._waiting else self._answer_by
        return None if deadline == math.inf else max(0, deadline - time.monotonic())

    def outcome(self, events: LeaseEvent | None) -> HeldLease | None:
        """None means no news in time, or to wait on. Raises GpuStatsError."""
        if isinstance(events, GpuStatsError):
            raise events
        if isinstance(events, Waiting):
            self._waiting = events
            if self._on_wait:
                self._on_wait(events)
            return None
        if events:
            return events
        if not self._waiting:
            raise _errors.no_answer(self._address)
        reasons = " ".join(filter(None, (verdict.message for verdict in self._waiting.verdicts)))
        message = f"There was no room in time. {reasons}"
        raise GpuStatsError(message, StatusCode.RESOURCE_EXHAUSTED, Code.NO_ROOM.value)


def _log_gap(error: GpuStatsError) -> None:
    log.warning("Reconnecting for a lease: %r", str(error))


def _log_loss(error: GpuStatsError) -> None:
    log.error("The lease is lost, and others may be given its memory: %r", str(error))
