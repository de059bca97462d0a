"""Where the server is, and how to open a channel to it."""

import os
from typing import Any

import grpc

from gpustat_client._tls import Tls
from gpustat_svc.common.address import DEFAULT_ADDRESS, UnixAddress, parse_address
from gpustat_svc.common.pem import PemFiles
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub

DEFAULT_TIMEOUT_SECONDS = 10.0

_OPTIONS = {
    # Finds a dead server within 20 s. The server allows a ping every 5 s.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Keeps the receive window small, or a reader that pauses finds thousands of old snapshots.
    "grpc.http2.bdp_probe": 0,
    "grpc.max_receive_message_length": 64 << 20,  # A previewed config can pass the usual 4 MiB.
    # A new channel must not inherit another's back-off.
    "grpc.use_local_subchannel_pool": 1,
}


class Endpoint:
    def __init__(self, address: str | None, tls: Tls | None) -> None:
        parsed = parse_address(address or os.environ.get("GPUSTAT_SERVER") or DEFAULT_ADDRESS)
        self.address = str(parsed)
        self._options: dict[str, int | str] = {**_OPTIONS}
        self._pems: PemFiles | None = None
        if isinstance(parsed, UnixAddress):
            self._target = parsed.uri
            # gRPC would send the path, which not every HTTP/2 server takes for a host.
            self._options["grpc.default_authority"] = "localhost"
            return  # The server never speaks TLS here: the file's permissions guard it.
        self._target = f"dns:///{parsed}"
        if parsed.is_loopback:  # gRPC sends even these through $http_proxy.
            self._options["grpc.enable_http_proxy"] = 0
        if tls:
            self._pems = PemFiles(tls.ca, tls.cert, tls.key)
            if tls.server_name:
                self._options["grpc.ssl_target_name_override"] = tls.server_name

    def credentials(self) -> object:
        """A value that changes when channels need opening anew, because the TLS files have."""
        if self._pems:
            self._pems.refresh()
        return self._pems and self._pems.current

    def open(self, api: Any) -> Any:
        """A channel of `grpc` or of `grpc.aio`, whichever is given."""
        options = list(self._options.items())
        if not self._pems:
            return api.insecure_channel(self._target, options)
        self._pems.refresh()
        ca, cert, key = self._pems.current
        return api.secure_channel(
            self._target, grpc.ssl_channel_credentials(ca, key, cert), options
        )


class SharedChannel:
    """The channel for unary calls, opened anew when the TLS files change.

    It hands back the channels to close, because one API closes with `await` and one without.
    """

    def __init__(self, endpoint: Endpoint, api: Any) -> None:
        self._endpoint = endpoint
        self._api = api
        self._credentials: object = None
        self._channels: list[Any] = []  # The one in use comes last.
        self.stub: Any = None

    def refresh(self) -> list[Any]:
        """Bring `stub` up to date. The channel before stays open: it may have calls in flight."""
        credentials = self._endpoint.credentials()
        if not self.stub or credentials != self._credentials:
            self._credentials = credentials
            self._channels.append(self._endpoint.open(self._api))
            self.stub = GpuStatsStub(self._channels[-1])
        retired, self._channels = self._channels[:-2], self._channels[-2:]
        return retired

    def release(self) -> list[Any]:
        channels, self._channels = self._channels, []
        return channels
