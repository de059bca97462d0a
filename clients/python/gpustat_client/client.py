"""The blocking client."""

import sys
import threading
from collections.abc import Generator
from typing import Any, cast

import grpc

from gpustat_client import errors
from gpustat_client.endpoint import DEFAULT_TIMEOUT, Endpoint, SharedChannel
from gpustat_client.requests import (
    Devices,
    Fields,
    OciConfig,
    Seconds,
    deadline_seconds,
    duration,
    entries,
    gpu_filter,
    preview_request,
    runtime_of,
)
from gpustat_client.retry import OnDisconnect, Retry
from gpustat_client.tls import Tls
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
        timeout: Seconds = DEFAULT_TIMEOUT,
        tls: Tls | None = None,
    ) -> None:
        self._endpoint = Endpoint(address, tls)
        self._timeout = deadline_seconds(timeout)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._shared = SharedChannel(self._endpoint, grpc)
        self._watches: set[Any] = set()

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
        with errors.translated(self._endpoint.address):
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
        retry = Retry(self._timeout, on_disconnect)
        while True:
            error = yield from self._watch_once(request, retry)
            if self._closed.is_set() or self._closed.wait(retry.delay_after(error)):
                return

    def config(self, *, runtime: Runtime | str | None = None) -> pb.GetConfigResponse:
        """The server's settings, filtering and CDI state. It answers without a driver too."""
        request = pb.GetConfigRequest(runtime=runtime_of(runtime))
        with errors.translated(self._endpoint.address):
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
        with errors.translated(self._endpoint.address):
            return self._stub().PreviewInjection(request, timeout=self._timeout)

    def close(self) -> None:
        """Hang up, and end every watch."""
        with self._lock:
            self._closed.set()
            for call in list(self._watches):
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
        self, request: pb.WatchSnapshotsRequest, retry: Retry
    ) -> Generator[Snapshot, None, errors.GpuStatsError]:
        """Yield one call's snapshots, and return why it ended."""
        address = self._endpoint.address
        # Its own channel dials at once, with the TLS files as they are now.
        channel = self._endpoint.open(grpc)
        call: Any = GpuStatsStub(channel).WatchSnapshots(request)
        self._watches.add(call)
        # A gRPC deadline would cover the whole stream, not just its first snapshot.
        timer = threading.Timer(retry.patience or 0, call.cancel)
        try:
            if retry.patience is not None:
                timer.start()
            while not self._closed.is_set() and (response := next(call, None)):
                timer.cancel()
                retry.succeeded()
                yield response.snapshot
        except grpc.RpcError as error:
            if call.cancelled():
                return errors.no_answer(address)
            return errors.from_rpc_error(error, address)
        finally:
            timer.cancel()
            self._watches.discard(call)
            if not sys.is_finalizing():  # Closing waits for a thread, which by then runs no more.
                channel.close()
        return errors.stream_ended(address)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ValueError("The client is closed.")
