"""A thread for calls that may never return, such as those to a driver or a file system."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Job(futures.Future[T]):
    """The result of one call on a `JobThread`, with its times on the monotonic clock."""

    def __init__(self) -> None:
        super().__init__()
        self.submitted_at = time.monotonic()
        self.finished_at: float | None = None

    def wait(self, seconds: float) -> bool:
        """Return whether the job is done, after blocking for at most this long."""
        with suppress(futures.TimeoutError, futures.CancelledError):
            self.exception(max(0, seconds))  # This costs far less than `futures.wait`.
        return self.done()


class JobThread:
    """A daemon thread that runs jobs in order. It starts with the first job.

    ThreadPoolExecutor cannot be used, because it joins its threads at exit and a stuck one would
    keep the process alive: https://github.com/python/cpython/issues/80961
    """

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Job[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def submit(self, work: Callable[[], T]) -> Job[T]:
        """Queue a call. To await its result, pass the job to `asyncio.wrap_future`."""
        if not self._thread.is_alive():
            self._thread.start()
        job: Job[T] = Job()
        self._jobs.put((work, job))
        return job

    def close(self) -> None:
        """Let the thread exit once it has run the queued jobs. None may be submitted later."""
        self._jobs.put(None)

    def _run(self) -> None:
        for work, job in iter(self._jobs.get, None):
            if job.set_running_or_notify_cancel():
                try:
                    result = work()
                except Exception as error:
                    job.finished_at = time.monotonic()
                    job.set_exception(error)
                else:
                    job.finished_at = time.monotonic()
                    job.set_result(result)
