"""Adds up the usage that a caller may see, and makes the answer to GetUsage."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import Code, bad_request
from gpustat_svc.agent.store.records import KnownGpu
from gpustat_svc.agent.usage import tables
from gpustat_svc.agent.usage.segments import QUARTER_MS, Period, Unwritten, time_within, union
from gpustat_svc.agent.usage.shares import Device, Holder, Share
from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.model.findings import warning
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1 import usage_pb2 as pb
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

HOUR_MS = 3_600_000
DEFAULT_PERIOD_MS = 30 * 24 * HOUR_MS
# A GPU is named if it was unobserved for this much longer than its node. Another server's last
# minute may not be stored yet.
MIN_NAMED_GAP_MS = 120_000
# A Timestamp can be in the years 1 to 9999.
_VALID_SECONDS = range(-62_135_596_800, 253_402_300_800)


class UsageScope(NamedTuple):
    """The devices whose usage a caller may see."""

    hostname: str
    gpus: Sequence[Gpu]  # The visible ones.
    uuids: frozenset[str]  # Those of the GPUs that are visible as a whole, and of MIG devices.
    # The last place of every GPU, or None if some of this host's may be hidden from the server.
    known_gpus: Mapping[str, KnownGpu] | None

    @classmethod
    def of(
        cls,
        hostname: str,
        gpus: Sequence[Gpu],
        visibility: Visibility,
        known_gpus: Mapping[str, KnownGpu] | None,
    ) -> "UsageScope":
        # The driver shows a container the GPU of its MIG device, but not the other devices on that.
        state, gpus = visibility.state, [gpu for gpu in gpus if gpu.uuid]
        was_given_mig = any(mark in state.nvidia_visible_devices for mark in ("MIG-", ":"))
        may_lack_mig = known_gpus is None and not state.filtering_active
        uuids = {device.uuid for gpu in gpus for device in gpu.mig_devices}
        for gpu in gpus:
            is_in_part = was_given_mig or (may_lack_mig and is_mig_parent(gpu))
            if visibility.is_visible(DeviceRef(gpu.index)) and not is_in_part:
                uuids.add(gpu.uuid)
        # While the driver is down, these are all that tell two servers of one node to be such.
        uuids.update(uuid for uuid, gpu in (known_gpus or {}).items() if gpu.hostname == hostname)
        return cls(hostname, gpus, frozenset(uuids), known_gpus)

    def includes(self, hostname: str, device: Device) -> bool:
        """Return whether to count what was stored for a device under a host name."""
        if not self.uuids.isdisjoint(device):
            return True
        if self.known_gpus is None:
            return False
        # The hours of a card go with it to another host, so that only one host reports them.
        known = self.known_gpus.get(device.uuid)
        return (known.hostname if known else hostname) == self.hostname


class UsageSums(NamedTuple):
    """The GPU time of each holder in milliseconds, and when each GPU was observed, by its UUID."""

    by_holder: dict[Holder, Share]
    observed: dict[str, list[Period]]

    def add(self, holder: Holder, share: Share, factor: float) -> None:
        self.by_holder[holder] = self.by_holder.get(holder, Share()).plus(share, factor)


class UsageQuery(NamedTuple):
    """A checked request. Its times are Unix times in milliseconds."""

    start: int
    end: int
    now: int
    by_namespace: bool
    scope: UsageScope

    @classmethod
    def of(cls, request: pb.GetUsageRequest, now_ns: int, scope: UsageScope) -> "UsageQuery":
        if request.group_by not in pb.UsageGroup.values():
            raise bad_request(f"group_by is {request.group_by}, which is not a UsageGroup.")
        now = now_ns // 10**6
        end = _to_ms(request.end_time, "end_time") if request.HasField("end_time") else now
        start = end - DEFAULT_PERIOD_MS
        if request.HasField("start_time"):
            start = _to_ms(request.start_time, "start_time")
        # Without an end, a later start only means that the caller's clock is ahead.
        if start > end and request.HasField("end_time"):
            raise bad_request("start_time is after end_time.")
        return cls(min(start, end), end, now, request.group_by == pb.USAGE_GROUP_NAMESPACE, scope)

    def add_up(self, unwritten: Unwritten, connection: sqlite3.Connection | None) -> UsageSums:
        """Return the sums of what is in memory and in the tables. This blocks."""
        stored = connection if connection and tables.exist(connection) else None
        sums = self._add_up_stored(stored) if stored else UsageSums({}, {})
        for device, own in unwritten.segments.items():
            if self.scope.includes(unwritten.hostname, device):
                for segment in tables.uncounted(stored, unwritten, device) if stored else own:
                    sums.observed.setdefault(device.uuid, []).append(segment.period)
                    for holder, share in segment.shares.items():
                        sums.add(holder, share, time_within([segment.period], self.start, self.end))
        return sums

    def response(self, sums: UsageSums) -> pb.GetUsageResponse:
        by_name: dict[str, Share] = {}
        for holder, share in sums.by_holder.items():
            name = holder.namespace if self.by_namespace else holder.user
            by_name[name] = by_name.get(name, Share()).plus(share, 1 / HOUR_MS)
        response = pb.GetUsageResponse(hostname=self.scope.hostname, uuids=sorted(self.scope.uuids))
        for name, hours in sorted(by_name.items(), key=lambda entry: (-entry[1].held, entry[0])):
            if hours.held:
                usage = response.usages.add(name=name, held_gpu_hours=hours.held)
                usage.busy_gpu_hours, usage.unmeasured_gpu_hours = hours.busy, hours.unmeasured
        observed = self._past_time([period for own in sums.observed.values() for period in own])
        response.unobserved.FromMilliseconds(self._past_time([(self.start, self.end)]) - observed)
        response.findings.extend(self._gaps(sums, observed))
        return response

    def _add_up_stored(self, connection: sqlite3.Connection) -> UsageSums:
        sums = UsageSums({}, {})
        for span in tables.spans(connection):
            if self.scope.includes(span.hostname, Device(span.uuid, span.mig_uuid)):
                sums.observed.setdefault(span.uuid, []).append(span.period)
        first, last = -(-self.start // QUARTER_MS), self.end // QUARTER_MS
        factors: dict[tuple[str, Period], float] = {}
        for number, hostname, device, holder in tables.series(connection):
            if not self.scope.includes(hostname, device):
                continue
            sums.add(holder, tables.sum_within(connection, number, first, last), 1)
            cut = tables.rows_across(connection, number, self.start)
            for period, share in (cut | tables.rows_across(connection, number, self.end)).items():
                if (key := (device.uuid, period)) not in factors:
                    factors[key] = self._part_of(period, sums.observed.get(device.uuid, []))
                sums.add(holder, share, factors[key])
        return sums

    def _part_of(self, row: Period, observed: Sequence[Period]) -> float:
        """Return how much of a row counts, if its use was even while the GPU was observed."""
        periods = union(observed) if time_within(observed, *row) else [row]
        inside = time_within(periods, max(row[0], self.start), min(row[1], self.end))
        return inside / time_within(periods, *row)

    def _past_time(self, periods: Sequence[Period]) -> int:
        return time_within(union(periods), self.start, min(self.end, self.now))

    def _gaps(self, sums: UsageSums, observed: int) -> Iterator[Finding]:
        """Yield a finding for each GPU that was unobserved while others were observed."""
        for gpu in self.scope.gpus:
            gap = observed - self._past_time(sums.observed.get(gpu.uuid, []))
            if gap >= MIN_NAMED_GAP_MS:
                message = f"GPU {gpu.index} was unobserved for another {gap / HOUR_MS:,.2f} hours."
                fix = "`gpustat-svc events` shows when it could not be read."
                yield warning(Code.NO_READING, gpu.uuid, message, fix)


def _to_ms(time: Timestamp, name: str) -> int:
    if time.seconds not in _VALID_SECONDS or not 0 <= time.nanos < 10**9:
        raise bad_request(f"{name} is not a valid time.")
    return time.seconds * 1000 + time.nanos // 10**6
