"""The blocking client."""

import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, cast

import grpc

from gpustat_client import _errors
from gpustat_client._endpoint import DEFAULT_TIMEOUT_SECONDS, Endpoint, SharedChannel
from gpustat_client._lease import GrantWaiter, HeldLease, LeaseEvent, LeaseSession, OnLost, OnWait
from gpustat_client._lease_calls import LeaseThread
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


class Client:
    """A connection to one server, made at the first call. Threads may share it.

    `address` is `host:port` or `unix:PATH`; without it, $GPUSTAT_SERVER or 127.0.0.1:50051.
    `timeout` is each call's deadline in seconds. A failed call raises GpuStatsError.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: Seconds = DEFAULT_TIMEOUT_SECONDS,
        tls: Tls | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, tls)
        self._timeout = deadline_seconds(timeout)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._shared = SharedChannel(self._endpoint, grpc)
        self._streams: set[Any] = set()

    def snapshot(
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
        with _errors.translated(self._endpoint.address):
            return self._stub().GetSnapshot(request, timeout=self._timeout).snapshot

    def watch(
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
    ) -> Generator[Snapshot, None, None]:
        """Snapshots until the client is closed. While the driver is down, each has an `error`.

        It waits `timeout` for the first, and after that reconnects for as long as it takes.
        `on_disconnect` is called once for each gap, and may raise to end the watch.
        """
        request = pb.WatchSnapshotsRequest(
            filter=gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only),
            fields=entries(fields),
            interval=duration(interval),
            changes_only=changes_only,
        )
        self._check_open()
        policy = ReconnectPolicy(self._timeout, on_disconnect)
        while True:
            error = yield from self._watch_once(request, policy)
            if self._closed.is_set() or self._closed.wait(policy.delay_after(error)):
                return

    def config(self, *, runtime: Runtime | str | None = None) -> pb.GetConfigResponse:
        """The server's settings, filtering and CDI state. It answers without a driver too."""
        request = pb.GetConfigRequest(runtime=runtime_of(runtime))
        with _errors.translated(self._endpoint.address):
            return self._stub().GetConfig(request, timeout=self._timeout)

    def preview_injection(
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
            return self._stub().PreviewInjection(request, timeout=self._timeout)

    def find_fit(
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
        with _errors.translated(self._endpoint.address):
            return self._stub().FindFit(pb.FindFitRequest(demand=wanted), timeout=self._timeout)

    @contextmanager
    def lease(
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
    ) -> Iterator[HeldLease]:
        """Reserve what `find_fit` would find, for as long as the `with` block lasts.

        `wait` is whether to queue, or for how long; `on_wait` hears of the place in the queue. The
        use of `owner`, a PID or a workload, counts within the lease: by default, this process's.
        It is reclaimed after a server restart. If that fails, another thread calls `on_lost`.
        """
        selection = gpu_filter(devices, min_free_bytes, max_utilization_percent, healthy_only)
        wanted = demand(memory_bytes, gpu_count, selection, spread, allow_mig)
        waiter = GrantWaiter(self._endpoint.address, self._timeout, wait, on_wait)
        events: SimpleQueue[LeaseEvent] = SimpleQueue()
        session = LeaseSession(lease_request(wanted, holder, owner, wait), events.put, on_lost)
        runner = LeaseThread(self._endpoint, session)
        with self._lock:
            self._check_open()
            self._streams.add(runner)
            runner.start()
        try:
            while not (lease := waiter.outcome(_next_of(events, waiter.remaining_seconds))):
                pass
            yield lease
        finally:
            self._streams.discard(runner)
            runner.finish()

    def close(self) -> None:
        """Hang up, and end every watch and lease."""
        with self._lock:
            self._closed.set()
            for call in list(self._streams):
                call.cancel()
            for channel in self._shared.release():
                channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _stub(self) -> GpuStatsStub:
        with self._lock:
            self._check_open()
            for channel in self._shared.refresh():
                channel.close()
            return cast("GpuStatsStub", self._shared.stub)

    def _watch_once(
        self, request: pb.WatchSnapshotsRequest, policy: ReconnectPolicy
    ) -> Generator[Snapshot, None, _errors.GpuStatsError]:
        """Yield one call's snapshots, and return why it ended."""
        address = self._endpoint.address
        # Its own channel dials at once, with the TLS files as they are now.
        channel = self._endpoint.open(grpc)
        call: Any = GpuStatsStub(channel).WatchSnapshots(request)
        self._streams.add(call)
        # A gRPC deadline would cover the whole stream, not just its first snapshot.
        timer = threading.Timer(policy.remaining_seconds or 0, call.cancel)
        try:
            if policy.remaining_seconds is not None:
                timer.start()
            while not self._closed.is_set() and (response := next(call, None)):
                timer.cancel()
                policy.succeeded()
                yield response.snapshot
        except grpc.RpcError as error:
            if call.cancelled():
                return _errors.no_answer(address)
            return _errors.from_rpc_error(error, address)
        finally:
            timer.cancel()
            self._streams.discard(call)
            if not sys.is_finalizing():  # Closing waits for a thread, which by then runs no more.
                channel.close()
        return _errors.stream_ended(address)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ValueError("The client is closed.")


def _next_of(events: SimpleQueue[LeaseEvent], remaining_seconds: float | None) -> LeaseEvent | None:
    try:
        return events.get(timeout=remaining_seconds)
    except Empty:
        return None
