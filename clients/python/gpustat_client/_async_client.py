"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, cast

import grpc

from gpustat_client import _errors
from gpustat_client._endpoint import DEFAULT_TIMEOUT_SECONDS, Endpoint, SharedChannel
from gpustat_client._lease import GrantWaiter, HeldLease, LeaseEvent, LeaseSession, OnLost, OnWait
from gpustat_client._lease_calls import run_lease
from gpustat_client._requests import (
    Devices,
    Fields,
    OciConfig,
    Owner,
    Seconds,
    deadline_seconds,
    demand,
    duration,
    entries,
    gpu_filter,
    lease_request,
    preview_request,
    runtime_of,
)
from gpustat_client._retry import OnDisconnect, ReconnectPolicy
from gpustat_client._tls import Tls
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Snapshot

if TYPE_CHECKING:
    from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsAsyncStub


class AsyncClient:
    """`Client` for asyncio, with the same arguments. Use it from one event loop."""

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: Seconds = DEFAULT_TIMEOUT_SECONDS,
        tls: Tls | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, tls)
        self._timeout = deadline_seconds(timeout)
        self._closed = False
        self._shared = SharedChannel(self._endpoint, grpc.aio)
        self._streams: set[Any] = set()

    async def snapshot(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: int | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        fields: Fields = (),
        max_age: Seconds | None = None,
    ) -> Snapshot:
        """The latest snapshot, or with `max_age` one that recent. Zero asks for a new reading."""
        request = pb.GetSnapshotRequest(
            filter=gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only),
            fields=entries(fields),
            max_age=duration(max_age),
        )
        stub = await self._stub()
        with _errors.translated(self._endpoint.address):
            return (await stub.GetSnapshot(request, timeout=self._timeout)).snapshot

    async def watch(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: int | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        fields: Fields = (),
        interval: Seconds | None = None,
        changes_only: bool = False,
        on_disconnect: OnDisconnect | None = None,
    ) -> AsyncGenerator[Snapshot, None]:
        """As `Client.watch`. `on_disconnect` is a plain function here too."""
        request = pb.WatchSnapshotsRequest(
            filter=gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only),
            fields=entries(fields),
            interval=duration(interval),
            changes_only=changes_only,
        )
        self._check_open()
        policy = ReconnectPolicy(self._timeout, on_disconnect)
        while not self._closed:
            async with self._endpoint.open(grpc.aio) as channel:
                call = GpuStatsStub(channel).WatchSnapshots(request)
                self._streams.add(call)
                try:
                    while isinstance(
                        outcome := await self._read(call, policy.remaining_seconds), Snapshot
                    ):
                        policy.succeeded()
                        yield outcome
                finally:
                    call.cancel()
                    self._streams.discard(call)
            if not self._closed:
                await asyncio.sleep(policy.delay_after(outcome))

    async def config(self, *, runtime: Runtime | str | None = None) -> pb.GetConfigResponse:
        """The server's settings, filtering and CDI state. It answers without a driver too."""
        request = pb.GetConfigRequest(runtime=runtime_of(runtime))
        with _errors.translated(self._endpoint.address):
            return await (await self._stub()).GetConfig(request, timeout=self._timeout)

    async def preview_injection(
        self,
        devices: Fields = (),
        *,
        oci_config: OciConfig | None = None,
        runtime: Runtime | str | None = None,
        check_only: bool = False,
    ) -> pb.PreviewInjectionResponse:
        """Apply CDI devices to an OCI config, given as JSON or parsed, and say what would fail."""
        request = preview_request(devices, oci_config, runtime, check_only)
        with _errors.translated(self._endpoint.address):
            return await (await self._stub()).PreviewInjection(request, timeout=self._timeout)

    async def find_fit(
        self,
        memory_bytes: int | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: int | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        spread: bool = False,
        allow_mig: bool = False,
    ) -> pb.FindFitResponse:
        """Whether this much memory fits now, and where. Without a size, whole devices."""
        selection = gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only)
        wanted = demand(memory_bytes, gpu_count, selection, spread, allow_mig)
        stub = await self._stub()
        with _errors.translated(self._endpoint.address):
            return await stub.FindFit(pb.FindFitRequest(demand=wanted), timeout=self._timeout)

    @asynccontextmanager
    async def lease(
        self,
        memory_bytes: int | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: int | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        spread: bool = False,
        allow_mig: bool = False,
        holder: str | None = None,
        owner: Owner | None = None,
        wait: bool | Seconds = True,
        on_wait: OnWait | None = None,
        on_lost: OnLost | None = None,
    ) -> AsyncIterator[HeldLease]:
        """As `Client.lease`. A task keeps it, so a blocked event loop cannot reclaim it."""
        selection = gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only)
        wanted = demand(memory_bytes, gpu_count, selection, spread, allow_mig)
        waiter = GrantWaiter(self._endpoint.address, self._timeout, wait, on_wait)
        events: asyncio.Queue[LeaseEvent] = asyncio.Queue()
        session = LeaseSession(
            lease_request(wanted, holder, owner, wait), events.put_nowait, on_lost
        )
        self._check_open()
        runner = asyncio.create_task(run_lease(self._endpoint, session))
        runner.add_done_callback(lambda _task: session.end())
        self._streams.add(runner)
        try:
            while not (
                lease := waiter.outcome(await _next_event(events, waiter.remaining_seconds))
            ):
                pass
            yield lease
        finally:
            self._streams.discard(runner)
            runner.cancel()
            await asyncio.wait([runner])

    async def close(self) -> None:
        """End every watch and lease, let other calls finish, and hang up."""
        self._closed = True
        for call in self._streams:
            call.cancel()
        for channel in self._shared.release():
            # Without the grace, gRPC would raise CancelledError in tasks that nobody cancelled.
            await channel.close(self._timeout)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    async def _stub(self) -> "GpuStatsAsyncStub":
        self._check_open()
        for channel in self._shared.refresh():
            await channel.close(self._timeout)
        return cast("GpuStatsAsyncStub", self._shared.stub)

    async def _read(
        self, call: Any, remaining_seconds: float | None
    ) -> Snapshot | _errors.GpuStatsError:
        """The call's next snapshot, or why there is none."""
        address = self._endpoint.address
        # In a task: a call that `close` cancels raises CancelledError, as if the caller had been.
        reading = asyncio.ensure_future(_next_of(call, address))
        try:
            await asyncio.wait([reading], timeout=remaining_seconds)
        finally:
            late = reading.cancel()
        return _errors.no_answer(address) if late or reading.cancelled() else reading.result()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("The client is closed.")


async def _next_of(call: Any, address: str) -> Snapshot | _errors.GpuStatsError:
    try:
        response = await call.read()
    except grpc.RpcError as error:
        return _errors.from_rpc_error(error, address)
    if isinstance(response, pb.WatchSnapshotsResponse):
        return response.snapshot
    return _errors.stream_ended(address)


async def _next_event(
    events: asyncio.Queue[LeaseEvent], remaining_seconds: float | None
) -> LeaseEvent | None:
    try:
        return (
            await asyncio.wait_for(events.get(), remaining_seconds)
            if events.empty()
            else events.get_nowait()
        )
    except asyncio.TimeoutError:
        return None
