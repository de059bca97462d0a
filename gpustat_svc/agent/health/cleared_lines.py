"""Keeps a cleared fault from coming back through lines of the kernel log that no server has read.

A server is stopped for a reset, and until then the driver may repeat its XID. So `clear-faults`
stores a cursor at the log's last line about each fault that it clears, and the next server takes
that fault's lines up to there for history. The lines' times would not do, because many logs have
none, and the kernel's clock drifts.
"""

from collections.abc import Iterable, Iterator, Sequence

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health import xids
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.store.records import Fault, LogCursor, Records


def cursors_for(
    faults: Iterable[Fault], records: Records, events: Iterable[DriverEvent], time_ns: int
) -> Iterator[LogCursor]:
    """Yield a cursor at the last of a log's events that reports each fault, if any does."""
    last_lines = {_subject(event): event.log_line for event in events}
    for fault in faults:
        gpu = records.gpus.get(fault.uuid)
        address = pci_address(gpu.pci_bus_id) if gpu else fault.address
        if line := last_lines.get((address, fault.code)):
            yield LogCursor(f"{fault.code} {fault.uuid}", time_ns, "", line=line.text)


def cleared_positions(events: Sequence[DriverEvent], records: Records, since_ns: int) -> set[int]:
    """Return the positions of the log's old events whose faults were cleared after `since_ns`."""
    cleared_lines = {
        (key.partition(" ")[0], cursor.line)
        for key, cursor in records.log_cursors.items()
        if cursor.time_ns > since_ns
    }
    last_cleared = {
        _subject(event): position
        for position, event in enumerate(events)
        if event.is_backlog and event.log_line
        if (_fault_code(event), event.log_line.text) in cleared_lines
    }
    return {
        position
        for position, event in enumerate(events)
        if position <= last_cleared.get(_subject(event), -1)
    }


def _subject(event: DriverEvent) -> tuple[str, str]:
    return event.device, _fault_code(event)


def _fault_code(event: DriverEvent) -> str:
    """Return the code of the fault that an event of the log can begin."""
    if event.kind is DriverEventKind.GPU_FAILED:
        return ConditionCode.GPU_MISSING.value
    prefix = xids.SWITCH_PREFIX if event.kind is DriverEventKind.SXID else xids.CODE_PREFIX
    return f"{prefix}{event.xid}"
