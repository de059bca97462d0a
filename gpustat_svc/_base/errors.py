"""The service's exceptions, and every code that the API can return.

Codes are part of the API, so one is never renamed or removed. The docs give the meaning of each.
"""

from enum import Enum, auto

# The gRPC trailer in which a failed call carries its code.
CODE_TRAILER = "gpustat-code"


class _NamedEnum(str, Enum):
    """An enum whose members are their own names, like StrEnum in Python 3.11."""

    @staticmethod
    def _generate_next_value_(name: str, *_arguments: object) -> str:
        return name

    __str__ = str.__str__


class Code(_NamedEnum):
    """The code of a failed call or of a `Finding`. An outage is reported as both."""

    # Requests that are refused.
    BAD_REQUEST = auto()
    DEVICE_AMBIGUOUS = auto()
    DEVICE_NOT_FOUND = auto()
    TOO_MANY_STREAMS = auto()
    READ_ONLY = auto()
    NO_ROOM = auto()
    RECOVERING = auto()
    NEVER_FITS = auto()
    LEASE_LOST = auto()
    LEASE_TAKEN_OVER = auto()
    NO_READING = auto()
    SHUTTING_DOWN = auto()
    INTERNAL = auto()

    # Outages, in which the driver cannot be read.
    NVML_NOT_FOUND = auto()
    DRIVER_NOT_LOADED = auto()
    DRIVER_MISMATCH = auto()
    DRIVER_DENIED = auto()
    NVML_FAILED = auto()
    NVML_STARTING = auto()
    NVML_UNRESPONSIVE = auto()
    NO_GPUS = auto()
    NO_GPU_READABLE = auto()
    WORKER_DIED = auto()
    WORKERS_STUCK = auto()
    PAUSED = auto()

    # Findings about how the driver is read.
    SLOW_START = auto()
    SAMPLER_SLOWED = auto()
    SAMPLER_CRASHED = auto()
    SAMPLER_DISABLED = auto()

    # Findings about CUDA_VISIBLE_DEVICES.
    ENTRY_INVALID = auto()
    ENTRY_ABSENT = auto()
    ENTRY_AMBIGUOUS = auto()
    ENTRY_REPEATED = auto()
    RULES_DISAGREE = auto()
    CUDA_ORDER_UNCERTAIN = auto()

    # Findings about CDI specs and containers.
    NVML_NOT_MOUNTED = auto()
    MOUNT_SOURCE_MISSING = auto()
    DRIVER_VERSION_STALE = auto()
    NVML_SONAME_MISSING = auto()
    NVML_SONAME_NEEDS_HOOK = auto()
    HOOK_MISSING = auto()
    NVML_NOT_ON_PATH = auto()
    LIBRARY_NOT_MOUNTED = auto()
    DEVICE_NODE_MISSING = auto()
    DEVICE_NUMBER_STALE = auto()
    UVM_NOT_IN_SPEC = auto()
    NODE_NOT_IN_SPEC = auto()
    DEVICE_SET_STALE = auto()
    CDI_NOT_INJECTED = auto()
    NO_GPU_REQUESTED = auto()
    SPEC_INVALID = auto()
    DEVICE_CONFLICT = auto()
    SPEC_IGNORED = auto()
    SPEC_NONCONFORMING = auto()
    SPEC_SHADOWED = auto()
    SPEC_NOT_SCANNED = auto()
    SPEC_NOT_PORTABLE = auto()
    NO_SPECS = auto()
    GVISOR_NO_NVPROXY = auto()
    GVISOR_SOCKET_MOUNT = auto()
    GVISOR_HOOK_FAILS = auto()
    GVISOR_MIG_UNSUPPORTED = auto()
    GVISOR_DRIVER_UNSUPPORTED = auto()
    DEVICES_CLEARED = auto()
    GVISOR_HOOK_SKIPPED = auto()
    NODE_NOT_PROXIED = auto()
    GVISOR_ADDS_GPUS = auto()
    NOT_CHECKED = auto()

    # Findings about time-slicing.
    REPLICAS_EXCEED_PHYSICAL = auto()
    SOURCES_DISAGREE = auto()
    PLUGIN_CONFIG_IGNORED = auto()
    PLUGIN_CONFIG_INVALID = auto()
    PLUGIN_CONFIG_UNREADABLE = auto()
    NODE_LABELS_INVALID = auto()
    NODE_LABELS_UNREADABLE = auto()
    KUBELET_UNREACHABLE = auto()
    RESOURCE_UNMATCHED = auto()
    NOTHING_ADVERTISED = auto()
    NO_SHARING_SOURCE = auto()
    PLACEMENT_UNKNOWN = auto()
    PROCESSES_UNIDENTIFIED = auto()

    # Findings about hearing XIDs, and about the state database.
    XIDS_UNHEARD = auto()
    KERNEL_LOG_UNREADABLE = auto()
    XID_NOT_UNDERSTOOD = auto()
    STATE_DAMAGED = auto()
    STATE_TOO_NEW = auto()
    STATE_UNAVAILABLE = auto()


class ConditionCode(_NamedEnum):
    """The code of a `Condition`, unless that is XID_ or SXID_ followed by a number."""

    GPU_LOST = auto()
    UNRESPONSIVE = auto()
    ACCESS_DENIED = auto()
    RECOVERY_REQUIRED = auto()
    ROW_REMAP_FAILED = auto()
    ROW_REMAP_PENDING = auto()
    ECC_UNCORRECTED = auto()
    THERMAL_SLOWDOWN = auto()
    POWER_BRAKE = auto()
    DEVICE_GONE = auto()
    GPU_UNAVAILABLE = auto()
    CORDONED = auto()
    HEALTH_CHECK_FAILED = auto()
    IMEX_RECOVERY = auto()
    FABRIC_NOT_READY = auto()
    FABRIC_FAILED = auto()
    FABRIC_DEGRADED = auto()
    NVLINK_DOWN = auto()
    PAGE_RETIREMENT_PENDING = auto()
    REPAIR_PENDING = auto()
    VGPU_UNLICENSED = auto()
    FAULTS_UNKNOWN = auto()
    GPU_MISSING = auto()
    MIG_ENABLED = auto()


class EventCode(_NamedEnum):
    """The code of an `Event`, unless it is that of an XID, an outage or a health state."""

    FAULTS_CLEARED = auto()
    DRIVER_RECOVERED = auto()
    CORDONED = auto()
    UNCORDONED = auto()
    LEASE_GRANTED = auto()
    LEASE_RECLAIMED = auto()
    LEASE_RELEASED = auto()
    LEASE_OVERRUN = auto()
    LEASE_INTRUDED = auto()
    PROCESS_ENDED = auto()
    IDLE_TOO_LONG = auto()


class VerdictCode(_NamedEnum):
    """The code of a `Verdict`: why a demand does not fit on one device."""

    TOO_SMALL = auto()
    MEMORY_UNKNOWN = auto()
    MIG_ENABLED = auto()
    UNHEALTHY = auto()
    PROHIBITED = auto()
    NO_READING = auto()
    FILTERED = auto()
    BUSY = auto()
    USE_UNKNOWN = auto()
    QUEUED = auto()
    RECOVERING = auto()


# The gRPC status of every code that can end a call. Statuses are given by name so that commands
# which make no call can import this module without loading gRPC.
GRPC_STATUSES = {
    Code.BAD_REQUEST: "INVALID_ARGUMENT",
    Code.DEVICE_AMBIGUOUS: "INVALID_ARGUMENT",
    Code.DEVICE_NOT_FOUND: "NOT_FOUND",
    Code.TOO_MANY_STREAMS: "RESOURCE_EXHAUSTED",
    Code.READ_ONLY: "PERMISSION_DENIED",
    Code.NO_ROOM: "RESOURCE_EXHAUSTED",
    Code.RECOVERING: "RESOURCE_EXHAUSTED",
    Code.NEVER_FITS: "FAILED_PRECONDITION",
    Code.LEASE_LOST: "ABORTED",
    Code.LEASE_TAKEN_OVER: "ABORTED",
    Code.INTERNAL: "INTERNAL",
    Code.NO_READING: "UNAVAILABLE",
    Code.SHUTTING_DOWN: "UNAVAILABLE",
    Code.NOT_CHECKED: "UNAVAILABLE",
    Code.NVML_NOT_FOUND: "UNAVAILABLE",
    Code.DRIVER_NOT_LOADED: "UNAVAILABLE",
    Code.DRIVER_MISMATCH: "UNAVAILABLE",
    Code.DRIVER_DENIED: "UNAVAILABLE",
    Code.NVML_FAILED: "UNAVAILABLE",
    Code.NVML_STARTING: "UNAVAILABLE",
    Code.NVML_UNRESPONSIVE: "UNAVAILABLE",
    Code.NO_GPUS: "UNAVAILABLE",
    Code.NO_GPU_READABLE: "UNAVAILABLE",
    Code.WORKER_DIED: "UNAVAILABLE",
    Code.WORKERS_STUCK: "UNAVAILABLE",
    Code.PAUSED: "UNAVAILABLE",
}


class ServiceError(Exception):
    """The reason why a call fails. The caller receives its code, status and message."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = GRPC_STATUSES[code]


class StartError(Exception):
    """The reason why a server cannot start with the options that it was given."""


class InputError(Exception):
    """The reason why a file cannot be used.

    The message is a clause with the location first, such as "line 3: 'kind' is given twice".
    """


def bad_request(message: str) -> ServiceError:
    return ServiceError(Code.BAD_REQUEST, message)
