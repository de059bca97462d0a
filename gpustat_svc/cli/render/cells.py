"""Formats single values as table cells. An unknown value is shown as a dash, never as zero."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpustat_svc._base.text import printable
from gpustat_svc.model.states import health_of
from gpustat_svc.model.usage import memory_of, uses_host_memory
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Finding

UNKNOWN = "-"
MIB, GIB = 1 << 20, 1 << 30

HEALTH_STYLES = {
    "healthy": "green",
    "degraded": "yellow",
    "unhealthy": "bold red",
    "cordoned": "yellow",
    "unknown": "magenta",
}
_SEVERITIES = {SEVERITY_ERROR: ("error", "bold red"), SEVERITY_WARNING: ("warning", "yellow")}


def text(value: object, style: str = "") -> Text:
    """Return a value as styled text, with control characters escaped."""
    return Text(printable(str(value)), style)


def field(message: Any, name: str, template: str = "{}", *, unit: int | None = None) -> Text:
    """Return an optional field of a message, divided by `unit` if given, or a dash if unset."""
    if not message.HasField(name):
        return text(UNKNOWN, "dim")
    value = getattr(message, name)
    return text(template.format(value / unit if unit else value))


def health(gpu: pb.Gpu) -> Text:
    """Return a GPU's health as a colored word."""
    return text(word := health_of(gpu), HEALTH_STYLES[word])


def finding_label(item: Finding) -> Text:
    """Return a finding's severity and code, such as "warning ENTRY_INVALID"."""
    label, style = _SEVERITIES.get(item.severity, ("note", "cyan"))
    return text(f"{label} {item.code}", style)


def finding(item: Finding) -> Text:
    """Return a finding's label, message and fix as one line."""
    return Text.assemble(finding_label(item), ": ", text(f"{item.message} {item.fix}".strip()))


def condition(place: str, item: pb.Condition, style: str) -> Text:
    """Return a condition of a GPU or of the node as one line, with its start and its remedy."""
    label = text(f"{place} {item.code}:", style)
    details = f"Since {local_time(item.start_time)}. {item.remedy}"
    return Text.assemble(label, " ", text(item.message), " ", text(details, "dim"))


def node_faults(snapshot: pb.Snapshot) -> list[Text]:
    """Return a line for each fault of the node."""
    return [condition("Node", fault, "bold red") for fault in snapshot.conditions]


def node_fault_codes(snapshot: pb.Snapshot) -> list[Text]:
    return [text(fault.code, "bold red") for fault in snapshot.conditions]


def local_time(time: Timestamp) -> str:
    return f"{datetime.fromtimestamp(time.seconds):%Y-%m-%d %H:%M:%S}"


def duration(seconds: int | None, style: str = "") -> Text:
    """Return a time in its largest unit, such as "45s", "3h" or "2d", or a dash for None."""
    if seconds is None:
        return text(UNKNOWN, "dim")
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= (2 if unit == "d" else 1) * length:
            return text(f"{seconds // length}{unit}", style)
    return text(f"{seconds}s", style)


def model(gpu: pb.Gpu) -> Text:
    return text(gpu.name.removeprefix("NVIDIA ")) if gpu.name else field(gpu, "name")


def power(gpu: pb.Gpu) -> Text:
    """Return the power draw and limit, such as "250/700W", or one dash if both are unknown."""
    draw = field(gpu.power, "draw_watts", "{:.0f}")
    limit = field(gpu.power, "limit_watts", "{:.0f}")
    if draw.plain == limit.plain == UNKNOWN:
        return draw
    return Text.assemble(draw, "/", limit, "W")


def gibibytes(size: int | None, *, at_least: bool = False) -> Text:
    if size is None:
        return text(UNKNOWN, "dim")
    return text(f"{'>= ' if at_least else ''}{size / GIB:,.1f} GiB")


def mebibytes(message: Any, name: str) -> Text:
    """Return an optional field that holds bytes as MiB, or a dash if it is unset."""
    return field(message, name, "{:,.0f} MiB", unit=MIB)


def memory_usage(device: pb.Gpu | pb.MigDevice) -> Text:
    """Return the used and total memory in GiB, such as "60.0/80.0"."""
    memory = memory_of(device)
    if not (memory.total_bytes and memory.HasField("used_bytes")):
        return text(UNKNOWN, "dim")
    return text(f"{memory.used_bytes / GIB:.1f}/{memory.total_bytes / GIB:.1f}")


def memory_bar(device: pb.Gpu | pb.MigDevice, width: int, *, ascii_only: bool) -> Text:
    """Return a bar that shows the share of memory in use, or nothing if memory is unknown.

    A GPU that has only the host's memory gets a label that says so instead.
    """
    if uses_host_memory(device):
        return text("host", "cyan")
    if not (memory := device.memory).total_bytes:
        return Text()
    share = min(1, memory.used_bytes / max(1, memory.used_bytes + memory.free_bytes))
    # Round up so that a GPU in use never looks empty, but ignore the few MiB that the driver uses.
    filled = math.ceil(share * width - 0.05)
    full, empty = "#." if ascii_only else "█░"
    style = _load_style(100 * share)
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))


def sparkline(percents: Iterable[int | None], *, ascii_only: bool) -> Text:
    """Return a chart with one character for each percentage, and a gap for each unknown one."""
    levels = "_.-=+*%#" if ascii_only else "▁▂▃▄▅▆▇█"
    return Text.assemble(*(" " if p is None else _chart_bar(p, levels) for p in percents))


def _chart_bar(percent: int, levels: str) -> tuple[str, str]:
    """Return the character, of the eight in `levels`, whose height shows this percentage."""
    return levels[min(7, max(0, percent) * 8 // 100)], _load_style(percent)


def _load_style(percent: float) -> str:
    """Return the color for a percentage of memory use or utilization."""
    return "red" if percent >= 90 else "yellow" if percent >= 60 else "green"


def shown_count(shown: int, total: int, things: str = "") -> Text:
    """Return the end of a heading above a filtered list, such as "2 of 21 shown"."""
    return text(f"   {shown} of {total} {things}".rstrip() + " shown", "bold yellow")


def comma_list(parts: Iterable[Text]) -> Text:
    """Return those parts that are not empty, with commas between them."""
    return Text(", ").join(part for part in parts if part)


def table(*headers: str) -> Table:
    """Return an empty, borderless table. A header that ends in ">" right-aligns its column."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        right = header.endswith(">")
        result.add_column(header.rstrip(">"), justify="right" if right else "left", no_wrap=True)
    if not right:  # In a narrow terminal, words at the end wrap before any number is cut.
        result.columns[-1].no_wrap, result.columns[-1].overflow = False, "fold"
    return result


def aligned(headers: Sequence[str], rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Return the lines of a table like `table`'s, with the header first.

    This is many times faster than a `Table`, and other lines can be put between the rows.
    """
    rows = [[text(header.rstrip(">"), "bold") for header in headers], *rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        parts: list[Text | str] = []
        for header, cell, width in zip(headers, row, widths, strict=True):
            padding = " " * (width - cell.cell_len)
            parts += (padding, cell, "  ") if header.endswith(">") else (cell, padding + "  ")
        lines.append(line := Text.assemble(*parts, no_wrap=True))
        line.rstrip()
    return lines


def fitted(lines: Iterable[Text], console: Console) -> Iterator[Text]:
    """Yield lines that fit the console. Table rows from `aligned` are cut, and others wrapped."""
    width, ascii_only = console.width, console.options.ascii_only
    for line in lines:
        if line.cell_len <= width:
            yield line
        elif line.no_wrap:
            line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
            yield line
        else:
            yield from line.wrap(console, width)


def key_value_table(rows: Iterable[tuple[str, str]]) -> Table:
    """Return a two-column table of bold labels and their values."""
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        grid.add_row(label, text(value))
    return grid
