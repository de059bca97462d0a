"""Builds requests from Python's own types. Judging the values is left to the server."""

from collections.abc import Iterable
from datetime import timedelta

from google.protobuf.duration_pb2 import Duration

from gpustat_svc.v1.snapshot_pb2 import GpuFilter

Devices = Iterable[int | str] | int | str
Fields = Iterable[str] | str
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


def duration(value: Seconds | None) -> Duration | None:
    if value is None:
        return None
    message = Duration()
    message.FromTimedelta(value if isinstance(value, timedelta) else timedelta(seconds=value))
    return message
