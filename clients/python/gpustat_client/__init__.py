"""Python clients for gpustat-svc, the per-node gRPC service for NVIDIA GPUs.

    with Client() as client:
        for row in to_rows(client.snapshot()):
            print(row["index"], row["memory.free_bytes"])

The names in `__all__` are the public API. Results are protobuf messages, in which an unknown value
reads as 0 unless you ask `HasField`. `to_rows` gives None for it instead.
"""

from gpustat_client._async_client import AsyncClient
from gpustat_client._client import Client
from gpustat_client._errors import (
    GpuStatsError,
    InvalidRequestError,
    LeaseLostError,
    NeverFitsError,
    NoRoomError,
    UnavailableError,
)
from gpustat_client._fleet import Fleet
from gpustat_client._held_lease import AsyncHeldLease, HeldLease
from gpustat_client._node_stream import NodeState
from gpustat_client._rows import to_rows
from gpustat_client._tls import Tls
from gpustat_svc.v1.capacity_pb2 import Verdict, Waiting
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.events_pb2 import Event, EventKind
from gpustat_svc.v1.finding_pb2 import Finding, Severity
from gpustat_svc.v1.gpu_stats_pb2 import (
    FindFitResponse,
    GetConfigResponse,
    ListEventsResponse,
    PreviewInjectionResponse,
    WatchEventsResponse,
)
from gpustat_svc.v1.snapshot_pb2 import (
    Activity,
    Clocks,
    ComputeMode,
    Condition,
    ErrorCounts,
    Fabric,
    Gpu,
    Health,
    HealthState,
    Link,
    LinkKind,
    Memory,
    MigDevice,
    Missing,
    MissingReason,
    NvLink,
    Pcie,
    Power,
    Process,
    RemappedRows,
    Sharing,
    Snapshot,
    Summary,
    Tenant,
    Thermal,
    Topology,
    UnifiedMemory,
    Utilization,
    Waiter,
    Workload,
    Xid,
)
from gpustat_svc.v1.usage_pb2 import GetUsageResponse, Usage

__all__ = [
    "Activity",
    "AsyncClient",
    "AsyncHeldLease",
    "Client",
    "Clocks",
    "ComputeMode",
    "Condition",
    "ErrorCounts",
    "Event",
    "EventKind",
    "Fabric",
    "FindFitResponse",
    "Finding",
    "Fleet",
    "GetConfigResponse",
    "GetUsageResponse",
    "Gpu",
    "GpuStatsError",
    "Health",
    "HealthState",
    "HeldLease",
    "InvalidRequestError",
    "LeaseLostError",
    "Link",
    "LinkKind",
    "ListEventsResponse",
    "Memory",
    "MigDevice",
    "Missing",
    "MissingReason",
    "NeverFitsError",
    "NoRoomError",
    "NodeState",
    "NvLink",
    "Pcie",
    "Power",
    "PreviewInjectionResponse",
    "Process",
    "RemappedRows",
    "Runtime",
    "Severity",
    "Sharing",
    "Snapshot",
    "Summary",
    "Tenant",
    "Thermal",
    "Tls",
    "Topology",
    "UnavailableError",
    "UnifiedMemory",
    "Usage",
    "Utilization",
    "Verdict",
    "Waiter",
    "Waiting",
    "WatchEventsResponse",
    "Workload",
    "Xid",
    "to_rows",
]
