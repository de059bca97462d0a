"""Finds what may have made a job fail: an XID, a fault, an intruder or a lack of memory.

An overrun, or a process without a lease, is named only if memory was short. That is so if less is
free than the unused part of the job's lease, or if the device is nearly full.
"""

from collections.abc import Iterable, Iterator

from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.cli.run.job_view import (
    SURELY_HIDDEN_BYTES,
    DeviceView,
    LeasedJob,
    describe_process,
    device_name,
    leased_devices,
)
from gpustat_svc.model.tenants import overrun_bytes
from gpustat_svc.v1.snapshot_pb2 import Snapshot

MAX_CAUSES = 3
# A job can take this long to exit after the error that ends it, and the cause may be gone by then.
RECENT_SECONDS = 60.0
# With less than this part of a device's memory free, an allocation may well have failed.
NEARLY_FULL = 0.1
# A use is not named beside one that is this many times as large.
NEGLIGIBLE_RATIO = 10

# These say something of the server or its administrator, and nothing of the GPU.
_NO_FAULTS = (
    *(Code.PAUSED, Code.NVML_STARTING, Code.SHUTTING_DOWN, Code.NOT_CHECKED),
    *(ConditionCode.CORDONED, ConditionCode.FAULTS_UNKNOWN),
)
# These faults slow a job down, or wait for a reset, but do not end it.
_HARMLESS = (
    *(ConditionCode.THERMAL_SLOWDOWN, ConditionCode.POWER_BRAKE, ConditionCode.REPAIR_PENDING),
    *(ConditionCode.ROW_REMAP_PENDING, ConditionCode.PAGE_RETIREMENT_PENDING),
)


class Incidents:
    """What has gone wrong on a job's devices. Times are in Unix time."""

    def __init__(self, job: LeasedJob) -> None:
        self._job = job
        self.xids: dict[int, str] = {}  # The words for each code.
        self.faults: dict[str, float] = {}  # When each code was last seen.
        # When each user of memory last stood in the job's way, and the words for that.
        self._users: dict[object, tuple[float, str]] = {}

    def add(self, snapshot: Snapshot, views: Iterable[DeviceView], now: float) -> None:
        """Record a snapshot, which may be empty, and what the lease has been told so far."""
        job = self._job
        healths = [gpu.health for gpu, _device in leased_devices(snapshot, job)]
        xids = (xid for health in healths for xid in health.recent_xids)
        new_xids = (xid for xid in xids if xid.event_time.ToNanoseconds() >= job.start_time * 1e9)
        self.xids |= {x.code: f"XID {x.code} ({x.message})" for x in (*job.lease.xids, *new_xids)}
        faults = [*job.lease.faults, *(each for health in healths for each in health.conditions)]
        for code in [*(fault.code for fault in faults), snapshot.error.code]:
            if code and code not in _NO_FAULTS and not code.startswith("XID_"):
                self.faults[code] = now
        self._users = {who: v for who, v in self._users.items() if now - v[0] <= RECENT_SECONDS}
        for view in views:
            for who, words in _users_at_fault(view, job):
                self._users[view.device.uuid, who] = now, words

    def possible_causes(self, now: float) -> str:
        """Return words to follow "because", or "" if there are none. Call `add` just before."""
        causes = [f"a leased GPU had {short_list(self.xids.values())}"] if self.xids else []
        recent = (code for code, seen_at in self.faults.items() if now - seen_at <= RECENT_SECONDS)
        if faults := short_list(code for code in recent if code not in _HARMLESS):
            causes.append(f"a leased GPU had a fault ({faults})")
        causes += [words for _at, words in sorted(self._users.values(), key=lambda v: -v[0])]
        return ", or because ".join(causes[:MAX_CAUSES])


def _users_at_fault(view: DeviceView, job: LeasedJob) -> Iterator[tuple[object, str]]:
    """Yield a key and the words for each intruder, and each use that may have left too little."""
    name, used = device_name(view.gpu, view.device), view.used_bytes
    free, total = view.free_and_total_bytes
    is_full = free < NEARLY_FULL * total
    lacks_lease = bool(total) and used is not None and free < job.leased_bytes - used
    uses = [use for use in _excess_uses(view, name) if lacks_lease or (is_full and use[0] > free)]
    if is_full and used and 0 < job.leased_bytes < used:
        uses.append((used - job.leased_bytes, "it", _overrun("it", used, job.leased_bytes, name)))
    uses.sort(key=lambda use: -use[0])
    yield from ((who, words) for size, who, words in uses if size * NEGLIGIBLE_RATIO > uses[0][0])
    if job.lease.lost and (is_full or lacks_lease):
        yield "lost", f"it had lost its lease, and {name} had only {format_mib(free)} free"
    for process in view.intruders:
        if not process.graphics_only:
            yield process.pid, f"{describe_process(process)} was on {name}, which was leased whole"


def _excess_uses(view: DeviceView, name: str) -> Iterator[tuple[int, object, str]]:
    """Yield the bytes, a key and the words for each use by others that no lease covers."""
    for other in view.other_leases:
        if excess := overrun_bytes(other):
            holder = other.lease_holder
            yield excess, holder, _overrun(holder, other.used_bytes, other.leased_bytes, name)
    for process in view.unleased:
        if (size := process.used_bytes) > (SURELY_HIDDEN_BYTES if process.graphics_only else 0):
            who = describe_process(process)
            yield size, process.pid, f"{who} used {format_mib(size)} of {name} without a lease"
    # The job's own memory is unlisted too where its processes are.
    if view.own_processes and view.used_bytes and view.unlisted_bytes > SURELY_HIDDEN_BYTES:
        words = f"processes that the driver does not list used {format_mib(view.unlisted_bytes)}"
        yield view.unlisted_bytes, "unlisted", f"{words} of {name}"


def _overrun(who: str, used: int, leased: int, name: str) -> str:
    return f"{who} used {format_mib(used)} of {name}, but leased {format_mib(leased)}"
