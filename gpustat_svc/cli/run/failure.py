"""Finds what may have made a job fail: an XID, a neighbour's overrun or an intruder."""

from collections.abc import Iterable, Iterator

from gpustat_svc._base.errors import EventCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.cli.run.job_view import (
    LeasedJob,
    describe_process,
    device_name,
    device_views,
    leased_devices,
)
from gpustat_svc.model.tenants import overrun_bytes
from gpustat_svc.v1.snapshot_pb2 import Condition, Snapshot, Xid

MAX_CAUSES = 3


def xids_since_start(snapshot: Snapshot, job: LeasedJob) -> list[Xid]:
    gpus = (gpu for gpu, _device in leased_devices(snapshot, job))
    xids = (xid for gpu in gpus for xid in gpu.health.recent_xids)
    return [xid for xid in xids if xid.event_time.ToNanoseconds() >= job.start_time * 1e9]


def describe_xids(xids: Iterable[Xid]) -> str:
    """Return words such as "XID 79 (the GPU fell off the bus)", which name each code once."""
    return short_list(f"XID {xid.code} ({xid.message})" for xid in xids)


def possible_causes(
    job: LeasedJob, xids: Iterable[Xid], warnings: Iterable[Condition], snapshot: Snapshot
) -> str:
    """Return words to follow "because", or "" if there are none.

    `xids` and `warnings` are the lease's. `snapshot` is from just after the exit, or else empty.
    """
    xids = [*xids, *xids_since_start(snapshot, job)]
    causes = [f"a leased GPU had {describe_xids(xids)}"] if xids else []
    # The lease's own warnings may be a poll old, and so serve if the neighbour has gone by now.
    of_others = [w.message.rstrip(".") for w in warnings if not _is_own_overrun(w, job)]
    causes += list(_neighbours_at_fault(snapshot, job)) or of_others
    return ", or because ".join(causes[:MAX_CAUSES])


def _is_own_overrun(warning: Condition, job: LeasedJob) -> bool:
    return warning.code == EventCode.LEASE_OVERRUN and job.holder in warning.message


def _neighbours_at_fault(snapshot: Snapshot, job: LeasedJob) -> Iterator[str]:
    for view in device_views(snapshot, job):
        name = device_name(view.gpu, view.device)
        for other in view.other_leases:
            if overrun_bytes(other):
                used, leased = format_mib(other.used_bytes), format_mib(other.leased_bytes)
                yield f"{other.lease_holder} uses {used} of {name}, but leased {leased}"
        for process in view.intruders:
            yield f"{describe_process(process)} is on {name}, which was leased whole"
