"""Builds requests from Python's own types. Judging the values is left to the server."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration

from gpustat_svc.common import identity
from gpustat_svc.v1.capacity_pb2 import PLACEMENT_PACK, PLACEMENT_SPREAD, Demand
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, PreviewInjectionRequest
from gpustat_svc.v1.snapshot_pb2 import GpuFilter, Workload

MAX_TIMEOUT_SECONDS = 366 * 86400

Devices = Iterable[int | str] | int | str
Fields = Iterable[str] | str
OciConfig = Mapping[str, Any] | str
Owner = Workload | int
Seconds = float | timedelta


def gpu_filter(
    devices: Devices,
    min_free_bytes: int | None,
    max_utilization_percent: int | None,
    healthy_only: bool,
) -> GpuFilter:
    return GpuFilter(
        devices=entries(devices),
        min_free_bytes=min_free_bytes,
        max_utilization_percent=max_utilization_percent,
        healthy_only=healthy_only,
    )


def entries(value: Devices) -> list[str]:
    """A bare string is a comma-separated list, never a list of its characters."""
    if isinstance(value, int | str):
        return [entry.strip() for entry in str(value).split(",")]
    return [str(entry) for entry in value]


def deadline_seconds(timeout: Seconds, name: str = "timeout") -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise ValueError(f"{name} is {timeout!r}; give seconds above 0, and at most a year.")
    return seconds


def duration(value: Seconds | None) -> Duration | None:
    if value is None:
        return None
    message = Duration()
    message.FromTimedelta(value if isinstance(value, timedelta) else timedelta(seconds=value))
    return message


def runtime_of(value: Runtime | str | None) -> Runtime | None:
    return Runtime(name=value) if isinstance(value, str) else value


def preview_request(
    devices: Fields, oci_config: OciConfig | None, runtime: Runtime | str | None, check_only: bool
) -> PreviewInjectionRequest:
    return PreviewInjectionRequest(
        devices=entries(devices),
        oci_config_json=json.dumps(dict(oci_config))
        if isinstance(oci_config, Mapping)
        else oci_config or "",
        runtime=runtime_of(runtime),
        check_only=check_only,
    )


def demand(
    memory_bytes: int | None, gpu_count: int, selection: GpuFilter, spread: bool, allow_mig: bool
) -> Demand:
    wanted = Demand(
        gpu_count=gpu_count,
        filter=selection,
        placement=PLACEMENT_SPREAD if spread else PLACEMENT_PACK,
        allow_mig=allow_mig,
    )
    if memory_bytes is None:
        wanted.whole_device = True
    else:
        wanted.memory_bytes = memory_bytes
    return wanted


def lease_request(
    wanted: Demand, holder: str | None, owner: Owner | None, wait: bool | Seconds
) -> HoldLeaseRequest:
    request = HoldLeaseRequest(
        demand=wanted, holder=holder or identity.holder_name(), wait=bool(wait)
    )
    if isinstance(owner, Workload):
        request.workload.CopyFrom(owner)
    else:
        request.process.CopyFrom(identity.process_ref(os.getpid() if owner is None else owner))
    return request
