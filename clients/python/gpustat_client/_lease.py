"""The state of a lease, shared by both clients. This module makes no gRPC calls.

A background thread or task keeps the HoldLease call open, and passes each response and error to a
`LeaseSession`. The session puts events on a queue. The caller passes those events to a
`GrantWaiter` until it has accepted a grant.
"""

import logging
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from grpc import StatusCode

from gpustat_client import _lease_token
from gpustat_client._errors import GpuStatsError, NoRoomError, UnavailableError, timed_out
from gpustat_client._held_lease import HeldLease
from gpustat_client._requests import Seconds, timeout_seconds
from gpustat_client._retry import ReconnectPolicy
from gpustat_svc._base.errors import Code
from gpustat_svc._base.threads import JobThread
from gpustat_svc.v1.capacity_pb2 import Lease, Waiting
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse

OnWait = Callable[[Waiting], object]
OnLost = Callable[[GpuStatsError], object]

# While a client is stopped, the server may drop it, or restart and end its grace period. So a grant
# that is read later than this after its call began may have lapsed, and a new call must confirm it.
TRUST_GRANT_FOR_SECONDS = 1.0
# Log handlers run on a thread of their own, and the lease waits at most this long for them.
LOG_TIMEOUT_SECONDS = 0.1
# An overrun's message changes as it grows. Warnings that differ only in such sizes are the same.
_SIZE = re.compile(r"[0-9][0-9.,]* ?(?:[KMGT]i?B|B\b|bytes?)")

# Programs configure the logger by this name, so it does not follow the name of the module.
log = logging.getLogger("gpustat_client.lease")

# A new position in the queue, the grant, or the error that ends the wait.
LeaseEvent = Waiting | HeldLease | GpuStatsError


@dataclass
class LeaseSession:
    """The state of one lease across all the HoldLease calls that request or reclaim it.

    A new lease is requested without its linger, which a reclaim adds just before the caller gets
    it. So a grant to a caller that has died or given up does not linger.
    """

    request: HoldLeaseRequest  # The request for the next call.
    publish: Callable[[LeaseEvent], object]
    on_lost: OnLost | None
    lease_class: type[HeldLease] = HeldLease
    reclaim_timeout: float = 0.0  # How long the reclaim of a token waits for an absent server.
    last_error: GpuStatsError | None = None  # It is set only until the server answers again.
    _policy: ReconnectPolicy | None = None  # There are no retries before the first response.
    _lease: HeldLease | None = None
    _is_accepted: bool = False  # The caller has gone on with `_lease`.
    _lock: threading.Lock = field(default_factory=threading.Lock)  # It guards those two fields.
    _call_time: float = 0.0  # This is wall time, because that also passes while a laptop sleeps.
    _doubt_count: int = 0  # How often a grant has been doubted since the last wait in the queue.
    _logged_xids: set[int] = field(default_factory=set)
    _logged_warnings: set[tuple[str, str]] = field(default_factory=set)
    _log_thread: JobThread = field(default_factory=lambda: JobThread("gpustat-lease-log"))

    def __post_init__(self) -> None:
        self._is_from_token = self.request.take_over
        self._linger_ns = self.request.linger.ToNanoseconds()
        if not self._is_from_token:
            self.request.ClearField("linger")

    @property
    def is_lost(self) -> bool:
        return bool(self._lease and self._lease.lost)

    def next_request(self) -> HoldLeaseRequest:
        """Return the request for a call that begins now."""
        self._call_time = time.time()
        # Only work that is already running may take memory back in a server's grace period.
        self.request.only_if_held = self.request.HasField("reclaim") and self._is_new
        return self.request

    def release_request(self) -> HoldLeaseRequest:
        """Return a request for this generation of the lease, whose cancellation releases it."""
        request = HoldLeaseRequest()
        request.CopyFrom(self.request)
        request.ClearField("linger")
        request.only_if_held = True
        return request

    def needs_release(self, *, is_wanted: bool) -> bool:
        """Return whether the lease would linger, but must not.

        Call this after the last call has ended. `is_wanted` says that the caller released it.
        """
        return self.request.HasField("linger") and not self.is_lost and (is_wanted or self._is_new)

    def handle_response(self, response: HoldLeaseResponse) -> bool:
        """Apply a response from the server, and publish it if the caller is still waiting.

        False means that a new call must take this one's place, before this one is cancelled.
        """
        self._policy = self._policy or ReconnectPolicy(0, self._log_disconnect)
        self._policy.record_success()
        self.last_error = None
        if response.HasField("waiting"):
            self._doubt_count = 0
            self.publish(response.waiting)
        elif response.HasField("granted"):
            # From now on, a new call reclaims the same devices instead of joining the queue.
            # With the generation, it cannot take the lease back from whoever has taken it over.
            grant, self.request.take_over = response.granted, False
            self.request.reclaim.CopyFrom(
                Lease(id=grant.id, uuids=grant.uuids, generation=grant.generation)
            )
            # The limit grows, because a server that is always this slow could never confirm.
            limit = TRUST_GRANT_FOR_SECONDS * max(1, self._doubt_count)
            if not self._lease and self._is_new and abs(time.time() - self._call_time) > limit:
                self._doubt_count += 1
                return False
            if self._linger_ns and not self.request.HasField("linger"):
                self.request.linger.FromNanoseconds(self._linger_ns)
                return False
            self._handle_grant(grant)
        return True

    def accept(self, lease: HeldLease) -> bool:
        """Return whether a grant from the queue of events is still in force, and if so, use it."""
        with self._lock:
            self._is_accepted = lease is self._lease
            return self._is_accepted

    def handle_error(self, error: GpuStatsError) -> float | None:
        """Return the seconds to wait before calling again, or None if the error is final.

        After a final error, call `report_loss`.
        """
        if self._is_from_token and not self._is_accepted and not self.last_error:
            self._policy = ReconnectPolicy(self.reclaim_timeout, self._log_disconnect)
        self.last_error = error
        with self._lock:
            if self._lease and self._is_accepted:
                self._lease.held = False
            else:
                self._lease = None
        if self._is_new and error.code == Code.LEASE_LOST:  # Nothing has run yet, so ask anew.
            self.request.ClearField("reclaim")
            self.request.ClearField("linger")
            self.last_error = None
            return 0
        if self._policy:
            with suppress(GpuStatsError):
                return self._policy.delay_after(error)
        if self._lease:
            self._lease.lost = error
        else:
            self.publish(error)
        return None

    def handle_end(self) -> None:
        """Mark the lease as no longer held, or wake a caller who is still waiting for the grant."""
        with self._lock:
            if self._lease and self._is_accepted:
                self._lease.held = False
            else:
                self._lease = None
                self.publish(GpuStatsError("The client was closed.", StatusCode.CANCELLED))

    def report_loss(self) -> None:
        """Call `on_lost`, if a lease that the caller had accepted is lost."""
        if self._lease and self._lease.lost:
            (self.on_lost or self._log_loss)(self._lease.lost)

    def report_failed_release(self, error: GpuStatsError) -> None:
        message = "The lease could not be released, so it may linger for %g s: %r"
        self._log(logging.WARNING, message, self._linger_ns / 1e9, str(error))

    def close(self) -> None:
        """Let the log's thread exit. Nothing may be reported after this."""
        self._log_thread.close()

    @property
    def _is_new(self) -> bool:
        """Whether no caller has had this lease yet, so that no work can be running under it."""
        return not self._is_accepted and not self._is_from_token

    def _handle_grant(self, grant: Lease) -> None:
        is_first_grant = self._lease is None
        lease = self._lease = self._lease or self.lease_class(
            tuple(grant.uuids), token=_lease_token.encode(self.request)
        )
        for fault in grant.faults:
            if all(fault.code != known.code for known in lease.faults):
                self._log(
                    logging.WARNING, "A leased GPU has a fault, %s: %s", fault.code, fault.message
                )
        for xid in grant.xids:
            is_fault = any(fault.code == f"XID_{xid.code}" for fault in grant.faults)
            if not is_fault and xid.code not in self._logged_xids:
                self._logged_xids.add(xid.code)
                self._log(logging.WARNING, "A leased GPU had XID %d: %s.", xid.code, xid.message)
        for warning in grant.warnings:
            if (key := (warning.code, _SIZE.sub("", warning.message))) not in self._logged_warnings:
                self._logged_warnings.add(key)
                self._log(logging.WARNING, "%s", warning.message)
        lease.warnings, lease.xids = tuple(grant.warnings), tuple(grant.xids)
        lease.attributed, lease.faults, lease.held = grant.attributed, tuple(grant.faults), True
        if is_first_grant:
            self.publish(lease)

    def _log_disconnect(self, error: GpuStatsError) -> None:
        self._log(logging.WARNING, "Reconnecting a lease: %r", str(error))

    def _log_loss(self, error: GpuStatsError) -> None:
        message = "The lease is lost, so its memory may be granted to others: %r"
        self._log(logging.ERROR, message, str(error))

    def _log(self, level: int, message: str, *values: object) -> None:
        """Log a record, without letting a handler that blocks keep the lease from a reclaim."""
        self._log_thread.submit(lambda: log.log(level, message, *values)).wait(LOG_TIMEOUT_SECONDS)


class GrantWaiter:
    """The caller's wait for a grant, with its two deadlines.

    `timeout` limits the wait for the server's first answer, and `wait` the time in the queue.
    """

    def __init__(
        self, address: str, timeout: float, wait: bool | Seconds, on_wait: OnWait | None
    ) -> None:
        self._address = address
        self._timeout = timeout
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

    def handle(self, event: LeaseEvent, session: LeaseSession) -> HeldLease | None:
        """Return the lease if the event is the grant, or None if the caller should keep waiting.

        An event that is an error is raised.
        """
        if isinstance(event, GpuStatsError):
            raise event
        if isinstance(event, HeldLease):
            return event if session.accept(event) else None
        self._waiting = event
        if not event.position:  # A take-over waits out the grace period, but little else.
            is_in_grace = any(verdict.code == Code.RECOVERING for verdict in event.verdicts)
            deadline = min(self._grant_deadline, time.monotonic() + self._timeout)
            self._grant_deadline = math.inf if is_in_grace else deadline
        if self._on_wait:
            self._on_wait(event)
        return None

    def timeout_error(self, session: LeaseSession) -> GpuStatsError:
        """Return the error for a wait in which no event came within `remaining_seconds`."""
        if error := session.last_error:  # The reasons for the wait are out of date.
            return error
        if not self._waiting:
            return timed_out(self._address)
        reasons = " ".join(verdict.message for verdict in self._waiting.verdicts if verdict.message)
        if not self._waiting.position:
            code = next((verdict.code for verdict in self._waiting.verdicts), None)
            return UnavailableError(reasons, StatusCode.UNAVAILABLE, code)
        message = f"The lease was not granted in time. {reasons}"
        return NoRoomError(message, StatusCode.RESOURCE_EXHAUSTED, Code.NO_ROOM.value)
