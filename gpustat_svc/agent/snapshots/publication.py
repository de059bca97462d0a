"""A published snapshot, and its filtered views. Each view is serialized once for all callers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from google.protobuf.wrappers_pb2 import BytesValue

from gpustat_svc._base.errors import ServiceError
from gpustat_svc.agent.snapshots.projection import keep_only
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.selection import (
    by_conditions,
    by_devices,
    selector_error,
    summarize,
)
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Gpu, Snapshot

# This limits the memory that callers with many different filters can use between two readings.
MAX_CACHE_ENTRIES = 512

K = TypeVar("K")
V = TypeVar("V")

# A GPU's health state and condition codes. A change in these is sent to streams at once.
HealthSummary = tuple[int, tuple[str, ...]]
HEALTHY: HealthSummary = (HEALTH_STATE_HEALTHY, ())


class View:
    """Some GPUs of a publication with some of their fields, as a serialized response."""

    def __init__(self, snapshot: bytes, indices: frozenset[int]) -> None:
        self.indices = indices
        # Like BytesValue, the responses of both snapshot calls have one field, with the number 1.
        self.payload = BytesValue(value=snapshot).SerializeToString()

    @cached_property
    def content(self) -> bytes:
        """The GPUs and error without their timestamps, which is what `changes_only` compares."""
        snapshot = GetSnapshotResponse.FromString(self.payload).snapshot
        for gpu in snapshot.gpus:
            for sharing in (gpu.sharing, *(device.sharing for device in gpu.mig_devices)):
                if sharing.HasField("placement_time"):
                    sharing.ClearField("placement_time")
        content = Snapshot(gpus=snapshot.gpus, error=snapshot.error, recovering=snapshot.recovering)
        return content.SerializeToString()


class Publication:
    """A complete snapshot of the visible GPUs. Its messages are shared, and must not be changed."""

    def __init__(
        self,
        header: Snapshot,
        gpus: Sequence[Gpu],
        started_at: float,
        previous: "Publication | None",
    ) -> None:
        self.header = header  # The snapshot without its GPUs and summary.
        self.gpus = gpus
        self.started_at = started_at  # The sample time, on the monotonic clock.
        self.error_code = header.error.code
        health_summaries = {
            gpu.index: (gpu.health.state, tuple(c.code for c in gpu.health.conditions))
            for gpu in gpus
        }
        # An unchanged mapping stays the same object, so thousands of streams can compare with `is`.
        unchanged = previous is not None and previous.health_summaries == health_summaries
        self.health_summaries: Mapping[int, HealthSummary] = (
            previous.health_summaries if previous and unchanged else health_summaries
        )
        self._views: dict[Query, View] = {}
        self._views_by_outcome: dict[tuple[object, ...], View] = {}
        self._named: dict[tuple[str, ...], Sequence[Gpu]] = {}
        self._selector_errors: dict[tuple[str, ...], ServiceError | None] = {}
        self._serialized_parts: dict[tuple[object, ...], bytes] = {}

    def view(self, query: Query) -> View:
        """Return a query's response. Queries that select the same GPUs and fields share one."""
        if view := self._views.get(query):
            return view
        if (named := self._named.get(query.devices)) is None:
            named = _store(self._named, query.devices, by_devices(self.gpus, query.devices))
        selected = by_conditions(named, query)
        # A GPU that has only some of its MIG devices is a copy, so it is known by their UUIDs.
        keys = tuple(id(gpu) if id(gpu) in self._ids else _mig_key(gpu) for gpu in selected)
        if not (view := self._views_by_outcome.get((keys, query.fields))):
            view = self._new_view(selected, keys, query.fields)
            _store(self._views_by_outcome, (keys, query.fields), view)
        return _store(self._views, query, view)

    def selector_error(self, query: Query) -> ServiceError | None:
        """Return the error for a new call with this query. An open stream goes on regardless."""
        if query.devices not in self._selector_errors:
            _store(self._selector_errors, query.devices, selector_error(self.gpus, query))
        return self._selector_errors[query.devices]

    @cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self.gpus))

    def _new_view(
        self, gpus: Sequence[Gpu], keys: tuple[object, ...], fields: tuple[str, ...]
    ) -> View:
        # Serialized messages can be joined to merge them, so each part is serialized only once.
        parts = self._serialized_parts
        if (start := parts.get((keys,))) is None:
            summary = Snapshot(summary=summarize(gpus)).SerializeToString()
            start = _store(parts, (keys,), self.header.SerializeToString() + summary)
        pieces = [start]
        for gpu, key in zip(gpus, keys, strict=True):
            if (piece := parts.get((key, fields))) is None:
                alone = Snapshot(gpus=[gpu])
                if fields:
                    keep_only(alone.gpus[0], fields)
                piece = _store(parts, (key, fields), alone.SerializeToString())
            pieces.append(piece)
        return View(b"".join(pieces), frozenset(gpu.index for gpu in gpus))


def _mig_key(gpu: Gpu) -> tuple[str, ...]:
    return gpu.uuid, *(device.uuid for device in gpu.mig_devices)


def _store(cache: dict[K, V], key: K, value: V) -> V:
    if len(cache) >= MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value
