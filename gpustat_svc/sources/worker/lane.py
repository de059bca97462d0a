"""A thread for calls that may never return."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.started_at = time.monotonic()
        self.finished_at: float | None = None
        self._work = work
        self._result: T
        self._error: Exception | None = None
        self._running = threading.Lock()  # A bare lock is the cheapest thing to wait on.
        self._running.acquire()

    @property
    def done(self) -> bool:
        return self.finished_at is not None

    def wait(self, seconds: float) -> bool:
        return self.done or self._running.acquire(timeout=max(0, seconds))

    def result(self) -> T:
        """What the finished job returned or raised."""
        if self._error:
            raise self._error
        return self._result

    def run(self) -> None:
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        self.finished_at = time.monotonic()
        self._running.release()


class Lane:
    """Runs one job at a time. Its owner gives it no other until that one is done."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # Not an executor: its threads are joined at exit, and a stuck one would hang that.
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, work: Callable[[], T]) -> Job[T]:
        job = Job(work)
        self._jobs.put(job.run)
        return job

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while run := self._jobs.get():
            run()
