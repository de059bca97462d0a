"""The asyncio client."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, cast

import grpc
from google.protobuf.message import Message

from gpustat_client import _errors, _requests
from gpustat_client._allowed_devices import narrow_selectors_async
from gpustat_client._base_client import BaseClient, Response
from gpustat_client._callbacks import AsyncCallbacks, in_own_task
from gpustat_client._endpoint import Endpoint
from gpustat_client._errors import GpuStatsError
from gpustat_client._held_lease import AsyncHeldLease, Ending
from gpustat_client._lease import GrantWaiter, LeaseEvent, LeaseSession, OnLost, OnWait
from gpustat_client._lease_blocks import async_lease_block
from gpustat_client._lease_calls import LeaseTask
from gpustat_client._requests import Devices, Fields, OciConfig, Owner, Seconds, Since, Size
from gpustat_client._retry import OnDisconnect, ReconnectPolicy
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Snapshot
from gpustat_svc.v1.usage_pb2 import GetUsageResponse

if TYPE_CHECKING:
    from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsAsyncStub


class AsyncClient(BaseClient):
    """An asyncio client for one gpustat-svc server. Use it from a single event loop.

        async with AsyncClient("127.0.0.1:50051") as client:
            print((await client.snapshot()).summary.healthy_count)

    Its methods have the same arguments, results and errors as those of `Client`. Callbacks run on
    the event loop, and may be `async def`. `on_lost` then gets a task of its own.
    """

    async def snapshot(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        fields: Fields = (),
        max_age: Seconds | None = None,
    ) -> Snapshot:
        """Return a snapshot of the node's GPUs. See `Client.snapshot` for the arguments."""
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        request = _requests.snapshot(gpus, fields, max_age)
        return (await self._call(lambda stub: stub.GetSnapshot, request)).snapshot

    async def watch(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        fields: Fields = (),
        interval: Seconds | None = None,
        changes_only: bool = False,
        on_disconnect: OnDisconnect | None = None,
    ) -> AsyncGenerator[Snapshot, None]:
        """Yield the latest snapshot and then newer ones, until the client is closed.

        See `Client.watch` for the arguments and for how it reconnects.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        request = _requests.watch(gpus, fields, interval, changes_only)
        responses = self._watch(lambda stub: stub.WatchSnapshots(request), on_disconnect)
        async with aclosing(responses):
            async for response in responses:
                yield response.snapshot

    async def config(self, *, runtime: Runtime | str | None = None) -> pb.GetConfigResponse:
        """Return the server's settings, and its visibility, CDI, time-slicing and health state.

        See `Client.config` for the argument.
        """
        return await self._call(lambda stub: stub.GetConfig, _requests.config(runtime))

    async def events(
        self, *, since: Since | None = None, devices: Devices = ()
    ) -> pb.ListEventsResponse:
        """Return the stored events, oldest first, from all pages of ListEvents together.

        See `Client.events` for the arguments.
        """
        request, whole = _requests.list_events(since, devices), pb.ListEventsResponse()
        while True:
            page = await self._call(lambda stub: stub.ListEvents, request)
            if not _requests.add_page(whole, page, request):
                return whole

    async def watch_events(
        self,
        *,
        since: Since | None = None,
        devices: Devices = (),
        resume_token: str = "",
        on_disconnect: OnDisconnect | None = None,
    ) -> AsyncGenerator[pb.WatchEventsResponse, None]:
        """Yield responses with new `events` as they happen. See `Client.watch_events`."""
        request = _requests.watch_events(since, devices, resume_token)
        responses = self._watch(lambda stub: stub.WatchEvents(request), on_disconnect)
        async with aclosing(responses):
            async for response in responses:
                request.resume_token = response.resume_token
                yield response

    async def usage(
        self, *, since: Since | None = None, until: Since | None = None, by: str = "user"
    ) -> GetUsageResponse:
        """Return the GPU-hours of each user or namespace. See `Client.usage`."""
        return await self._call(lambda stub: stub.GetUsage, _requests.get_usage(since, until, by))

    async def preview_injection(
        self,
        devices: Fields = (),
        *,
        oci_config: OciConfig | None = None,
        runtime: Runtime | str | None = None,
        check_only: bool = False,
    ) -> pb.PreviewInjectionResponse:
        """Return an OCI config with CDI devices applied, and findings about what would fail.

        See `Client.preview_injection` for the arguments.
        """
        request = _requests.preview_injection(devices, oci_config, runtime, check_only)
        return await self._call(lambda stub: stub.PreviewInjection, request)

    async def find_fit(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
    ) -> pb.FindFitResponse:
        """Return whether a job fits now, on which devices, and a verdict for each candidate.

        See `Client.find_fit` for the arguments.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        return await self._call(lambda stub: stub.FindFit, pb.FindFitRequest(demand=demand))

    @async_lease_block
    async def lease(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
        holder: str | None = None,
        owner: Owner | None = None,
        wait: bool | Seconds = True,
        on_wait: OnWait | None = None,
        on_lost: OnLost | None = None,
        linger: Seconds | None = None,
    ) -> AsyncIterator[AsyncHeldLease]:
        """Reserve GPU memory or whole devices for the duration of an `async with` block.

        See `Client.lease` for the arguments. A background task keeps the lease, so it cannot be
        reclaimed after a server restart while the event loop is blocked. Cancellation lets a
        lease with a linger stay for that long.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        request = _requests.lease(demand, holder, owner, wait, linger)
        lease, task = await self._hold(request, wait, on_wait, on_lost)
        release = True
        try:
            yield lease
        except BaseException as error:
            release = isinstance(error, Exception)  # Any other error is the task's end.
            raise
        finally:
            task.end(release=release)
            await Ending(task.ended)

    async def acquire(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
        holder: str | None = None,
        owner: Owner | None = None,
        wait: bool | Seconds = True,
        on_wait: OnWait | None = None,
        on_lost: OnLost | None = None,
        linger: Seconds | None = None,
    ) -> AsyncHeldLease:
        """Return a lease that lasts until its `release`, or until the client or event loop ends.

        See `Client.acquire` for the arguments, and for the devices that it may take.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        request = _requests.lease(demand, holder, owner, wait, linger)
        allowed = await narrow_selectors_async(list(gpus.devices), self, gpu_count)
        request.demand.filter.devices[:] = allowed
        return (await self._hold(request, wait, on_wait, on_lost))[0]

    async def reclaim(
        self, token: str, *, owner: Owner | None = None, on_lost: OnLost | None = None
    ) -> AsyncHeldLease:
        """Take a lease over, with its devices and its linger, and return it as `acquire` does.

        See `Client.reclaim` for the arguments.
        """
        return (await self._hold(_requests.reclaim(token, owner), False, None, on_lost))[0]

    async def close(self) -> None:
        """End every watch and lease, wait for other calls to finish, and close the connection."""
        for channel in self._shut_down():
            # Without a grace period, gRPC raises CancelledError in the tasks that have calls in
            # flight: https://github.com/grpc/grpc/blob/master/src/python/grpcio/grpc/aio/_call.py
            await channel.close(self._timeout)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    async def _stub(self) -> "GpuStatsAsyncStub":
        self._check_open()
        if self._may_connect():
            for channel in self._use_pems(grpc.aio, await self._endpoint.load_pems_async()):
                await channel.close(self._timeout)
        return cast("GpuStatsAsyncStub", self._unary_stub)

    async def _call(
        self,
        method: Callable[["GpuStatsAsyncStub"], Callable[..., Awaitable[Response]]],
        request: object,
    ) -> Response:
        """Make a unary call as `Client._call` does."""
        deadline, stub = time.monotonic() + self._timeout, await self._stub()
        while True:
            try:
                response = await method(stub)(request, timeout=deadline - time.monotonic())
            except grpc.RpcError as cause:
                self._record_outcome(error := _errors.from_rpc_error(cause, self._endpoint))
                if self._closed.is_set() or stub is (stub := await self._stub()):
                    raise error from cause
            else:
                self._record_outcome(None)
                return response

    async def _hold(
        self,
        request: pb.HoldLeaseRequest,
        wait: bool | Seconds,
        on_wait: OnWait | None,
        on_lost: OnLost | None,
    ) -> tuple[AsyncHeldLease, LeaseTask]:
        """Wait for a lease, and return it with the task that keeps it."""
        callbacks = AsyncCallbacks()
        waiter = GrantWaiter(self._address, self._timeout, wait, callbacks.wrap(on_wait))
        events: asyncio.Queue[LeaseEvent] = asyncio.Queue()
        is_new, on_lost = not request.HasField("reclaim"), in_own_task(on_lost)
        session = LeaseSession(request, events.put_nowait, on_lost, AsyncHeldLease, self._timeout)
        self._start(task := LeaseTask(self._endpoint, self._timeout, session))
        try:
            while not (lease := waiter.handle(await _next_event(events, waiter, session), session)):
                await callbacks.finish()
            task.adopt(lease)
        except BaseException:
            task.end(release=is_new)  # Whoever has a token can still use it.
            await Ending(task.ended)
            raise
        return cast("AsyncHeldLease", lease), task

    async def _watch(
        self, start: Callable[[GpuStatsStub], Any], on_disconnect: OnDisconnect | None
    ) -> AsyncGenerator[Any, None]:
        """Yield the responses of a streaming call, as `Client._watch` does."""
        self._check_open()
        callbacks = AsyncCallbacks()
        policy = ReconnectPolicy(self._timeout, callbacks.wrap(on_disconnect))
        while not self._closed.is_set():
            async with await self._endpoint.connect_async() as channel:
                if self._closed.is_set():
                    return
                call = start(GpuStatsStub(channel))
                self._streams.add(call)
                try:
                    while isinstance(result := await self._next_response(call, policy), Message):
                        policy.record_success()
                        yield result
                finally:
                    # gRPC may never cancel a call that is merely dropped:
                    # https://github.com/grpc/grpc/issues/43462
                    call.cancel()
                    self._streams.discard(call)
            if not self._closed.is_set():
                delay = policy.delay_after(result)
                await callbacks.finish()
                await asyncio.sleep(delay)

    async def _next_response(self, call: Any, policy: ReconnectPolicy) -> Message | GpuStatsError:
        """Return a call's next response within the policy's deadline, or the error that ends it."""
        # Reading from a call that `close` has cancelled raises CancelledError. Reading in a
        # separate task keeps that from looking like a cancellation of the caller.
        task = asyncio.ensure_future(_read_response(call, self._endpoint))
        try:
            await asyncio.wait([task], timeout=policy.remaining_seconds)
        finally:
            was_pending = task.cancel()
        if was_pending or task.cancelled():
            return _errors.timed_out(self._address)
        return task.result()


async def _read_response(call: Any, endpoint: Endpoint) -> Message | GpuStatsError:
    try:
        response = await call.read()
    except grpc.RpcError as error:
        return _errors.from_rpc_error(error, endpoint)
    # At the end of the stream, it is grpc.aio.EOF.
    return response if isinstance(response, Message) else _errors.stream_ended(endpoint.address)


async def _next_event(
    events: asyncio.Queue[LeaseEvent], waiter: GrantWaiter, session: LeaseSession
) -> LeaseEvent:
    """Return the next event of a lease, or the waiter's error if its deadline passes first."""
    if not events.empty():  # With no time left, `wait_for` would miss an event that is queued.
        return events.get_nowait()
    try:
        return await asyncio.wait_for(events.get(), waiter.remaining_seconds)
    except asyncio.TimeoutError:
        return waiter.timeout_error(session)
