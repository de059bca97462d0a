"""Turns NVML's failures into the API's terms, so that a bad field spares its GPU."""

import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

import pynvml

from gpustat_svc.sources import conditions
from gpustat_svc.v1.snapshot_pb2 import (
    MISSING_REASON_DENIED,
    MISSING_REASON_FAILED,
    MISSING_REASON_TIMED_OUT,
    MISSING_REASON_UNSUPPORTED,
    Condition,
    Gpu,
    MissingReason,
)

Handle = Any  # An opaque NVML pointer.

# ValueError covers text that is not UTF-8, impossible figures, and those that protobuf refuses.
FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, ValueError)

_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION: MISSING_REASON_DENIED,
    pynvml.NVML_ERROR_TIMEOUT: MISSING_REASON_TIMED_OUT,
}


class GpuLostError(Exception):
    """Ends the read of a GPU: what it said before it fell off the bus is no longer true."""


def code_of(error: BaseException) -> int | None:
    return error.value if isinstance(error, pynvml.NVMLError) else None


def reason_for(error: BaseException) -> MissingReason.ValueType:
    return _REASONS.get(code_of(error), MISSING_REASON_FAILED)


def within(value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise ValueError(f"{value} is impossible")
    return value


def newest(new: Callable[[], Any], old: Callable[[], Any]) -> Any:
    """Call `new`, or `old` on drivers that lack or refuse it."""
    try:
        return new()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return old()


class Probe:
    """One read of one GPU. A failure inside `with probe(field):` lists that field as missing.

    It also counts the steps taken, by which another thread tells a slow read from a stuck one.
    """

    def __init__(self, index: int) -> None:
        self.gpu = Gpu(index=index)
        self.step_count = 0
        self.failure_count = 0
        self.stepped_at = time.monotonic()
        self._field = ""
        self._optional = False

    def __call__(self, field: str, *, optional: bool = False) -> "Probe":
        """Begin a step. An `optional` one may be unsupported, and one with no field may fail."""
        self._field = field
        self._optional = optional
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, _type: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> bool:
        self.step_count += 1
        self.stepped_at = time.monotonic()
        if not isinstance(error, FAILURES):
            return False
        self.failure_count += 1
        if code_of(error) == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise GpuLostError from error
        if code_of(error) == pynvml.NVML_ERROR_RESET_REQUIRED:
            self.report(conditions.recovery_required("a GPU reset"))
        reason = reason_for(error)
        if self._field and not (self._optional and reason == MISSING_REASON_UNSUPPORTED):
            self.lacks(self._field, reason)
        return True

    def lacks(self, field: str, reason: MissingReason.ValueType) -> None:
        if all(missing.field != field for missing in self.gpu.missing):
            self.gpu.missing.add(field=field, reason=reason)

    def report(self, condition: Condition) -> None:
        if all(known.code != condition.code for known in self.gpu.health.conditions):
            self.gpu.health.conditions.append(condition)
