"""One published snapshot, and its views: each computed and serialized once, for all callers."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from gpustat_svc.errors import ServiceError
from gpustat_svc.telemetry.projection import keep_only
from gpustat_svc.telemetry.query import Query
from gpustat_svc.telemetry.selection import select, selector_error, summarize
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# Bounds what callers with ever-changing filters can make us hold between two readings.
MAX_VIEWS = 256

# A GPU's health state and condition codes: the part of its health that is urgent.
HealthSummary = tuple[int, tuple[str, ...]]


class View:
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
        """What a new call is told. An open stream carries on when its device goes away."""
        return selector_error(self._visible, self._query)

    @cached_property
    def content(self) -> bytes:
        """What `changes_only` compares."""
        snapshot = GetSnapshotResponse.FromString(self.payload).snapshot
        for gpu in snapshot.gpus:
            for sharing in (gpu.sharing, *(device.sharing for device in gpu.mig_devices)):
                if sharing.HasField("placement_time"):  # A clock, like sample_time.
                    sharing.ClearField("placement_time")
        return Snapshot(gpus=snapshot.gpus, error=snapshot.error).SerializeToString()


class Publication:
    """Neither the header nor the GPUs may change once they are here."""

    def __init__(
        self,
        header: Snapshot,
        gpus: Sequence[Gpu],
        started_at: float,
        previous: "Publication | None",
    ) -> None:
        self.header = header  # All of the snapshot but its GPUs and summary.
        self.gpus = gpus
        self.started_at = started_at  # Its reading's sample_time, on the monotonic clock.
        self.error_code = header.error.code
        health_summaries = {
            gpu.index: (gpu.health.state, tuple(c.code for c in gpu.health.conditions))
            for gpu in gpus
        }
        # The same object while nothing changes, so that each stream can tell with `is`.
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
