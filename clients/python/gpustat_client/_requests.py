"""Builds request messages from the arguments of the clients' methods.

The server validates the values, so that every client gets the same errors.
"""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_client import _lease_token
from gpustat_svc._base import identity
from gpustat_svc._base.quantities import parse_size
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1 import usage_pb2
from gpustat_svc.v1.capacity_pb2 import PLACEMENT_PACK, PLACEMENT_SPREAD, Demand
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.snapshot_pb2 import GpuFilter, Workload

MAX_TIMEOUT_SECONDS = 366 * 86400
MAX_LINGER_SECONDS = 3600

Devices = Iterable[int | str] | int | str
Fields = Iterable[str] | str
OciConfig = Mapping[str, Any] | str
Owner = Workload | int
Seconds = float | timedelta
Since = Seconds | datetime
Size = int | float | str


def timeout_seconds(timeout: Seconds, name: str = "timeout") -> float:
    """Return a timeout in seconds. Raises ValueError, naming the argument, if it is invalid."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float):
        raise ValueError(f"{name} is {timeout!r}; it must be a number of seconds or a timedelta.")
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise ValueError(f"{name} is {timeout!r}; it must be above 0 seconds and at most a year.")
    return seconds


def gpu_filter(
    devices: Devices,
    min_free_bytes: Size | None,
    max_percent: int | None,
    healthy_only: bool,
    model: str,
) -> GpuFilter:
    return GpuFilter(
        devices=_as_list(devices),
        min_free_bytes=None if min_free_bytes is None else _bytes(min_free_bytes, "min_free_bytes"),
        max_utilization_percent=max_percent,
        healthy_only=healthy_only,
        model=model,
    )


def demand(
    memory_bytes: Size | None, gpu_count: int, gpus: GpuFilter, spread: bool, allow_mig: bool
) -> Demand:
    """Return the demand for this much memory on each device, or for whole devices if it is None."""
    placement = PLACEMENT_SPREAD if spread else PLACEMENT_PACK
    message = Demand(gpu_count=gpu_count, filter=gpus, placement=placement, allow_mig=allow_mig)
    if memory_bytes is None:
        message.whole_device = True
    else:
        message.memory_bytes = _bytes(memory_bytes, "memory_bytes")
    return message


def snapshot(gpus: GpuFilter, fields: Fields, max_age: Seconds | None) -> pb.GetSnapshotRequest:
    return pb.GetSnapshotRequest(filter=gpus, fields=_as_list(fields), max_age=_duration(max_age))


def watch(
    gpus: GpuFilter, fields: Fields, interval: Seconds | None, changes_only: bool
) -> pb.WatchSnapshotsRequest:
    return pb.WatchSnapshotsRequest(
        filter=gpus,
        fields=_as_list(fields),
        interval=_duration(interval),
        changes_only=changes_only,
    )


def config(runtime: Runtime | str | None) -> pb.GetConfigRequest:
    return pb.GetConfigRequest(runtime=_runtime(runtime))


def preview_injection(
    devices: Fields, oci_config: OciConfig | None, runtime: Runtime | str | None, check_only: bool
) -> pb.PreviewInjectionRequest:
    text = json.dumps(dict(oci_config)) if isinstance(oci_config, Mapping) else oci_config
    return pb.PreviewInjectionRequest(
        devices=_as_list(devices),
        oci_config_json=text or "",
        runtime=_runtime(runtime),
        check_only=check_only,
    )


def lease(
    demand: Demand,
    holder: str | None,
    owner: Owner | None,
    wait: bool | Seconds,
    linger: Seconds | None,
) -> pb.HoldLeaseRequest:
    """Return a lease request. The calling process is the default holder and owner."""
    holder = holder or identity.holder_name()
    request = pb.HoldLeaseRequest(
        demand=demand, holder=holder, wait=bool(wait), linger=_linger(linger)
    )
    _set_owner(request, owner)
    return request


def reclaim(token: str, owner: Owner | None) -> pb.HoldLeaseRequest:
    """Return the request that takes over a token's lease."""
    request = _lease_token.decode(token)
    request.take_over = True
    if owner is None and request.HasField("owner"):
        request.owner_source = pb.OWNER_SOURCE_STORED
    else:
        _set_owner(request, owner)
    return request


def list_events(since: Since | None, devices: Devices) -> pb.ListEventsRequest:
    request = pb.ListEventsRequest(devices=_as_list(devices))
    _set_time(request.start_time, since, "since")
    return request


def watch_events(since: Since | None, devices: Devices, resume_token: str) -> pb.WatchEventsRequest:
    request = pb.WatchEventsRequest(devices=_as_list(devices), resume_token=resume_token)
    _set_time(request.start_time, since, "since")
    return request


def get_usage(since: Since | None, until: Since | None, by: str) -> usage_pb2.GetUsageRequest:
    groups = {"user": usage_pb2.USAGE_GROUP_USER, "namespace": usage_pb2.USAGE_GROUP_NAMESPACE}
    if by not in groups:
        raise ValueError(f'by is {by!r}; it must be "user" or "namespace".')
    request = usage_pb2.GetUsageRequest(group_by=groups[by])
    _set_time(request.start_time, since, "since")
    _set_time(request.end_time, until, "until")
    return request


def add_page(
    whole: pb.ListEventsResponse, page: pb.ListEventsResponse, request: pb.ListEventsRequest
) -> bool:
    """Add a page to the whole, set the request to the next, and return whether there is one."""
    whole.events.extend(page.events)
    whole.findings.extend(finding for finding in page.findings if finding not in whole.findings)
    request.page_token = page.next_page_token
    return bool(page.next_page_token)


def _set_time(field: Timestamp, value: Since | None, name: str) -> None:
    """Set a time that is given as a datetime, or as how long ago it was."""
    if isinstance(value, datetime):
        field.FromDatetime(value.astimezone())  # A naive time is a local one.
    elif value is not None:
        field.FromNanoseconds(time.time_ns() - int(timeout_seconds(value, name) * 1e9))


def _set_owner(request: pb.HoldLeaseRequest, owner: Owner | None) -> None:
    if owner is None:
        request.owner_source = pb.OWNER_SOURCE_DEFAULT
    if isinstance(owner, Workload):
        request.workload.CopyFrom(owner)
    else:
        request.process.CopyFrom(identity.process_ref(os.getpid() if owner is None else owner))


def _linger(linger: Seconds | None) -> Duration | None:
    """Return a linger, or None for none. The server would see a bad one only after the wait."""
    seconds = linger.total_seconds() if isinstance(linger, timedelta) else linger
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError(f"linger is {linger!r}; it must be a number of seconds or a timedelta.")
    if not 0 <= seconds <= MAX_LINGER_SECONDS:
        raise ValueError(f"linger is {linger!r}; it must be from 0 seconds to an hour.")
    return _duration(seconds or None)


def _as_list(value: Devices) -> list[str]:
    """Return the entries of a list argument. A single string is split at its commas."""
    if isinstance(value, int | str):
        return [entry.strip() for entry in str(value).split(",")]
    return [str(entry) for entry in value]


def _bytes(size: Size, name: str) -> int:
    """Return a size in whole bytes, rounded up. Raises ValueError, naming the argument."""
    try:
        return parse_size(size) if isinstance(size, str) else math.ceil(size)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name}: {error}") from error


def _duration(value: Seconds | None) -> Duration | None:
    if value is None:
        return None
    message = Duration()
    message.FromTimedelta(value if isinstance(value, timedelta) else timedelta(seconds=value))
    return message


def _runtime(value: Runtime | str | None) -> Runtime | None:
    return Runtime(name=value) if isinstance(value, str) else value
