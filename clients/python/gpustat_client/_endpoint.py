"""Opens gRPC channels to a server."""

import asyncio
import os
from typing import Any

import grpc

from gpustat_client._tls import Tls
from gpustat_svc._base.address import DEFAULT_ADDRESS, UnixAddress, parse_address
from gpustat_svc._base.pem import PemFiles, Pems
from gpustat_svc._base.servers import parse_servers

# A connection without calls is closed after between once and twice this time. The server would
# close it after 30 s, which gRPC logs on the program's stderr.
IDLE_TIMEOUT_SECONDS = 10

# Unless another source is given, the options in this module are defined in
# https://github.com/grpc/grpc/blob/master/include/grpc/impl/channel_arg_names.h
_CHANNEL_OPTIONS = {
    # Keepalive pings detect a dead server within 20 s. The server allows one every 5 s.
    # https://github.com/grpc/grpc/blob/master/doc/keepalive.md
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # Pings have a second timer, which defaults to a minute:
    # https://github.com/grpc/grpc/blob/master/src/core/ext/transport/chttp2/transport/chttp2_transport.cc
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.client_idle_timeout_ms": IDLE_TIMEOUT_SECONDS * 1000,
    # A short back-off lets unary calls succeed within about a second of a server's restart.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Channels share connections by default, so a new one would inherit another's back-off.
    "grpc.use_local_subchannel_pool": 1,
    # Bandwidth probing grows the receive window, until a reader that pauses has thousands of old
    # snapshots buffered.
    "grpc.http2.bdp_probe": 0,
    # The OCI config in a PreviewInjection response can exceed the default limit of 4 MiB.
    "grpc.max_receive_message_length": 64 << 20,
}


class Endpoint:
    """A server's address, with the options and TLS files for connecting to it.

    Raises ValueError if the address or a TLS file is invalid. `pem_files` are those of `tls`, for a
    caller that has loaded them already.
    """

    def __init__(
        self, address: str | None, tls: Tls | None, pem_files: PemFiles | None = None
    ) -> None:
        if not address:
            address, tls = _default_address(), tls or Tls.from_environment()
        parsed = parse_address(address)
        self.address = str(parsed)
        self.lacks = ""  # What a server that hangs up may have expected from this client.
        self._options: dict[str, int | str] = {**_CHANNEL_OPTIONS}
        self._pem_files: PemFiles | None = None
        if isinstance(parsed, UnixAddress):
            self._target = parsed.uri
            # gRPC would send the socket's path as the authority, which some HTTP/2 servers reject:
            # https://github.com/grpc/grpc/issues/38142
            self._options["grpc.default_authority"] = "localhost"
            return  # The server never uses TLS on a Unix socket, which file permissions protect.
        self._target = f"dns:///{parsed}"
        if parsed.is_loopback:
            # gRPC would send even loopback connections through $http_proxy:
            # https://github.com/grpc/grpc/blob/master/src/core/handshaker/http_connect/http_proxy_mapper.cc
            self._options["grpc.enable_http_proxy"] = 0
        if not (tls and tls.cert):
            self.lacks = "a client certificate" if tls else "TLS, and a client certificate"
        if tls:
            self._pem_files = pem_files or PemFiles(tls.ca, tls.cert, tls.key)
            if tls.server_name:
                self._options["grpc.ssl_target_name_override"] = tls.server_name

    def load_pems(self) -> Pems | None:
        """Return the latest valid contents of the TLS files, or None if TLS is off."""
        return self._pem_files.reload() if self._pem_files else None

    async def load_pems_async(self) -> Pems | None:
        """Do what `load_pems` does, without blocking the event loop."""
        return await asyncio.to_thread(self.load_pems) if self._pem_files else None

    def connect(self) -> Any:
        """Return a new blocking channel, which uses the current TLS files."""
        return self.open_channel(grpc, self.load_pems())

    async def connect_async(self) -> Any:
        """Return a new asyncio channel, which uses the current TLS files."""
        return self.open_channel(grpc.aio, await self.load_pems_async())

    def open_channel(self, api: Any, pems: Pems | None) -> Any:
        """Return a new channel of `api`, which is the module `grpc` or `grpc.aio`."""
        options = list(self._options.items())
        if not pems:
            return api.insecure_channel(self._target, options)
        credentials = grpc.ssl_channel_credentials(pems.ca, pems.key, pems.cert)
        return api.secure_channel(self._target, credentials, options)


def default_servers() -> str:
    return os.environ.get("GPUSTAT_SERVER") or DEFAULT_ADDRESS


def _default_address() -> str:
    address, *others = parse_servers(default_servers())
    if others:
        raise ValueError("GPUSTAT_SERVER names several servers. Give one address, or use Fleet.")
    return str(address)
