"""Decodes and validates serialized requests.

Callers tend to repeat the same snapshot request, so the result for each small request is cached.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gpustat_svc._base.errors import bad_request
from gpustat_svc.agent.settings import MAX_INTERVAL_SECONDS, MIN_INTERVAL_SECONDS
from gpustat_svc.agent.snapshots.query import Query, parse_query
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotRequest, WatchSnapshotsRequest

# Together, these limits bound the memory of each cache.
MAX_CACHED_REQUESTS = 256
MAX_CACHED_REQUEST_BYTES = 1024

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def _cache_small_requests(parse: Callable[[bytes], T]) -> Callable[[bytes], T]:
    cached = functools.lru_cache(MAX_CACHED_REQUESTS)(parse)
    return lambda raw: cached(raw) if len(raw) <= MAX_CACHED_REQUEST_BYTES else parse(raw)


@_cache_small_requests
def parse_get_snapshot(raw: bytes) -> tuple[Query, float | None]:
    """Return the query of a GetSnapshotRequest, and its `max_age` in seconds."""
    request = decode(GetSnapshotRequest, raw)
    max_age = request.max_age.ToNanoseconds() / 1e9 if request.HasField("max_age") else None
    if max_age is not None and max_age < 0:
        raise bad_request(f"max_age is {max_age:g}s; it cannot be negative.")
    return parse_query(request.filter, request.fields), max_age


@_cache_small_requests
def parse_watch_snapshots(raw: bytes) -> tuple[Query, float | None, bool]:
    """Return the query of a WatchSnapshotsRequest, its interval in seconds and `changes_only`."""
    request = decode(WatchSnapshotsRequest, raw)
    interval = request.interval.ToNanoseconds() / 1e9 if request.HasField("interval") else None
    if interval is not None and not MIN_INTERVAL_SECONDS <= interval <= MAX_INTERVAL_SECONDS:
        allowed = f"from {MIN_INTERVAL_SECONDS:g}s to {MAX_INTERVAL_SECONDS:g}s"
        raise bad_request(f"interval is {interval:.10g}s; it must be {allowed}.")
    return parse_query(request.filter, request.fields), interval, request.changes_only


def decode(message_type: type[M], raw: bytes) -> M:
    """Return a request as a message. Raises ServiceError if the bytes are not one of this type."""
    try:
        return message_type.FromString(raw)
    except DecodeError:
        raise bad_request(f"The request is not a valid {message_type.__name__}.") from None
