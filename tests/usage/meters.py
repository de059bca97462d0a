"""Real meters and databases, with readings and a clock that the test gives."""

from datetime import datetime, timezone

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.agent.usage.meter import UsageMeter
from gpustat_svc.agent.usage.report import UsageQuery, UsageScope
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot
from gpustat_svc.v1.usage_pb2 import GetUsageRequest
from tests.double.machine import GIB

HOUR, DAY = 3600, 86400
START = datetime(2026, 10, 31, tzinfo=timezone.utc).timestamp()


class SetClock(Clock):
    now, wall = 1000.0, START

    def monotonic(self):
        return self.now

    def time_ns(self):
        return round(self.wall * 1e9)

    def advance(self, seconds):
        self.now, self.wall = self.now + seconds, self.wall + seconds


def job(user, gib=1, **fields):
    return {"user": user or None, "used_bytes": gib and round(gib * GIB), **fields}


def gpu(*processes, leases=(), used_gib=None, uuid="GPU-a", **fields):
    listed = sum(process["used_bytes"] or 0 for process in processes)
    memory = {"total_bytes": 80 * GIB, "reserved_bytes": 0}
    memory["used_bytes"] = listed if used_gib is None else used_gib * GIB
    return Gpu(uuid=uuid, memory=memory, processes=processes, sharing={"tenants": leases}, **fields)


class Meter:
    """One server's meter. It writes only when it is told to."""

    def __init__(self, clock, directory, boot_id="boot", hostname="node", interval=1000 * DAY):
        self.clock, self.directory, self.hostname = clock, directory, hostname
        settings = NodeSettings(interval=interval, state_dir=directory)
        self.meter = UsageMeter(settings, StateStore(directory, hostname, clock), boot_id)

    def see(self, *gpus, seconds=0, error=None):
        header = Snapshot(hostname=self.hostname, error=error)
        self.meter.record(Publication(header, gpus, Freshness(self.clock.now, {}), None))
        self.clock.advance(seconds)
        return self

    def write(self):
        StateDatabase(self.directory, self.clock).write([], [], [self.meter.prepare_write()])
        self.meter.note_written()
        return self

    async def ask(self, start=START - 500 * DAY, end=None, gpus=(), known=None):
        request = GetUsageRequest(start_time={"seconds": round(start)})
        if end:
            request.end_time.seconds = round(end)
        scope = UsageScope(self.hostname, gpus, frozenset(), known or {})
        query = UsageQuery.of(request, self.clock.time_ns(), scope)
        return query.response(await self.meter.sums(query))

    async def held(self, *period, **scope):
        usages = (await self.ask(*period, **scope)).usages
        return {usage.name: round(usage.held_gpu_hours, 3) for usage in usages}
