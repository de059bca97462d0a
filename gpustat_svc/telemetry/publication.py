"""A published snapshot, and its filtered views. Each view is serialized once for all callers."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from gpustat_svc.errors import ServiceError
from gpustat_svc.telemetry.projection import keep_only
from gpustat_svc.telemetry.query import Query
from gpustat_svc.telemetry.selection import select, selector_error, summarize
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Gpu, Snapshot

# This limits the memory that callers with many different filters can use between two readings.
MAX_VIEWS = 256

# A GPU's health state and condition codes. A change in these is sent to streams at once.
HealthSummary = tuple[int, tuple[str, ...]]
HEALTHY: HealthSummary = (HEALTH_STATE_HEALTHY, ())


class View:
    """The part of a publication that one query selects, as a serialized response."""

    def __init__(self, header: Snapshot, gpus: Sequence[Gpu], query: Query) -> None:
        self._visible = gpus
        self._query = query
        selected = select(gpus, query)
        self.indices = frozenset(gpu.index for gpu in selected)
        response = GetSnapshotResponse(snapshot=header)
        response.snapshot.summary.CopyFrom(summarize(selected))
        response.snapshot.gpus.extend(selected)
        if query.fields:
            for gpu in response.snapshot.gpus:
                keep_only(gpu, query.fields)
        # WatchSnapshotsResponse has the same one field, so these bytes serve both calls.
        self.payload = response.SerializeToString()

    @cached_property
    def selector_error(self) -> ServiceError | None:
        """The error for a new call with this query. An open stream goes on regardless."""
        return selector_error(self._visible, self._query)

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

    def view(self, query: Query) -> View:
        view = self._views.get(query)
        if view is None:
            if len(self._views) >= MAX_VIEWS:
                del self._views[next(iter(self._views))]
            view = self._views[query] = View(self.header, self.gpus, query)
        return view
