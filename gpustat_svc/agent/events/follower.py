"""One WatchEvents call. It sends each event once, in the order in which the events were stored.

Events come from the database, where those of commands and of other servers are too. Only while the
server cannot write do its own come from memory, and they are then left out once they are stored.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gpustat_svc._base.errors import ServiceError
from gpustat_svc.agent.events.position import Position
from gpustat_svc.agent.events.query import EventScope
from gpustat_svc.agent.store.database import StateError
from gpustat_svc.agent.store.event_order import NumberedEvent, NumberedPage
from gpustat_svc.agent.store.event_table import decode
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import WatchEventsResponse


class EventFollower:
    """The responses of one call. `get_scope` returns what its caller may see now.

    Without a position, it begins with the stored events from `start_ns` on, or else with new ones.
    """

    def __init__(
        self,
        store: StateStore,
        get_scope: Callable[[], Awaitable[EventScope]],
        position: Position | None,
        start_ns: int | None,
    ) -> None:
        self._store = store
        self._get_scope = get_scope
        self._start_ns = position.number if position else start_ns
        begin_ns = store.clock.time_ns() if start_ns is None else start_ns
        self._position = position or Position(number=begin_ns)
        if not (position or store.can_write):
            self._move(writer=store.writer, buffer_number=store.buffer.number_before(start_ns))
        self._old_number = 0  # Up to this number, the events from before `_start_ns` are left out.
        self._sent_findings: list[Finding] | None = None
        self._end_reason: ServiceError | None = None
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    def end(self, reason: ServiceError) -> None:
        self._end_reason = reason
        self._changed.set()

    async def next(self) -> bytes:
        """Wait for a serialized WatchEventsResponse. The first comes at once, even if empty."""
        while not self._end_reason:
            self._changed.clear()
            scope, response = await self._get_scope(), WatchEventsResponse()
            has_more = await self._read(scope, response)
            findings = self._store.findings
            if response.events or response.dropped or findings != self._sent_findings:
                self._sent_findings = findings
                response.hostname, response.resume_token = scope.hostname, self._position.token
                response.findings.extend(findings)
                return response.SerializeToString()
            if not has_more:
                await self._changed.wait()
        raise ServiceError(self._end_reason.code, str(self._end_reason))

    async def _read(self, scope: EventScope, response: WatchEventsResponse) -> bool:
        """Add the next events to a response, and return whether more may be waiting."""
        if scope.is_starting:
            return False
        is_all_stored = not self._store.buffer.has(self._own_buffer_number)
        with suppress(StateError):  # The findings say so, and the store wakes this when it works.
            if await self._read_database(scope, response):
                return True
        if not self._store.can_write:
            return self._read_memory(scope, response)
        if is_all_stored:
            self._leave_earlier_writer(response)
            self._move(writer=0, buffer_number=0)
        return False

    async def _find_start(self) -> None:
        try:
            found = await self._store.find_event(self._start_ns)
        finally:
            # If the database can be read only later, it may have events by then that are new.
            self._start_ns = self._position.number
        if found:
            database_id, number, self._old_number = found
            self._move(database_id=database_id, number=number)

    async def _read_database(self, scope: EventScope, response: WatchEventsResponse) -> bool:
        if not self._position.database_id:
            await self._find_start()
        if not (position := self._position).database_id:
            return False
        if not (page := await self._store.events_after(position.number)).database_id:
            return False
        if page.database_id != position.database_id or page.last_number < position.number:
            # The file has been replaced, or restored from a backup.
            is_restored = page.database_id == position.database_id
            response.dropped, self._old_number = True, 0
            self._move(database_id=page.database_id, number=page.last_number if is_restored else 0)
            return True
        for row in page.events:
            if row.writer != position.writer or row.buffer_number > position.buffer_number:
                is_old = row.number <= self._old_number and row.time_ns < (self._start_ns or 0)
                self._add(row, scope, response, is_old)
            if row.writer == position.writer:
                self._move(buffer_number=max(row.buffer_number, self._position.buffer_number))
        response.dropped |= _has_lost(page, max(position.number, self._old_number), scope)
        self._move(number=page.end)
        return page.end < page.last_number

    def _read_memory(self, scope: EventScope, response: WatchEventsResponse) -> bool:
        self._leave_earlier_writer(response)
        page = self._store.buffer.read_after(after := self._own_buffer_number)
        for row in page.events:
            self._add(row, scope, response, is_old=False)
        response.dropped |= _has_lost(page, after, scope)
        self._move(writer=self._store.writer, buffer_number=page.end)
        return page.end < page.last_number

    @property
    def _own_buffer_number(self) -> int:
        """The last event that has been sent from this very server's memory, or 0."""
        return self._position.buffer_number if self._position.writer == self._store.writer else 0

    def _leave_earlier_writer(self, response: WatchEventsResponse) -> None:
        """Say that events may be lost, if the last server had some only in memory when it ended."""
        response.dropped |= self._position.writer not in (0, self._store.writer)

    def _add(
        self, row: NumberedEvent, scope: EventScope, response: WatchEventsResponse, is_old: bool
    ) -> None:
        if is_old:
            return
        if row.device not in scope.devices:
            # This may be one of the caller's GPUs, whose event cannot be sent later, out of order.
            response.dropped |= scope.has_unidentified_gpus
        elif (event := decode(row.event)) and (part := scope.visible_part(event)):
            response.events.append(part)

    def _move(self, **changes: int | str) -> None:
        self._position = self._position._replace(**changes)  # type: ignore[arg-type]


def _has_lost(page: NumberedPage, after: int, scope: EventScope) -> bool:
    return any(number > after for device, number in page.deleted.items() if device in scope.devices)
