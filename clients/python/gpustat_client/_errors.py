"""The client's exception, and its conversion from gRPC's errors."""

from typing import Any

import grpc

from gpustat_svc.errors import CODE_TRAILER


class GpuStatsError(Exception):
    """The error that is raised when a call fails.

    `str(error)` gives the cause, and a fix if the server knows one. That wording may change between
    releases, so programs should test `code` or `status` instead.

    Args:
        message: The text of the error.
        status: The gRPC status of the call. Also an attribute.
        code: The server's stable code, such as "NVML_NOT_FOUND", or None if the server did not
            answer. Also an attribute. docs/api.md lists the codes.
    """

    def __init__(self, message: str, status: grpc.StatusCode, code: str | None = None) -> None:
        super().__init__(message, status, code)  # Pickling rebuilds the error from all of `args`.
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


def from_rpc_error(error: Any, address: str) -> GpuStatsError:
    """Return the GpuStatsError for an error from `grpc` or `grpc.aio`.

    The errors of the two APIs have the same methods, but no common base class declares them.
    """
    status, details = error.code(), error.details() or ""
    for key, value in error.trailing_metadata() or ():
        if key == CODE_TRAILER:
            return GpuStatsError(details, status, value)
    if status == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out(address)
    if status == grpc.StatusCode.UNAVAILABLE:
        # gRPC puts the useful part, such as "Connection refused", at the end of a long message.
        cause = details.rpartition("last error: ")[2].removeprefix(f"{status.name}: ")
        return GpuStatsError(f"Cannot reach {address}: {cause.removeprefix('UNKNOWN: ')}", status)
    return GpuStatsError(f"The call to {address} failed with {status.name}: {details}", status)


def timed_out(address: str) -> GpuStatsError:
    """Return the error for a server that did not answer before the deadline."""
    return GpuStatsError(f"{address} did not answer in time.", grpc.StatusCode.DEADLINE_EXCEEDED)


def stream_ended(address: str) -> GpuStatsError:
    """Return the error for a stream that ended with OK, although it should never end."""
    return GpuStatsError(f"{address} ended the stream.", grpc.StatusCode.UNAVAILABLE)
