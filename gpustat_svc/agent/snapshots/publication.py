"""A published snapshot, and its filtered views. Each view is serialized once for all callers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from gpustat_svc._base.errors import ServiceError
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.snapshots.projection import keep_only
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.selection import (
    select,
    selector_error,
    summarize,
)
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Condition, Gpu, Snapshot

# This limits the memory that callers with many different filters can use between two readings.
MAX_CACHE_ENTRIES = 512

K = TypeVar("K")
V = TypeVar("V")

# A GPU's health state and condition codes. A change in these is sent to streams at once.
HealthSummary = tuple[int, tuple[str, ...]]
HEALTHY: HealthSummary = (HEALTH_STATE_HEALTHY, ())
# The code of the node's outage, and its faults. A change in these is sent to all streams at once.
NodeSummary = tuple[str, tuple[Condition, ...]]


class View:
    """Some GPUs of a publication with some of their fields, as a serialized response."""

    def __init__(self, header: Snapshot, gpus: Sequence[Gpu], fields: tuple[str, ...]) -> None:
        self.indices = frozenset(gpu.index for gpu in gpus)
        # The responses of both snapshot calls have the same bytes.
        response = GetSnapshotResponse(snapshot=header)
        response.snapshot.summary.CopyFrom(summarize(gpus))
        response.snapshot.gpus.extend(gpus)
        for gpu in response.snapshot.gpus if fields else ():
            keep_only(gpu, fields)
        self.payload = response.SerializeToString()

    @cached_property
    def content(self) -> bytes:
        """The GPUs, error and faults without sample times, which `changes_only` compares."""
        snapshot = GetSnapshotResponse.FromString(self.payload).snapshot
        for gpu in snapshot.gpus:
            for sharing in (gpu.sharing, *(device.sharing for device in gpu.mig_devices)):
                if sharing.HasField("placement_time"):
                    sharing.ClearField("placement_time")
        content = Snapshot(gpus=snapshot.gpus, error=snapshot.error, recovering=snapshot.recovering)
        content.conditions.extend(snapshot.conditions)
        return content.SerializeToString()


class Publication:
    """A complete snapshot of the visible GPUs. Its messages are shared, and must not be changed."""

    def __init__(
        self,
        header: Snapshot,
        gpus: Sequence[Gpu],
        freshness: Freshness,
        previous: "Publication | None",
    ) -> None:
        self.header = header  # The snapshot without its GPUs and summary.
        self.gpus = gpus
        self.freshness = freshness
        self.started_at = freshness.started_at  # The sample time, on the monotonic clock.
        self.error_code = header.error.code
        health_summaries = {
            gpu.index: (gpu.health.state, tuple(c.code for c in gpu.health.conditions))
            for gpu in gpus
        }
        # An unchanged summary stays the same object, so thousands of streams can compare with `is`.
        unchanged = previous is not None and previous.health_summaries == health_summaries
        self.health_summaries: Mapping[int, HealthSummary] = (
            previous.health_summaries if previous and unchanged else health_summaries
        )
        node_summary = (self.error_code, tuple(header.conditions))
        self.node_summary: NodeSummary = (
            previous.node_summary
            if previous and previous.node_summary == node_summary
            else node_summary
        )
        self._views: dict[Query, View] = {}
        self._selector_errors: dict[tuple[str, ...], ServiceError | None] = {}

    def view(self, query: Query) -> View:
        """Return a query's response, which all callers with the same query share."""
        if view := self._views.get(query):
            return view
        return _store(self._views, query, View(self.header, select(self.gpus, query), query.fields))

    def selector_error(self, query: Query) -> ServiceError | None:
        """Return the error for a new call with this query. An open stream goes on regardless."""
        if query.devices not in self._selector_errors:
            _store(self._selector_errors, query.devices, selector_error(self.gpus, query))
        return self._selector_errors[query.devices]


def _store(cache: dict[K, V], key: K, value: V) -> V:
    if len(cache) >= MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value
