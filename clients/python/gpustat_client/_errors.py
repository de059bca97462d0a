"""The one error that a call raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from gpustat_svc.errors import CODE_TRAILER


class GpuStatsError(Exception):
    """A call failed. Its text says why, and where the server knows, what to do."""

    def __init__(self, message: str, status: grpc.StatusCode, code: str | None = None) -> None:
        super().__init__(message, status, code)
        self.status = status
        self.code = code
        """The server's stable code, such as NVML_NOT_FOUND. None if the server did not answer."""

    def __str__(self) -> str:
        return str(self.args[0])


@contextmanager
def translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error, address) from None


def from_rpc_error(error: Any, address: str) -> GpuStatsError:
    """Takes the errors of both the sync and the aio API, which share no type but these methods."""
    status, details = error.code(), error.details() or ""
    for key, value in error.trailing_metadata() or ():
        if key == CODE_TRAILER:
            return GpuStatsError(details, status, value)
    if status == grpc.StatusCode.DEADLINE_EXCEEDED:
        return no_answer(address)
    if status == grpc.StatusCode.UNAVAILABLE:
        cause = details.rpartition("last error: ")[2].removeprefix(f"{status.name}: ")
        return GpuStatsError(f"Cannot reach {address}: {cause.removeprefix('UNKNOWN: ')}", status)
    return GpuStatsError(f"The call to {address} failed with {status.name}: {details}", status)


def no_answer(address: str) -> GpuStatsError:
    return GpuStatsError(f"{address} did not answer in time.", grpc.StatusCode.DEADLINE_EXCEEDED)


def stream_ended(address: str) -> GpuStatsError:
    return GpuStatsError(f"{address} ended the stream.", grpc.StatusCode.UNAVAILABLE)
