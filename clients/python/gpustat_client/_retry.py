"""Decides whether and when to reconnect a broken stream."""

import logging
import time
from collections.abc import Callable

from grpc import StatusCode

from gpustat_client._errors import GpuStatsError
from gpustat_svc._base.backoff import Backoff

FIRST_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 1.0

OnDisconnect = Callable[[GpuStatsError], object]

# These statuses mean that the server rejects the request itself, so a retry would fail too.
_PERMANENT_STATUSES = {
    StatusCode.ABORTED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.UNIMPLEMENTED,
}

# Programs configure the logger by this name, so it does not follow the name of the module.
log = logging.getLogger("gpustat_client.retry")


class ReconnectPolicy:
    """The retry state of one stream.

    Until the first message arrives, retries stop after `timeout` seconds, because the address may
    be wrong. After that they never stop. `on_disconnect` is called once for each outage.
    """

    def __init__(self, timeout: float, on_disconnect: OnDisconnect | None) -> None:
        self._deadline: float | None = time.monotonic() + timeout
        self._on_disconnect = on_disconnect or _log_disconnect
        self._backoff = Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        self._outage_reported = False

    @property
    def remaining_seconds(self) -> float | None:
        """The time left to wait for the first message, or None once it has arrived."""
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def record_success(self) -> None:
        """Note that a message has arrived, which ends any outage."""
        self._deadline = None
        self._backoff.reset()
        self._outage_reported = False

    def delay_after(self, error: GpuStatsError) -> float:
        """Return the seconds to wait before the next attempt, or raise `error` to give up."""
        delay = self._backoff.next_with_jitter()
        if error.status in _PERMANENT_STATUSES:
            raise error
        if (remaining := self.remaining_seconds) is not None and (
            remaining < delay + FIRST_DELAY_SECONDS or error.status == StatusCode.RESOURCE_EXHAUSTED
        ):
            raise error
        if not self._outage_reported:
            self._outage_reported = True
            self._on_disconnect(error)
        return delay


def _log_disconnect(error: GpuStatsError) -> None:
    log.warning("Reconnecting a watch: %r", str(error))
