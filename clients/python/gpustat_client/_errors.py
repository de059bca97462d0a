"""The client's exceptions, and their conversion from gRPC's errors."""

from typing import Any

from grpc import StatusCode

from gpustat_client._endpoint import Endpoint
from gpustat_svc._base.errors import CODE_TRAILER, Code


class GpuStatsError(Exception):
    """The error that is raised when a call fails, and the base class of the others.

    `str(error)` gives the cause, and a fix if the server knows one. That wording may change between
    releases, so programs should test the class, `code` or `status` instead. `__cause__` is gRPC's
    own error, if there is one.

    Args:
        message: The text of the error.
        status: The gRPC status of the call. Also an attribute.
        code: The server's stable code, such as "NVML_NOT_FOUND", or None if gRPC itself failed the
            call, as when no server answers. Also an attribute. docs/api.md lists the codes.
    """

    def __init__(self, message: str, status: StatusCode, code: str | None = None) -> None:
        super().__init__(message, status, code)  # Pickling rebuilds the error from all of `args`.
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class UnavailableError(GpuStatsError):
    """The server cannot be reached, did not answer in time, or cannot read its driver."""


class InvalidRequestError(GpuStatsError):
    """The request is malformed, or names a device that the server does not show."""


class NoRoomError(GpuStatsError):
    """The lease does not fit now, but may later."""


class NeverFitsError(GpuStatsError):
    """The lease would not fit even if the node were empty."""


class LeaseLostError(GpuStatsError):
    """A lease could not be reclaimed, or was taken over. Its memory may go to others."""


_CLASSES_BY_CODE: dict[str, type[GpuStatsError]] = {
    Code.NO_ROOM: NoRoomError,
    Code.RECOVERING: NoRoomError,
    Code.NEVER_FITS: NeverFitsError,
    Code.LEASE_LOST: LeaseLostError,
    Code.LEASE_TAKEN_OVER: LeaseLostError,
}
_CLASSES_BY_STATUS: dict[StatusCode, type[GpuStatsError]] = {
    StatusCode.UNAVAILABLE: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: UnavailableError,
    StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    StatusCode.NOT_FOUND: InvalidRequestError,
}
# A server that refuses a TLS handshake closes the connection, and gRPC then says only one of these.
_HANG_UPS = ("Socket closed", "Connection reset", "Broken pipe", "End of TCP stream")
_NO_LISTENER = ("Connection refused", "No such file or directory")
_SILENCE = ("ping timeout", "watchdog timeout", "timed out", "timeout occurred")
_NO_HOST = ("resolution failed", "errors resolving", "no route to host", "network is unreachable")


def from_rpc_error(error: Any, endpoint: Endpoint) -> GpuStatsError:
    """Return the GpuStatsError for an error from `grpc` or `grpc.aio`.

    The errors of the two APIs have the same methods, but no common base class declares them.
    """
    status, message = error.code(), error.details() or ""
    trailers = error.trailing_metadata() or ()
    if not (code := next((value for key, value in trailers if key == CODE_TRAILER), None)):
        message = _transport_message(status, message, endpoint)
    kind = _CLASSES_BY_CODE.get(code or "") or _CLASSES_BY_STATUS.get(status, GpuStatsError)
    converted = kind(message, status, code)
    converted.__cause__ = error  # Watches and leases pass their errors on without raising them.
    return converted


def timed_out(address: str) -> GpuStatsError:
    """Return the error for a server that did not answer before the deadline."""
    return UnavailableError(f"{address} did not answer in time.", StatusCode.DEADLINE_EXCEEDED)


def stream_ended(address: str) -> GpuStatsError:
    """Return the error for a stream that ended with OK, although it should never end."""
    return UnavailableError(f"{address} ended the stream.", StatusCode.UNAVAILABLE)


def _transport_message(status: StatusCode, details: str, endpoint: Endpoint) -> str:
    """Return the words for a call that gRPC itself failed."""
    if status == StatusCode.DEADLINE_EXCEEDED:
        return str(timed_out(endpoint.address))
    if status == StatusCode.UNIMPLEMENTED:
        return (
            f"The server at {endpoint.address} is too old for this call. Upgrade gpustat-svc there."
        )
    if status != StatusCode.UNAVAILABLE:
        return f"The call to {endpoint.address} failed with {status.name}: {details}"
    # gRPC puts the useful part, such as "Connection refused", at the end of a long message.
    _, failed_to_connect, cause = details.rpartition("last error: ")
    cause = cause.removeprefix(f"{status.name}: ").removeprefix("UNKNOWN: ")
    cause = cause.rpartition("Failed to connect to remote host: ")[2]
    if failed_to_connect and endpoint.lacks and any(words in cause for words in _HANG_UPS):
        cause += f". The server may need {endpoint.lacks}."
    elif any(words in cause for words in _HANG_UPS):
        cause = "The server closed the connection."
    elif any(words in cause.lower() for words in _SILENCE):
        cause = "The server does not answer. It may be frozen, or the network may be down."
    elif "WRONG_VERSION_NUMBER" in cause:
        cause = "The server does not use TLS, but this client is set up for it."
    elif reason := next((words for words in _NO_LISTENER if words in cause), None):
        cause = f"{reason}. Start `gpustat-svc serve` there, or check the address."
    elif any(words in cause.lower() for words in _NO_HOST):
        cause = f"{cause.rstrip('.')}. Check the address."
    return f"Cannot reach {endpoint.address}: {cause}"
