"""Repeats one kind of write to a node until the API server takes it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from gpustat_svc._base.backoff import Backoff
from gpustat_svc.cluster.kube.api import ApiError

FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 10.0

log = logging.getLogger(__name__)


class RetriedWrite:
    """One kind of write, which backs off after each failure and then calls `wake`."""

    def __init__(
        self, write: Callable[[], Awaitable[None]], node_name: str, wake: Callable[[], None]
    ) -> None:
        self.error = ""  # Why the last attempt failed, if it did.
        self._write = write
        self._node_name = node_name
        self._wake = wake
        self._backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        self._is_waiting = False

    async def attempt(self) -> bool:
        """Return whether there is nothing left to write."""
        if self._is_waiting:
            return False
        try:
            await self._write()
        except ApiError as error:
            if str(error) != self.error:
                log.warning("Cannot update %s, and will try again: %s", self._node_name, error)
            self._is_waiting, self.error = True, str(error)
            asyncio.get_running_loop().call_later(self._backoff.next_with_jitter(), self._resume)
            return False
        self._backoff.reset()
        self.error = ""
        return True

    def _resume(self) -> None:
        self._is_waiting = False
        self._wake()
