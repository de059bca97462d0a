"""Turns a ListEvents request into a query for the events that its caller may see."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from gpustat_svc._base.errors import ConditionCode, bad_request
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.selection import named_devices, select
from gpustat_svc.agent.store.event_table import EventQuery
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1.events_pb2 import EVENT_KIND_LEASE, EVENT_KIND_PROCESS, Event
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest
from gpustat_svc.v1.snapshot_pb2 import Gpu

MAX_PAGE_SIZE = 1000
_MAX_TIME_NS = (1 << 63) - 1


def event_query(
    request: ListEventsRequest,
    hostname: str,
    gpus: Sequence[Gpu],
    query: Query,
    visibility: Visibility,
    own_messages: Collection[str] | None,
) -> EventQuery:
    """Return the query for the host's events, and those of the visible GPUs that `query` names.

    Another server may have found a GPU missing that is hidden from this one. So unless
    `own_messages` is None, only events with those messages may speak of missing GPUs.
    """
    if request.page_size < 0:
        raise bad_request(f"page_size is {request.page_size}; it cannot be negative.")
    token = request.page_token
    if token and not re.fullmatch("[0-9]{1,19}", token):
        raise bad_request(f"page_token is {quoted(token)}, which is not a next_page_token.")
    start_ns = request.start_time.seconds * 10**9 + request.start_time.nanos
    after_ns = min(max(start_ns - 1, int(token or 0)), _MAX_TIME_NS)
    page_size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    selected, named = select(gpus, query), named_devices(gpus, query.devices)
    # These are the GPUs of which the caller gets only some MIG devices, with the UUIDs of those.
    mig_only = {
        gpu.uuid: {device.uuid for device in gpu.mig_devices}
        for gpu in selected
        if (named and DeviceRef(gpu.index) not in named)
        or (gpu.mig_devices and not visibility.is_visible(DeviceRef(gpu.index)))
    }
    devices = [hostname, *(gpu.uuid for gpu in selected)]
    return EventQuery(devices, after_ns, page_size, partial(_visible_part, mig_only, own_messages))


def _visible_part(
    mig_only: Mapping[str, Collection[str]], own_messages: Collection[str] | None, event: Event
) -> Event | None:
    if not event.uuid and ConditionCode.GPU_MISSING in f"{event.code} {event.message}":
        return event if own_messages is None or event.message in own_messages else None
    if (mig_uuids := mig_only.get(event.uuid)) is None:
        return event
    if event.kind in (EVENT_KIND_LEASE, EVENT_KIND_PROCESS):
        return event if event.mig_uuid in mig_uuids else None
    processes = [process for process in event.processes if process.mig_uuid in mig_uuids]
    del event.processes[:]
    event.processes.extend(processes)
    return event
