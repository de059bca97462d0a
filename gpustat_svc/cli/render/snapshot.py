"""A snapshot: a heading, the GPUs, what ails them, their tenants and their processes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import field, text
from gpustat_svc.cli.render.tenants import sharing_views, workload_name
from gpustat_svc.v1.snapshot_pb2 import Gpu, Memory, Snapshot

# Each GPU's recent utilization by index, oldest first.
History = Mapping[int, Sequence[int | None]]

COLUMN_GAP = 2
# The least for the index, health and each figure, so that a live table does not jitter.
MIN_COLUMN_WIDTHS = (3, 9, 9, 4, 4, 8)
BAR_WIDTHS = (6, 20)
HISTORY_WIDTHS = (7, 40)
MIN_NAME_WIDTH = 9


class _Row(NamedTuple):
    """A GPU, or a MIG device, which has no index."""

    gpu_index: int | None
    label: Text
    name: Text
    health: Text
    memory: Memory
    metrics: list[Text]


@dataclass
class SnapshotView:
    snapshot: Snapshot
    history: History | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        snapshot = self.snapshot
        yield _heading(snapshot)
        if snapshot.HasField("error"):
            yield cells.finding(snapshot.error)
        if not snapshot.gpus:
            if not snapshot.HasField("error"):
                yield text(_empty_message(snapshot))
            return
        yield Text()
        yield self._gpu_table(options.max_width, options.ascii_only or not console.is_terminal)
        if notes := list(_condition_lines(snapshot.gpus)):
            yield Text()
            yield from notes
        yield from sharing_views(snapshot)
        if any(gpu.processes for gpu in snapshot.gpus):
            yield Text()
            yield _process_table(snapshot.gpus)

    def _gpu_table(self, width: int, ascii_only: bool) -> Table:
        rows = [row for gpu in self.snapshot.gpus for row in _rows(gpu)]
        name_width, bar_width, history_width = self._flexible_widths(width, rows)
        table = cells.table("GPU>", "Name", "Health", "Memory", "GiB>", "Util>", "Temp>", "Power>")
        table.columns[1].max_width = name_width
        table.columns[1].overflow = "crop" if ascii_only else "ellipsis"
        for number, minimum in zip((0, 2, 4, 5, 6, 7), MIN_COLUMN_WIDTHS, strict=True):
            table.columns[number].min_width = minimum
        if history_width:
            table.add_column("History", no_wrap=True, width=history_width, justify="right")
        for row in rows:
            bar = cells.memory_bar(row.memory, bar_width, ascii_only=ascii_only)
            line = [row.label, row.name, row.health, bar, *row.metrics]
            if self.history and history_width and row.gpu_index is not None:
                recent = list(self.history.get(row.gpu_index, ()))[-history_width:]
                line.append(cells.sparkline(recent, ascii_only=ascii_only))
            table.add_row(*line)
        return table

    def _flexible_widths(self, width: int, rows: Sequence[_Row]) -> tuple[int, int, int]:
        """The widths of the name, the bar and the history, from what the figures leave."""
        columns = zip_longest(*((r.label, r.health, *r.metrics) for r in rows), fillvalue=Text())
        remaining = (
            width
            - COLUMN_GAP
            - sum(
                COLUMN_GAP + max(minimum, *(cell.cell_len for cell in column))
                for minimum, column in zip(MIN_COLUMN_WIDTHS, columns, strict=True)
            )
        )
        bar, history = BAR_WIDTHS[0], 0
        if (
            self.history is not None
            and remaining >= MIN_NAME_WIDTH + bar + COLUMN_GAP + HISTORY_WIDTHS[0]
        ):
            history = HISTORY_WIDTHS[0]
            remaining -= COLUMN_GAP
        name = min(max(row.name.cell_len for row in rows), remaining - bar - history)
        name = max(name, len("Name"))
        spare = max(0, remaining - name - bar - history)
        bar = min(BAR_WIDTHS[1], bar + (spare // 3 if history else spare))
        return name, bar, history and min(HISTORY_WIDTHS[1], remaining - name - bar)


def _rows(gpu: Gpu) -> Iterator[_Row]:
    metrics = [
        cells.memory_usage(gpu.memory),
        field(gpu.utilization, "gpu_percent", "{}%"),
        field(gpu.thermal, "gpu_celsius", "{}C"),
        _power(gpu),
    ]
    health = cells.health(gpu.health.state)
    yield _Row(gpu.index, text(gpu.index), _name(gpu), health, gpu.memory, metrics)
    for device in gpu.mig_devices:
        name = text(f" MIG {device.profile or cells.UNKNOWN}", "cyan")
        yield _Row(None, Text(), name, Text(), device.memory, [cells.memory_usage(device.memory)])


def _heading(snapshot: Snapshot) -> Text:
    parts = [text(snapshot.hostname, "bold")]
    if snapshot.simulated:
        parts.append(text("SIMULATED", "bold magenta"))
    parts.append(text(f"driver {snapshot.driver_version or cells.UNKNOWN}"))
    parts.append(text(f"CUDA {snapshot.cuda_version or cells.UNKNOWN}"))
    taken = datetime.fromtimestamp(snapshot.sample_time.seconds)
    parts.append(text(f"{taken:%Y-%m-%d %H:%M:%S}"))
    if snapshot.filtering_active:
        parts.append(text("filtered by CUDA_VISIBLE_DEVICES", "dim"))
    return Text("  ").join(parts)


def _empty_message(snapshot: Snapshot) -> str:
    if snapshot.filtering_active:
        return "No visible GPU matches. `gpustat-svc config` tells which are visible."
    return "No GPU matches."


def _name(gpu: Gpu) -> Text:
    return text(gpu.name.removeprefix("NVIDIA ")) if gpu.name else field(gpu, "name")


def _power(gpu: Gpu) -> Text:
    draw = field(gpu.power, "draw_watts", "{:.0f}")
    limit = field(gpu.power, "limit_watts", "{:.0f}")
    if draw.plain == limit.plain == cells.UNKNOWN:
        return draw
    return Text.assemble(draw, "/", limit, "W")


def _condition_lines(gpus: Sequence[Gpu]) -> Iterator[Text]:
    for gpu in gpus:
        style = cells.health(gpu.health.state).style
        for condition in gpu.health.conditions:
            label = text(f"GPU {gpu.index} {condition.code}:", str(style))
            yield Text.assemble(label, " ", text(condition.message))
        # An empty list would otherwise pass for an idle GPU.
        if gpu.HasField("memory") and any(m.field == "processes" for m in gpu.missing):
            yield text(f"GPU {gpu.index}: the driver did not list its processes.", "dim")


def _process_table(gpus: Sequence[Gpu]) -> Table:
    table = cells.table("GPU>", "PID>", "User", "Memory>", "SM>", "Process")
    for gpu in gpus:
        profiles = {device.uuid: device.profile for device in gpu.mig_devices}
        for process in gpu.processes:
            name = field(process, "name")
            if process.mig_uuid:
                label = profiles.get(process.mig_uuid) or process.mig_uuid
                name.append(text(f" (MIG {label})", "cyan"))
            if process.HasField("workload"):
                name.append(text(f" ({workload_name(process.workload)})", "dim"))
            table.add_row(
                text(gpu.index),
                text(process.pid),
                field(process, "user"),
                cells.mebibytes(process, "used_bytes"),
                field(process, "sm_percent", "{}%"),
                name,
            )
    return table
