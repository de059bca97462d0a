"""Single values as text. An unknown one is a dash, never a zero."""

import math
from collections.abc import Iterable
from typing import Any

from rich.table import Table
from rich.text import Text

from gpustat_svc.text import printable
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_DEGRADED,
    HEALTH_STATE_HEALTHY,
    HEALTH_STATE_UNHEALTHY,
    HealthState,
    Memory,
)

UNKNOWN = "-"
MIB, GIB = 1 << 20, 1 << 30

_HEALTH = {
    HEALTH_STATE_HEALTHY: ("healthy", "green"),
    HEALTH_STATE_DEGRADED: ("degraded", "yellow"),
    HEALTH_STATE_UNHEALTHY: ("unhealthy", "bold red"),
}
_SEVERITIES = {SEVERITY_ERROR: ("error", "bold red"), SEVERITY_WARNING: ("warning", "yellow")}


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def field(message: Any, name: str, template: str = "{}") -> Text:
    if not message.HasField(name):
        return text(UNKNOWN, "dim")
    return text(template.format(getattr(message, name)))


def health(state: HealthState.ValueType) -> Text:
    return text(*_HEALTH.get(state, ("unknown", "magenta")))


def finding_label(item: Finding) -> Text:
    label, style = _SEVERITIES.get(item.severity, ("note", "cyan"))
    return text(f"{label} {item.code}", style)


def finding(item: Finding) -> Text:
    return Text.assemble(finding_label(item), ": ", text(f"{item.message} {item.fix}".strip()))


def mebibytes(message: Any, name: str) -> Text:
    if not message.HasField(name):
        return text(UNKNOWN, "dim")
    return text(f"{getattr(message, name) / MIB:,.0f} MiB")


def memory_usage(memory: Memory) -> Text:
    if not memory.total_bytes:
        return text(UNKNOWN, "dim")
    return text(f"{memory.used_bytes / GIB:.1f}/{memory.total_bytes / GIB:.1f}")


def memory_bar(memory: Memory, width: int, *, ascii_only: bool) -> Text:
    if not memory.total_bytes:
        return Text()
    share = min(1, memory.used_bytes / max(1, memory.used_bytes + memory.free_bytes))
    # Rounded up, so that a GPU in use never looks empty. A few MiB are the driver's own.
    filled = math.ceil(share * width - 0.05)
    full, empty = "#." if ascii_only else "█░"
    return Text.assemble(
        (full * filled, _load_style(100 * share)), (empty * (width - filled), "dim")
    )


def sparkline(percents: Iterable[int | None], *, ascii_only: bool) -> Text:
    levels = "_.-=+*%#" if ascii_only else "▁▂▃▄▅▆▇█"
    line = Text()
    for percent in percents:
        if percent is None:
            line.append(" ")
        else:
            line.append(levels[min(7, max(0, percent) * 8 // 100)], _load_style(percent))
    return line


def _load_style(percent: float) -> str:
    return "red" if percent >= 90 else "yellow" if percent >= 60 else "green"


def table(*headers: str) -> Table:
    """A header that ends in `>` is of a column that is set to the right."""
    columns = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        right = header.endswith(">")
        columns.add_column(header.rstrip(">"), justify="right" if right else "left", no_wrap=True)
    return columns
