"""Handles callbacks that are coroutine functions, for code that itself calls them plainly."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_tasks: set[asyncio.Future[object]] = set()  # The event loop holds its tasks only weakly.


class AsyncCallbacks:
    """Collects what callbacks return, so that the caller's task can await it."""

    def __init__(self) -> None:
        self._results: list[object] = []

    def wrap(self, callback: Callable[[T], object] | None) -> Callable[[T], object] | None:
        return (lambda value: self._results.append(callback(value))) if callback else None

    async def finish(self) -> None:
        """Await the callbacks that have been called. Their exceptions pass through."""
        while self._results:
            if isinstance(result := self._results.pop(0), Awaitable):
                await result


def in_own_task(callback: Callable[[T], object] | None) -> Callable[[T], object] | None:
    """Return a function that calls `callback`, and lets a task await its result if it needs that.

    Such a callback can therefore end the block that set it, and then go on.
    """
    if not callback:
        return None

    def call(value: T) -> None:
        if isinstance(result := callback(value), Awaitable):
            _tasks.add(task := asyncio.ensure_future(result))
            task.add_done_callback(_tasks.discard)

    return call


def refuse_coroutines(**callbacks: object) -> None:
    """Raise TypeError for a callback that a blocking client could never run."""
    for name, callback in callbacks.items():
        if inspect.iscoroutinefunction(callback):
            raise TypeError(f"{name} is a coroutine function, which only AsyncClient can await.")
