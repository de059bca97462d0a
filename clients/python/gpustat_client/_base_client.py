"""The state and the constructor that the blocking and asyncio clients share."""

import math
import threading
import time
from typing import Any, TypeVar

from gpustat_client._endpoint import IDLE_TIMEOUT_SECONDS, Endpoint
from gpustat_client._errors import GpuStatsError, UnavailableError
from gpustat_client._lease_calls import LeaseKeeper
from gpustat_client._requests import Seconds, timeout_seconds
from gpustat_client._tls import Tls
from gpustat_svc._base.pem import Pems
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub

DEFAULT_TIMEOUT_SECONDS = 10.0

Response = TypeVar("Response")


class BaseClient:
    """The base class of `Client` and `AsyncClient`.

    Unary calls share one channel, and each watch or lease opens its own. The methods here return
    channels for the subclass to close, because only those of `grpc.aio` need `await`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: Seconds = DEFAULT_TIMEOUT_SECONDS,
        tls: Tls | None = None,
    ) -> None:
        """Create a client. It does not connect until the first call.

        Args:
            address: The server, as `host:port` or `unix:PATH`. The default is $GPUSTAT_SERVER,
                or else 127.0.0.1:50051.
            timeout: The deadline of each call, in seconds or as a timedelta. For a watch or a
                lease, it covers only the server's first answer.
            tls: The TLS settings. The default is plaintext if an address is given, and otherwise
                `Tls.from_environment()`. A Unix socket never uses TLS.

        Raises:
            ValueError: The address, the timeout or a TLS file is invalid.
        """
        self._endpoint = Endpoint(address, tls)
        self._address = self._endpoint.address
        self._timeout = timeout_seconds(timeout)
        self._channels: list[Any] = []  # Oldest first. Unary calls use the last.
        self._pems: Pems | None = None  # The TLS files that the last channel was opened with.
        self._unary_stub: Any = None
        self._connected_until = -math.inf  # After this, a unary call may need a new connection.
        self._streams: set[Any] = set()  # The open watches and leases. Each has `cancel()`.
        self._closed = threading.Event()
        self._lock = threading.Lock()  # Keeps `Client.close` from racing with a new call.

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ValueError("The client is closed.")

    def _may_connect(self) -> bool:
        """Return whether the next unary call may connect, and so needs the current TLS files."""
        return time.monotonic() >= self._connected_until

    def _use_pems(self, api: Any, pems: Pems | None) -> list[Any]:
        """Open a channel of `api` if the TLS files have changed, and return the channels to close.

        The previous channel stays open, because it may have calls in flight.
        """
        self._check_open()
        if not self._channels or pems != self._pems:
            self._channels.append(self._endpoint.open_channel(api, pems))
            self._pems, self._unary_stub = pems, GpuStatsStub(self._channels[-1])
        retired, self._channels = self._channels[:-2], self._channels[-2:]
        return retired

    def _record_outcome(self, error: GpuStatsError | None) -> None:
        """Note whether a unary call has left a connection open."""
        is_broken = isinstance(error, UnavailableError) and not error.code
        self._connected_until = -math.inf if is_broken else time.monotonic() + IDLE_TIMEOUT_SECONDS

    def _start(self, keeper: LeaseKeeper) -> None:
        """Start the keeper of a lease, which closing the client then ends."""
        self._check_open()
        self._streams.add(keeper)
        keeper.ended.add_done_callback(lambda _ended: self._streams.discard(keeper))
        keeper.start()

    def _shut_down(self) -> list[Any]:
        """Refuse new calls, cancel every watch and lease, and return the channels to close."""
        self._closed.set()
        for stream in list(self._streams):
            stream.cancel()
        channels, self._channels = self._channels, []
        return channels
