"""The state and the constructor that the blocking and asyncio clients share."""

import threading
from typing import Any, ClassVar

from gpustat_client._endpoint import Endpoint, UnaryChannel
from gpustat_client._requests import Seconds, timeout_seconds
from gpustat_client._tls import Tls

DEFAULT_TIMEOUT_SECONDS = 10.0


class BaseClient:
    """The base class of `Client` and `AsyncClient`."""

    _grpc_api: ClassVar[Any]  # The module `grpc` or `grpc.aio`.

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
            tls: The TLS settings, or None for plaintext. A Unix socket never uses TLS.

        Raises:
            ValueError: The address, the timeout or a TLS file is invalid.
        """
        self._endpoint = Endpoint(address, tls)
        self._address = self._endpoint.address
        self._timeout = timeout_seconds(timeout)
        self._channel = UnaryChannel(self._endpoint, self._grpc_api)
        self._streams: set[Any] = set()  # The open watches and leases. Each has `cancel()`.
        self._closed = threading.Event()
        self._lock = threading.Lock()  # Keeps `Client.close` from racing with a new call.

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ValueError("The client is closed.")

    def _mark_closed(self) -> None:
        """Refuse new calls, and cancel every watch and lease."""
        self._closed.set()
        for stream in list(self._streams):
            stream.cancel()
