"""Selects the events that a caller may see."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc._base.errors import ConditionCode, bad_request
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.selection import named_devices, select
from gpustat_svc.agent.store.event_table import EventQuery
from gpustat_svc.model.events import severity_of
from gpustat_svc.model.selectors import DeviceRef
from gpustat_svc.model.visibility import Visibility
from gpustat_svc.v1.events_pb2 import EVENT_KIND_IDLE, EVENT_KIND_LEASE, EVENT_KIND_PROCESS, Event
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest
from gpustat_svc.v1.snapshot_pb2 import Gpu

MAX_PAGE_SIZE = 1000
_MAX_TIME_NS = (1 << 63) - 1


class EventScope(NamedTuple):
    """Whose events a caller gets: those of the host, and of some GPUs."""

    hostname: str
    devices: Collection[str]  # The host's name, and the UUIDs of those GPUs.
    # Returns the part of an event that the caller may see, if there is any.
    visible_part: Callable[[Event], Event | None]
    has_unidentified_gpus: bool = False  # The server may have GPUs whose UUIDs it cannot tell yet.
    is_starting: bool = False  # It soon will, so their events are worth waiting for.


def event_query(request: ListEventsRequest, scope: EventScope) -> EventQuery:
    if request.page_size < 0:
        raise bad_request(f"page_size is {request.page_size}; it cannot be negative.")
    token = request.page_token
    if token and not re.fullmatch("[0-9]{1,19}", token):
        raise bad_request(f"page_token is {quoted(token)}, which is not a next_page_token.")
    after_ns = min(max(to_ns(request.start_time) - 1, int(token or 0)), _MAX_TIME_NS)
    page_size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    return EventQuery(list(scope.devices), after_ns, page_size, scope.visible_part)


def to_ns(time: Timestamp) -> int:
    """Return any caller's time in the range of the stored ones."""
    return max(0, min(time.seconds * 10**9 + time.nanos, _MAX_TIME_NS))


def event_scope(
    hostname: str,
    gpus: Sequence[Gpu],
    query: Query,
    visibility: Visibility,
    own_messages: Collection[str] | None,
) -> EventScope:
    """Return the scope of the host, and of the visible GPUs that `query` names.

    Another server may have found a GPU missing or unidentified that is hidden from this one. So
    unless `own_messages` is None, only events with those messages may speak of such GPUs.
    """
    selected, named = select(gpus, query), named_devices(gpus, query.devices)
    # These are the GPUs of which the caller gets only some MIG devices, with the UUIDs of those.
    mig_only = {
        gpu.uuid: {device.uuid for device in gpu.mig_devices}
        for gpu in selected
        if (named and DeviceRef(gpu.index) not in named)
        or (gpu.mig_devices and not visibility.is_visible(DeviceRef(gpu.index)))
    }
    devices = {hostname, *(gpu.uuid for gpu in selected)}
    return EventScope(hostname, devices, partial(_visible_part, mig_only, own_messages))


def _visible_part(
    mig_only: Mapping[str, Collection[str]], own_messages: Collection[str] | None, event: Event
) -> Event | None:
    event.severity = severity_of(event)  # Version 0.2.0 stores none.
    is_missing = ConditionCode.GPU_MISSING in f"{event.code} {event.message}"
    if not event.uuid and (is_missing or event.HasField("index")):
        return event if own_messages is None or event.message in own_messages else None
    if (mig_uuids := mig_only.get(event.uuid)) is None:
        return event
    if event.kind in (EVENT_KIND_LEASE, EVENT_KIND_PROCESS, EVENT_KIND_IDLE):
        return event if event.mig_uuid in mig_uuids else None
    processes = [process for process in event.processes if process.mig_uuid in mig_uuids]
    del event.processes[:]
    event.processes.extend(processes)
    return event
