"""When a broken stream is opened again."""

import logging
import time
from collections.abc import Callable

from grpc import StatusCode

from gpustat_client._errors import GpuStatsError
from gpustat_svc.common.backoff import Backoff

FIRST_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 1.0

OnDisconnect = Callable[[GpuStatsError], object]

_FINAL = {
    StatusCode.ABORTED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.UNIMPLEMENTED,
}

log = logging.getLogger(__name__)


class ReconnectPolicy:
    """Until the first snapshot, tries for `timeout`: the address may be wrong. Then for ever."""

    def __init__(self, timeout: float, on_disconnect: OnDisconnect | None) -> None:
        self._deadline: float | None = time.monotonic() + timeout
        self._on_disconnect = on_disconnect or _log_disconnect
        self._backoff = Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        self._reported = False

    @property
    def remaining_seconds(self) -> float | None:
        """How much longer to wait for the first snapshot. None once it has come."""
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def succeeded(self) -> None:
        self._deadline = None
        self._backoff.reset()
        self._reported = False

    def delay_after(self, error: GpuStatsError) -> float:
        """How long to wait before the next try. Raises the error if there is to be none."""
        delay = self._backoff.next_with_jitter()
        if error.status in _FINAL:
            raise error
        if (remaining_seconds := self.remaining_seconds) is not None and (
            remaining_seconds < delay + FIRST_DELAY_SECONDS
            or error.status == StatusCode.RESOURCE_EXHAUSTED
        ):
            raise error
        if not self._reported:
            self._reported = True
            self._on_disconnect(error)
        return delay


def _log_disconnect(error: GpuStatsError) -> None:
    log.warning("Reconnecting a watch: %r", str(error))
