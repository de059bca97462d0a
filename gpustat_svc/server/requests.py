"""From a request's bytes to checked arguments.

Callers ask the same thing again and again, so each small request is parsed only once.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import DecodeError, Message

from gpustat_svc.errors import bad_request
from gpustat_svc.node.settings import MAX_INTERVAL, MIN_INTERVAL
from gpustat_svc.telemetry.query import Query, parse_query
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotRequest, WatchSnapshotsRequest

# Together these bound what the caches hold.
CACHED_REQUEST_COUNT = 256
CACHED_REQUEST_BYTES = 1024

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def _cached(parse: Callable[[bytes], T]) -> Callable[[bytes], T]:
    remembering = functools.lru_cache(CACHED_REQUEST_COUNT)(parse)
    return lambda raw: remembering(raw) if len(raw) <= CACHED_REQUEST_BYTES else parse(raw)


@_cached
def get_snapshot(raw: bytes) -> tuple[Query, float | None]:
    request = decode(GetSnapshotRequest, raw)
    max_age = _seconds(request.max_age) if request.HasField("max_age") else None
    if max_age is not None and max_age < 0:
        raise bad_request(f"max_age is {max_age:g}s; it cannot be negative.")
    return parse_query(request.filter, request.fields), max_age


@_cached
def watch_snapshots(raw: bytes) -> tuple[Query, float | None, bool]:
    request = decode(WatchSnapshotsRequest, raw)
    interval = _seconds(request.interval) if request.HasField("interval") else None
    if interval is not None and not MIN_INTERVAL <= interval <= MAX_INTERVAL:
        raise bad_request(
            f"interval is {interval:.10g}s; it must be from {MIN_INTERVAL:g}s to {MAX_INTERVAL:g}s."
        )
    return parse_query(request.filter, request.fields), interval, request.changes_only


def decode(kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise bad_request(f"The request is not a valid {kind.__name__}.") from None


def _seconds(duration: Duration) -> float:
    return duration.ToNanoseconds() / 1e9
