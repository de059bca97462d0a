"""What a sampler works with: the GPU being read, and the translation of NVML's errors."""

import ctypes
import time
from collections.abc import Callable, Set
from typing import Any

import pynvml

from gpustat_svc.agent import conditions
from gpustat_svc.v1 import snapshot_pb2 as pb

Handle = Any  # An opaque NVML pointer.

# ValueError covers text that is not UTF-8, impossible values, and values that protobuf rejects.
# Some drivers return names that are not UTF-8: https://github.com/wookayin/gpustat/issues/170
NVML_FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, ValueError)

# These bounds reject the all-ones values that NVML returns for "unknown".
MAX_BYTES = 1 << 50
MAX_COUNTER = (1 << 63) - 1

_MISSING_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: pb.MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: pb.MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: pb.MISSING_REASON_UNSUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION: pb.MISSING_REASON_DENIED,
    pynvml.NVML_ERROR_TIMEOUT: pb.MISSING_REASON_TIMED_OUT,
}
# The member of the nvmlValue_t union for each nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class GpuLostError(Exception):
    """The GPU fell off the bus during a read, so the values read before must be dropped too."""


def nvml_code(error: BaseException) -> int | None:
    return error.value if isinstance(error, pynvml.NVMLError) else None


def missing_reason(error: BaseException) -> pb.MissingReason.ValueType:
    return _MISSING_REASONS.get(nvml_code(error), pb.MISSING_REASON_FAILED)


def address_of(handle: Handle) -> int | None:
    """Return a value by which two handles can be compared."""
    return ctypes.cast(handle, ctypes.c_void_p).value


def within(value: int, low: int, high: int) -> int:
    """Return the value, or raise ValueError if it is outside these inclusive bounds."""
    if not low <= value <= high:
        raise ValueError(f"{value} is impossible")
    return value


def field_number(value: Any) -> int:
    """Return the number in an nvmlFieldValue_t, or raise the NVMLError that it holds."""
    if value.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # The driver predates the field.
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if value.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(value.nvmlReturn)
    member = _VALUE_MEMBERS[within(value.valueType, 0, len(_VALUE_MEMBERS) - 1)]
    number: int = getattr(value.value, member)
    return number


def with_fallback(new: Callable[[], Any], old: Callable[[], Any]) -> Any:
    """Return the result of `new`, or that of `old` on a driver where `new` fails."""
    try:
        return new()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return old()


class Probe:
    """One read of one GPU, which samplers fill in step by step.

    Each step is a `with probe.step(field):` block. If it fails, the block swallows the error and
    lists the field in `Gpu.missing`. Another thread watches the count of steps, to tell a slow
    read from a stuck one.
    """

    def __init__(self, index: int, fields: Set[str]) -> None:
        self.gpu = pb.Gpu(index=index)
        self.fields = fields  # Those that the server asked for.
        self.due: set[str] = set()  # The names of the samplers that those fields need.
        # What samplers keep from one read of this GPU to the next, under keys of their own.
        self.kept: dict[str, Any] = {}
        # The IDs for nvmlDeviceGetFieldValues, each with its scope, such as the number of a link.
        self.field_scopes: dict[int, int] = {}
        self.handle: Handle = None
        self.mig_handles: dict[str, Handle] = {}  # By UUID.
        self.step_count = 1  # The first is to look up the handle.
        self.success_count = 0  # The steps that did not fail.
        self.last_step_at = time.monotonic()
        self._step_path = ""
        self._step_is_optional = False
        self._field_values: dict[int, Any] = {}

    def step(self, field: str = "", *, optional: bool = False) -> "Probe":
        """Return the context manager for a step that reads the field at this path within `Gpu`.

        Nothing is listed as missing if there is no field, or if an optional step is unsupported.
        """
        self._step_path, self._step_is_optional = field, optional
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        self.step_count += 1
        self.last_step_at = time.monotonic()
        if not isinstance(error, NVML_FAILURES):
            self.success_count += 1
            return False
        code = nvml_code(error)
        if code == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise GpuLostError from error
        if code == pynvml.NVML_ERROR_RESET_REQUIRED:
            self.add_condition(conditions.RESET_REQUIRED)
        reason = missing_reason(error)
        is_excused = self._step_is_optional and reason == pb.MISSING_REASON_UNSUPPORTED
        if self._step_path and not is_excused:
            self.add_missing(self._step_path, reason)
        return True

    def add_missing(self, field: str, reason: pb.MissingReason.ValueType) -> None:
        if all(missing.field != field for missing in self.gpu.missing):
            self.gpu.missing.add(field=field, reason=reason)

    def add_condition(self, condition: pb.Condition) -> None:
        if all(known.code != condition.code for known in self.gpu.health.conditions):
            self.gpu.health.conditions.append(condition)

    def field_value(self, field_id: int, low: int, high: int) -> int:
        """Return one of the NVML field values that the samplers declare. Raises NVMLError.

        The first use fetches all of them, in one call to the driver.
        """
        if field_id not in self._field_values:
            values = pynvml.nvmlDeviceGetFieldValues(self.handle, list(self.field_scopes.items()))
            self._field_values = dict(zip(self.field_scopes, values, strict=True))
        return int(within(field_number(self._field_values[field_id]), low, high))
