"""Keeps a cleared fault from coming back through lines of the kernel log that no server has read.

A server is stopped for a reset, and until then the driver may repeat its XID. So `clear-faults`
stores a cursor with the log's last lines about each fault that it clears, and the next server
lists those and the fault's earlier lines as events, but lets them change no health. Times are not
compared, because the kernel's clock drifts and loggers write them in many forms.
"""

import re
from collections.abc import Iterable, Sequence

from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind, LogLine
from gpustat_svc.agent.health.log_cursors import identity, is_past
from gpustat_svc.agent.health.wording import fault_code
from gpustat_svc.agent.store.records import LogCursor, Records

MAX_LINES_PER_CURSOR = 8

_TIME_BEFORE_THE_WORDS = re.compile(r"(?:(?!NVRM|SXid).)*\d[:.]\d\d", re.IGNORECASE)


def last_lines(events: Iterable[DriverEvent], address: str, code: str) -> list[LogLine]:
    """Return the last line about a fault for each severity, since the inbox queues those apart."""
    about_it = (event for event in events if (event.device, fault_code(event)) == (address, code))
    return list({event.is_fatal: event.log_line for event in about_it if event.log_line}.values())


def is_unique(line: LogLine) -> bool:
    """Return whether a line has a number or a time, without which a new one could pass for it."""
    return line.sequence >= 0 or bool(_TIME_BEFORE_THE_WORDS.match(line.text))


def cursor_of(
    records: Records, uuid: str, code: str, lines: Iterable[LogLine], time_ns: int
) -> LogCursor:
    """Return the record that a fault has been cleared up to these lines."""
    # The lines of earlier clearings are kept, in case this one has read another log.
    earlier = records.log_cursors.get(key := f"{code} {uuid}")
    texts = [identity(line.text) for line in lines] + (earlier.line.split("\n") if earlier else [])
    kept = list(dict.fromkeys(texts))[:MAX_LINES_PER_CURSOR]
    return LogCursor(key, time_ns, "", line="\n".join(kept))


def cleared_positions(events: Sequence[DriverEvent], records: Records) -> set[int]:
    """Return the positions of those events of the log whose faults have been cleared since."""
    cleared = {
        (key.partition(" ")[0], text)
        for key, cursor in records.log_cursors.items()
        for text in cursor.line.split("\n")
    }
    faults = [(event.device, fault_code(event)) for event in events]
    cleared_until = {
        (address, code): position
        for position, (event, (address, code)) in enumerate(zip(events, faults, strict=True))
        if event.log_line and (code, identity(event.log_line.text)) in cleared
    }
    return {
        position
        for position, fault in enumerate(faults)
        if position <= cleared_until.get(fault, -1)
    }


def unread_events(
    events: Sequence[DriverEvent], records: Records, key: str, boot_id: str
) -> list[DriverEvent]:
    """Return the events of a whole log that are after a GPU's or node's cursor, and not cleared."""
    if not (cursor := records.log_cursors.get(key)):
        return []  # The first server to start takes all old lines for history.
    last_read = identity(cursor.line)
    read = (
        position
        for position, event in enumerate(events)
        if (line := event.log_line)
        if event.kind is DriverEventKind.BOOT
        or identity(line.text) == last_read
        or is_past(cursor, line, boot_id)
    )
    rest = events[max(read, default=-1) + 1 :]
    cleared = cleared_positions(rest, records)
    return [event for position, event in enumerate(rest) if position not in cleared]
