"""Waits for a server that is away, and for a driver that cannot be read."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from grpc import StatusCode

from gpustat_client import GpuStatsError, UnavailableError
from gpustat_svc._base.backoff import Backoff
from gpustat_svc._base.errors import Code
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.driver.outages import unresponsive
from gpustat_svc.cli.run.notices import format_seconds, notify
from gpustat_svc.cli.values import MAX_SPAN_SECONDS
from gpustat_svc.v1.finding_pb2 import Finding

# Without --wait-timeout, a server that has never answered gets this long. Its address may be wrong.
ABSENT_SERVER_SECONDS = 30.0
# A call gets at most the first of these until the server has answered once, and at least that from
# then on. It never gets less than the second, so that a short --wait-timeout can get a free GPU.
CALL_SECONDS, MIN_CALL_SECONDS = 10.0, 3.0
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.1, 1.0
# A server that refuses TLS hangs up just as one that is stopping does, but it does so every time.
MAX_UNEXPLAINED_FAILURES = 3

# gRPC gives the cause of a failed connection only as text.
_NOBODY_LISTENS = ("Connection refused", "No such file or directory")
_DRIVER_STATES: dict[str, str] = {
    Code.PAUSED: "is paused for maintenance",
    Code.NVML_STARTING: "is starting",
    Code.NVML_UNRESPONSIVE: "has stalled",
    Code.DRIVER_NOT_LOADED: "is not loaded",
}

T = TypeVar("T")


def driver_state(code: str) -> str:
    """Return words to follow "the driver". They have no remedy, which is for an administrator."""
    return f"{_DRIVER_STATES.get(code, 'cannot be read')} ({code})"


def outage_error(outage: Finding) -> UnavailableError:
    return UnavailableError(f"{outage.message} {outage.fix}", StatusCode.UNAVAILABLE, outage.code)


class StartDeadline:
    """The one time limit of all the steps before the command starts."""

    def __init__(self, job_name: str, wait_timeout: float | None, *, no_wait: bool) -> None:
        self.has_answer = False  # The server has answered a call. The steps set this.
        self._job_name = job_name
        self._wait_timeout = wait_timeout
        self._no_wait = no_wait
        self._started_at = time.monotonic()
        self._announced: set[str] = set()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def call_seconds(self) -> float:
        """The timeout of the next call. With a slow driver, an answer can take minutes."""
        if self.has_answer:
            return min(max(self._remaining_seconds, CALL_SECONDS), MAX_SPAN_SECONDS)
        return min(max(self._remaining_seconds, MIN_CALL_SECONDS), CALL_SECONDS)

    @property
    def queue_wait(self) -> bool | float:
        """The `wait` argument for a lease."""
        return max(self._remaining_seconds, 0.001) if self._wait_timeout else not self._no_wait

    def limit(self, read_driver: Callable[[], T]) -> T:
        """Return the result of a step that reads NVML here, or raise if it outlasts a call."""
        with closing(JobThread("driver")) as thread:
            if not (job := thread.submit(read_driver)).wait(self.call_seconds):
                raise outage_error(unresponsive("reading the GPUs"))
            return job.result()

    def retry(self, steps: Callable[[], T]) -> T:
        """Return the result of `steps`, which start again after each outage while time is left."""
        backoff, unexplained_count = Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS), 0
        while True:
            try:
                return steps()
            except GpuStatsError as error:
                if error.code and not isinstance(error, UnavailableError):
                    raise
                cause = _cause_to_wait_for(error)
                unexplained_count = 0 if cause else unexplained_count + 1
                if self._no_wait or unexplained_count == MAX_UNEXPLAINED_FAILURES:
                    raise _for_the_user(error) from error
                if self._remaining_seconds <= 0:
                    waited = f"Gave up after {format_seconds(self.elapsed_seconds)}. "
                    raise _for_the_user(error, waited) from error
                if cause:
                    self._announce(cause, error)
            time.sleep(max(0, min(backoff.next_with_jitter(), self._remaining_seconds)))

    @property
    def _remaining_seconds(self) -> float:
        limit = self._wait_timeout or (math.inf if self.has_answer else ABSENT_SERVER_SECONDS)
        return limit - self.elapsed_seconds

    def _announce(self, cause: str, error: GpuStatsError) -> None:
        if cause not in self._announced:
            self._announced.add(cause)
            details = "" if error.code else f" {error}"
            notify(f"{self._job_name} is waiting for {cause}.{details}")


def _cause_to_wait_for(error: GpuStatsError) -> str | None:
    """Return what is missing, in words, or None if nothing shows that waiting would help."""
    if error.code and error.code not in (Code.SHUTTING_DOWN, Code.NOT_CHECKED):
        return f"the driver, which {driver_state(error.code)}"
    is_absent = any(words in str(error.__cause__) for words in _NOBODY_LISTENS)
    is_silent = error.status == StatusCode.DEADLINE_EXCEEDED
    return "the server" if error.code or is_absent or is_silent else None


def _for_the_user(error: GpuStatsError, preface: str = "") -> GpuStatsError:
    """Return the error with which `run` fails. Only an administrator should end a pause."""
    words = f"The driver {_DRIVER_STATES[Code.PAUSED]}." if error.code == Code.PAUSED else error
    return GpuStatsError(f"{preface}{words}", error.status, error.code)
