"""The context managers that `lease` returns.

Those of contextlib end their block when they are garbage-collected, which would silently release
the lease of `client.lease().__enter__()`. These stay alive for as long as their lease is held.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, ParamSpec, TypeVar, cast

from gpustat_client._held_lease import AsyncHeldLease, HeldLease, keeper_of

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])
AsyncFunction = TypeVar("AsyncFunction", bound=Callable[..., Awaitable[Any]])


class LeaseBlock(AbstractContextManager[HeldLease]):
    """Holds a lease for a `with` block, or as a decorator for each call of a function."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> HeldLease:
        lease: HeldLease = self._manager.__enter__()
        _keep_alive(self, lease)
        return lease

    def __exit__(self, *exception: object) -> None:
        self._manager.__exit__(*exception)

    def __call__(self, function: Function) -> Function:
        return cast("Function", self._manager(function))


class AsyncLeaseBlock(AbstractAsyncContextManager[AsyncHeldLease]):
    """Holds a lease for an `async with` block, or as a decorator for each call of a function."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def __aenter__(self) -> AsyncHeldLease:
        lease: AsyncHeldLease = await self._manager.__aenter__()
        _keep_alive(self, lease)
        return lease

    async def __aexit__(self, *exception: object) -> None:
        await self._manager.__aexit__(*exception)

    def __call__(self, function: AsyncFunction) -> AsyncFunction:
        return cast("AsyncFunction", self._manager(function))


def lease_block(generator: Callable[P, Iterator[HeldLease]]) -> Callable[P, LeaseBlock]:
    """Decorate a generator function as `contextmanager` does."""
    create = contextmanager(generator)

    @functools.wraps(generator)
    def block(*arguments: P.args, **keywords: P.kwargs) -> LeaseBlock:
        return LeaseBlock(create(*arguments, **keywords))

    return block


def async_lease_block(
    generator: Callable[P, AsyncIterator[AsyncHeldLease]],
) -> Callable[P, AsyncLeaseBlock]:
    """Decorate a generator function as `asynccontextmanager` does."""
    create = asynccontextmanager(generator)

    @functools.wraps(generator)
    def block(*arguments: P.args, **keywords: P.kwargs) -> AsyncLeaseBlock:
        return AsyncLeaseBlock(create(*arguments, **keywords))

    return block


def _keep_alive(block: object, lease: HeldLease) -> None:
    if keeper := keeper_of(lease):
        keeper.block = block
