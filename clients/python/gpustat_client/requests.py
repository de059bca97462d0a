"""Builds requests from Python's own types. Judging the values is left to the server."""

import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration

from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest
from gpustat_svc.v1.snapshot_pb2 import GpuFilter

MAX_TIMEOUT = 366 * 86400

Devices = Iterable[int | str] | int | str
Fields = Iterable[str] | str
OciConfig = Mapping[str, Any] | str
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


def deadline_seconds(timeout: Seconds) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_TIMEOUT:
        raise ValueError(f"timeout is {timeout!r}; give seconds above 0, and at most a year.")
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
