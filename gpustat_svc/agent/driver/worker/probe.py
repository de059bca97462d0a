"""What a sampler works with: the GPU being read, and the translation of NVML's errors."""

import ctypes
from collections.abc import Callable, Collection, Mapping
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import pynvml

Handle = Any  # An opaque NVML pointer.
T = TypeVar("T")

# ValueError covers impossible values, and names that are not UTF-8, which some drivers return:
# https://github.com/wookayin/gpustat/issues/170
NVML_FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, ValueError)

# These bounds reject the all-ones values that NVML returns for "unknown".
MAX_BYTES = 1 << 50
MAX_COUNTER = (1 << 63) - 1
MAX_32_BIT_COUNTER = (1 << 32) - 2

_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: "UNSUPPORTED",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "UNSUPPORTED",
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: "UNSUPPORTED",
    pynvml.NVML_ERROR_NO_PERMISSION: "DENIED",
    pynvml.NVML_ERROR_TIMEOUT: "TIMED_OUT",
    pynvml.NVML_ERROR_GPU_IS_LOST: "LOST",
    pynvml.NVML_ERROR_RESET_REQUIRED: "RESET_REQUIRED",
}
# The member of the nvmlValue_t union for each nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

# Each sampler by its name. One returns True if what it has read cannot change.
SAMPLERS: dict[str, Callable[..., bool | None]] = {}


def sampler(function: Callable[..., bool | None]) -> Callable[..., bool | None]:
    """Register a function as the sampler of that name in driver/table.py."""
    SAMPLERS[function.__name__] = function
    return function


class Probe:
    """One GPU, what samplers remember of it, and the result of the sampler that is running."""

    def __init__(self, index: int, node: Any) -> None:
        self.index = index
        self.node = node  # The `Runner`, for the few samplers that need more than one GPU.
        self.handle: Handle = None  # None while it cannot be looked up.
        self.uuid = ""
        self.kept: dict[str, Any] = {}  # What samplers keep between runs, under keys of their own.
        self.values: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        self.running = ""  # The name of the sampler that is running, if any.
        self.call_began_at = 0.0

    def call(self, field: str, query: Callable[[], T], *, optional: bool = False) -> T | None:
        """Return the result of a query, or None after listing the field as missing if it fails.

        Nothing is listed if there is no field, or if an optional query is unsupported.
        """
        self.call_began_at = monotonic()
        try:
            return query()
        except NVML_FAILURES as error:
            if field and not (optional and reason_of(error) == "UNSUPPORTED"):
                self.missing.setdefault(field, reason_of(error))
            return None

    def read(self, field: str, query: Callable[[], Any]) -> None:
        """Set the field at this path within `Gpu` to the result of a query, unless that fails."""
        self.call_began_at = monotonic()
        try:
            self.values[field] = query()
        except NVML_FAILURES as error:
            self.missing[field] = reason_of(error)

    def read_field_values(self, wanted: Mapping[str, "FieldValue"]) -> None:
        """Set each field from one of NVML's field values, all of which come with one call."""
        self.call_began_at = monotonic()
        try:
            found = field_values(self.handle, wanted.values())
        except NVML_FAILURES as error:
            self.missing |= dict.fromkeys(wanted, reason_of(error))
            return
        for (field, (_id, _scope, low, high, factor)), value in zip(
            wanted.items(), found, strict=True
        ):
            try:
                self.values[field] = within(field_number(value), low, high) * factor
            except NVML_FAILURES as error:
                self.missing[field] = reason_of(error)


class FieldValue(NamedTuple):
    """One of the values that nvmlDeviceGetFieldValues offers."""

    field_id: int
    scope: int = 0
    low: int = 0
    high: int = MAX_COUNTER
    factor: float = 1  # From NVML's unit to the API's.


def plain(struct: Any) -> Any:
    """Return a struct with the layout of one of pynvml's.

    Those run Python code whenever a member is read or set, which costs more than most NVML calls.
    """
    return type(struct.__name__, (ctypes.Structure,), {"_fields_": struct._fields_})


def call_nvml(function: str, *arguments: Any) -> None:
    """Call a C function without pynvml's wrapper. Raises NVMLError."""
    if status := pynvml._nvmlGetFunctionPointer(function)(*arguments):
        raise pynvml.NVMLError(status)


_FieldValueStruct = plain(pynvml.c_nvmlFieldValue_t)


def field_values(gpu: Handle, wanted: Collection[FieldValue]) -> Any:
    """Return an nvmlFieldValue_t for each of these, from one call."""
    values = (_FieldValueStruct * len(wanted))(*[each[:2] for each in wanted])
    call_nvml("nvmlDeviceGetFieldValues", gpu, len(wanted), values)
    return values


def nvml_code(error: BaseException) -> int | None:
    return error.value if isinstance(error, pynvml.NVMLError) else None


def reason_of(error: BaseException) -> str:
    return _REASONS.get(nvml_code(error), "FAILED")


def unsupported() -> Exception:
    return pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)  # type: ignore[no-any-return]


def address_of(handle: Handle) -> bytes:
    """Return a value by which two handles can be compared."""
    return bytes(handle)


def within(value: int, low: int, high: int) -> int:
    """Return the value, or raise ValueError if it is outside these inclusive bounds."""
    if not low <= value <= high:
        raise ValueError(f"{value} is impossible")
    return value


def field_number(value: Any) -> int:
    """Return the number in an nvmlFieldValue_t, or raise the NVMLError that it holds."""
    if status := value.nvmlReturn:
        is_too_new = status == pynvml.NVML_ERROR_INVALID_ARGUMENT  # The driver predates the field.
        raise unsupported() if is_too_new else pynvml.NVMLError(status)
    member = _VALUE_MEMBERS[within(value.valueType, 0, len(_VALUE_MEMBERS) - 1)]
    return int(getattr(value.value, member))
