"""The messages between the server and its NVML worker, which pass over a socket pair.

They are plain values, so that the worker needs no protobuf. The server sends a request with a
number, some jobs and a time limit, and closes the socket to make the worker exit. The worker runs
the jobs in order until then, drops the rest, and sends a REPORT. A new request cancels the jobs of
the last one, so a request without jobs gets a report at once, even while a call hangs.
"""

import marshal
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

REPORT = "report"  # It has the number of the last request that has ended, the samples and calls.
EVENT = "event"  # It has a GPU's UUID and an XID, or None if the GPU has become unavailable.
CHANGE = "change"  # A GPU's recovery action has changed.

# The two samplers that are of no single GPU have these in place of an NVML index.
DRIVER, TOPOLOGY = -1, -2
# A job is a sampler's name and an index. That of the topology is followed by the GPUs' indices.
Job = tuple[Any, ...]

_LENGTH = struct.Struct("<I")


class Sample(NamedTuple):
    """The result of one job."""

    sampler: str
    nvml_index: int
    at: float  # When the job began, on the monotonic clock.
    seconds: float
    values: dict[str, Any]  # By their paths within `Gpu`.
    # Why other paths have no value: the name of a MissingReason, or LOST or RESET_REQUIRED.
    missing: dict[str, str]
    is_final: bool = False  # The result cannot change, so the job need not run again.


class Call(NamedTuple):
    """A job that is inside the driver."""

    sampler: str
    nvml_index: int
    since: float  # When its current NVML call began.


class Report(NamedTuple):
    """The jobs that have ended since the last report, and those that are still running."""

    samples: list[Sample]
    calls: list[Call]


class WorkerDiedError(Exception):
    """The worker has exited or is frozen. `how` completes a sentence about it."""

    def __init__(self, how: str, output: str = "", crashed_job: Job | None = None) -> None:
        self.how = how
        self.output = output  # The end of what it printed, such as a stack trace.
        self.crashed_job = crashed_job


class Worker(Protocol):
    """The server's side of a worker. `WorkerProcess` is the real one, and documents it."""

    @property
    def alive(self) -> bool: ...

    async def run(self, jobs: Sequence[Job], seconds: float) -> Report: ...

    async def stop(self) -> None: ...


def frame(*message: Any) -> bytes:
    payload = marshal.dumps(message)
    return _LENGTH.pack(len(payload)) + payload


def take_frames(buffer: bytearray) -> Iterator[Any]:
    """Yield each complete message, and remove it from the buffer."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        message = marshal.loads(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield message
