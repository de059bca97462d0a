"""Follows one node's events for as long as it takes, and notices when it stays unreachable."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from datetime import datetime, timezone
from typing import NamedTuple

from grpc import StatusCode

from gpustat_client import AsyncClient, Event, GpuStatsError, InvalidRequestError
from gpustat_svc.cli.events.selection import EventSelection, SeverityFilter
from gpustat_svc.cli.output import format_error, print_notice
from gpustat_svc.v1.finding_pb2 import (
    SEVERITY_ERROR,
    SEVERITY_INFO,
    SEVERITY_WARNING,
    Finding,
    Severity,
)
from gpustat_svc.v1.gpu_stats_pb2 import WatchEventsResponse

# A restart of the server takes less than this, and a reboot of the node takes more.
UNREACHABLE_AFTER_SECONDS = 30.0
RETRY_SECONDS = 5.0

# These are the codes of the events that the command adds to those of the nodes.
NODE_UNREACHABLE = "NODE_UNREACHABLE"
NODE_REACHABLE = "NODE_REACHABLE"
NODE_TOO_OLD = "NODE_TOO_OLD"
NODE_REFUSED = "NODE_REFUSED"
EVENTS_DROPPED = "EVENTS_DROPPED"


class NodeUpdate(NamedTuple):
    """A node's response with only the wanted events, or its error, and either one as events."""

    address: str
    events: list[Event]
    response: WatchEventsResponse | None = None
    error: GpuStatsError | None = None


class NodeWatch:
    """Calls `on_update` with all that there is to say about one node, while `run` runs."""

    def __init__(
        self, address: str, wanted: EventSelection, on_update: Callable[[NodeUpdate], None]
    ) -> None:
        self.address = address
        self.hostname = ""
        # Why the server refuses the call, if it has never accepted it.
        self.refusal: GpuStatsError | None = None
        self._wanted, self._on_update = wanted, on_update
        self._filter = SeverityFilter(wanted.least_severity)
        self._token = ""
        self._findings: list[Finding] = []
        self._reported_code = ""  # That of the last failure that was reported, while it lasts.
        self._outage_timer: asyncio.TimerHandle | None = None

    async def run(self, client: AsyncClient) -> None:
        since, began = self._wanted.since, datetime.now(timezone.utc)
        try:
            while True:
                try:
                    await self._watch(client, since)
                except GpuStatsError as error:
                    self._on_error(error)
                # A node that answers late still owes what has happened since the command began.
                since = since or began
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._stop_timer()

    async def _watch(self, client: AsyncClient, since: datetime | None) -> None:
        responses = client.watch_events(
            since=since,
            devices=self._wanted.devices,
            resume_token=self._token,
            on_disconnect=self._on_error,
        )
        async with aclosing(responses):
            async for response in responses:
                self._on_response(response)

    def _on_response(self, response: WatchEventsResponse) -> None:
        self._stop_timer()
        self._token, self.hostname, self.refusal = response.resume_token, response.hostname, None
        events = []
        if self._reported_code:
            self._reported_code = ""
            events.append(_event(NODE_REACHABLE, SEVERITY_INFO, "The node answers now."))
        if response.dropped:
            message = "Some of the node's events are lost, or may be."
            events.append(_event(EVENTS_DROPPED, SEVERITY_WARNING, message))
        for finding in response.findings:
            if finding not in self._findings:
                print_notice(f"Events of {self.address} may be missing. {finding.message}")
        self._findings = list(response.findings)
        wanted = list(filter(self._filter.passes, response.events))
        del response.events[:]
        response.events.extend(wanted)
        if events := events + wanted:
            self._on_update(NodeUpdate(self.address, events, response=response))

    def _on_error(self, error: GpuStatsError) -> None:
        is_too_old = error.status == StatusCode.UNIMPLEMENTED
        if is_too_old or isinstance(error, InvalidRequestError):
            self._stop_timer()
            self.refusal = None if self._token else error
            self._report(NODE_TOO_OLD if is_too_old else NODE_REFUSED, SEVERITY_WARNING, error)
        elif not self._outage_timer:
            if not (self._token or self._reported_code):  # The address may be mistyped.
                print_notice(f"Still trying. {format_error(error)}")
            self._outage_timer = asyncio.get_running_loop().call_later(
                UNREACHABLE_AFTER_SECONDS, self._report, NODE_UNREACHABLE, SEVERITY_ERROR, error
            )

    def _report(self, code: str, severity: Severity.ValueType, error: GpuStatsError) -> None:
        if code != self._reported_code:
            self._reported_code = code
            message = format_error(error)
            if code == NODE_UNREACHABLE:
                message = f"No answer for {UNREACHABLE_AFTER_SECONDS:g} s. {message}"
            events = [_event(code, severity, message)]
            self._on_update(NodeUpdate(self.address, events, error=error))

    def _stop_timer(self) -> None:
        if self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None


def _event(code: str, severity: Severity.ValueType, message: str) -> Event:
    event = Event(code=code, severity=severity, message=message)
    event.event_time.GetCurrentTime()
    return event
