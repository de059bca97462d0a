"""Renders a snapshot, for `show` and `watch`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from gpustat_svc._base.text import format_mib
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import field, text
from gpustat_svc.cli.render.lease_marks import WARNING_STYLE, device_marks, leased_mark
from gpustat_svc.cli.render.tenants import tenant_table, waiter_table
from gpustat_svc.model.devices import lists_processes
from gpustat_svc.model.tenants import processes_on
from gpustat_svc.model.usage import (
    age_seconds,
    idle_seconds,
    unlisted_processes,
    used_bytes,
    uses_host_memory,
    workload_name,
)
from gpustat_svc.v1.snapshot_pb2 import Gpu, MigDevice, Process, Snapshot

# Each GPU's recent utilization by index, oldest first.
History = Mapping[int, Sequence[int | None]]

COLUMN_GAP = 2
# These minimums keep the columns of a live table from shifting as their values change.
MIN_COLUMN_WIDTHS = {"GPU": 3, "Health": 9, "GiB": 9, "Util": 4, "Temp": 4, "Power": 8}
MIN_BAR_WIDTH, MAX_BAR_WIDTH = 6, 20
MIN_HISTORY_WIDTH, MAX_HISTORY_WIDTH = 7, 40
MIN_NAME_WIDTH = 9
# A narrower terminal has room for only one word about a device's leases.
MIN_WIDTH_FOR_ALL_MARKS = 120
# An XID that does not affect health is shown for this long. After that, `events` still has it.
SHOW_XIDS_FOR_SECONDS = 3600

NO_MATCH = "No GPU matches."
NO_VISIBLE_MATCH = "No visible GPU matches. `gpustat-svc config` tells which are visible."


class _Row(NamedTuple):
    """The cells of one line of the GPU table. A MIG device has no label, health or history."""

    label: Text
    name: Text
    health: Text
    device: Gpu | MigDevice
    metrics: list[Text]
    lease: Text
    history: Sequence[int | None] = ()


@dataclass
class SnapshotView:
    """A rich renderable with a heading, the node's faults, and the GPUs with all their details."""

    snapshot: Snapshot
    history: History | None = None
    # This adds each process's age, each lease's user, and the idle times. Piped output lacks those
    # by default, because programs rely on its layout.
    with_ages: bool = False
    # The snapshot before it was filtered, because a GPU's marks concern all of its users.
    whole: Snapshot | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        snapshot = self.snapshot
        heading = _heading(snapshot)
        if self.whole and len(snapshot.gpus) < len(self.whole.gpus):
            # This follows the host's name, because a narrow terminal wraps the end of the line.
            heading[0] += cells.shown_count(len(snapshot.gpus), len(self.whole.gpus))
        yield Text("  ").join(heading)
        yield from cells.node_faults(snapshot)
        if snapshot.HasField("error"):
            yield cells.finding(snapshot.error)
        elif not snapshot.gpus:
            yield text(NO_VISIBLE_MATCH if snapshot.filtering_active else NO_MATCH)
        waiters = waiter_table(snapshot, self.whole)
        if not snapshot.gpus:
            if waiters.row_count:
                yield Group(Text(), waiters)
            return
        yield Text()
        yield self._gpu_table(options.max_width, options.ascii_only or not console.is_terminal)
        if conditions := list(_condition_lines(snapshot, self._unfiltered_gpus())):
            yield Group(Text(), *conditions)
        with_ages = self.with_ages or console.is_terminal
        tenants = tenant_table(snapshot, with_details=with_ages)
        for table in (tenants, waiters, _process_table(snapshot, with_ages)):
            if table.row_count:
                yield Group(Text(), table)

    def _unfiltered_gpus(self) -> list[Gpu]:
        """Return the GPUs that are shown, each with all its processes and tenants."""
        by_index = {gpu.index: gpu for gpu in (self.whole or self.snapshot).gpus}
        return [by_index[gpu.index] for gpu in self.snapshot.gpus]

    def _gpu_table(self, width: int, ascii_only: bool) -> Table:
        gpus = self._unfiltered_gpus()
        rows = [row for gpu in gpus for row in _rows(gpu, self.snapshot, self.history or {}, width)]
        with_history = self.history is not None
        # The column for leases appears only while there are any.
        if lease_width := max(row.lease.cell_len for row in rows):
            width -= COLUMN_GAP + lease_width
        name_width, bar_width, history_width = _flexible_widths(width, rows, with_history)
        table = cells.table("GPU>", "Name", "Health", "Memory", "GiB>", "Util>", "Temp>", "Power>")
        table.columns[1].max_width = name_width
        table.columns[1].overflow = "crop" if ascii_only else "ellipsis"
        for column in table.columns:
            column.min_width = MIN_COLUMN_WIDTHS.get(str(column.header))
        if lease_width:
            table.add_column("Lease", no_wrap=True)
        if history_width:
            table.add_column("History", no_wrap=True, width=history_width, justify="right")
        for row in rows:
            bar = cells.memory_bar(row.device, bar_width, ascii_only=ascii_only)
            line = [row.label, row.name, row.health, bar, *row.metrics]
            if lease_width:
                line.append(row.lease)
            if history_width and row.history:
                line.append(cells.sparkline(row.history[-history_width:], ascii_only=ascii_only))
            table.add_row(*line)
        return table


def _flexible_widths(width: int, rows: Sequence[_Row], with_history: bool) -> tuple[int, int, int]:
    """Return the widths of the name, memory bar and history columns.

    These share the width that the other columns leave, so a narrow terminal shortens the names and
    drops the history (width 0) before it cuts any number.
    """
    remaining = width - COLUMN_GAP
    columns = zip(*((r.label, r.health, *r.metrics) for r in rows), strict=True)
    for minimum, column in zip(MIN_COLUMN_WIDTHS.values(), columns, strict=True):
        remaining -= COLUMN_GAP + max(minimum, *(cell.cell_len for cell in column))
    bar, history = MIN_BAR_WIDTH, 0
    if with_history and remaining >= MIN_NAME_WIDTH + bar + COLUMN_GAP + MIN_HISTORY_WIDTH:
        history = MIN_HISTORY_WIDTH
        remaining -= COLUMN_GAP
    longest_name = max(row.name.cell_len for row in rows)
    name = max(len("Name"), min(longest_name, remaining - bar - history))
    # The bar gets a third of any spare width, and the history gets the rest.
    spare = max(0, remaining - name - bar - history)
    bar = min(MAX_BAR_WIDTH, bar + (spare // 3 if history else spare))
    return name, bar, min(MAX_HISTORY_WIDTH, remaining - name - bar) if history else 0


def _rows(gpu: Gpu, snapshot: Snapshot, history: History, width: int) -> Iterator[_Row]:
    """Yield the GPU's row, and then one for each of its MIG devices."""
    name = cells.model(gpu)
    utilization = field(gpu.utilization, "gpu_percent", "{}%")
    temperature = field(gpu.thermal, "gpu_celsius", "{}C")
    metrics = [cells.memory_usage(gpu), utilization, temperature, cells.power(gpu)]
    health = cells.health(gpu)
    percents = list(history.get(gpu.index, ()))
    lease = _lease_cell(gpu, gpu, snapshot, width)
    yield _Row(text(gpu.index), name, health, gpu, metrics, lease, percents)
    for device in gpu.mig_devices:
        name = text(f" MIG {device.profile or cells.UNKNOWN}", "cyan")
        metrics = [cells.memory_usage(device), Text(), Text(), Text()]
        yield _Row(Text(), name, Text(), device, metrics, _lease_cell(device, gpu, snapshot, width))


def _lease_cell(device: Gpu | MigDevice, gpu: Gpu, snapshot: Snapshot, width: int) -> Text:
    marks = device_marks(device.sharing.tenants, processes_on(device, gpu), snapshot)
    if marks and width < MIN_WIDTH_FOR_ALL_MARKS:
        return marks[0].split(" ")[0]  # The tables below have the rest.
    return cells.comma_list([leased_mark(device.sharing), *marks])


def _heading(snapshot: Snapshot) -> list[Text]:
    """Return the parts of the first line: the host, the versions, and the sample time."""
    # `watch` keeps this line on the screen, so the node's faults cannot scroll out of sight.
    parts = [text(snapshot.hostname, "bold"), *cells.node_fault_codes(snapshot)]
    if snapshot.simulated:
        parts.append(text("SIMULATED", "bold magenta"))
    parts.append(text(f"driver {snapshot.driver_version or cells.UNKNOWN}"))
    parts.append(text(f"CUDA {snapshot.cuda_version or cells.UNKNOWN}"))
    parts.append(text(cells.local_time(snapshot.sample_time)))
    if snapshot.recovering:
        parts.append(text("waiting for lease holders", "yellow"))
    if snapshot.filtering_active:
        parts.append(text("filtered by CUDA_VISIBLE_DEVICES", "dim"))
    return parts


def _condition_lines(snapshot: Snapshot, gpus: Sequence[Gpu]) -> Iterator[Text]:
    """Yield a line for each condition and recent XID, and for what a GPU's row cannot say."""
    for gpu in gpus:
        style = cells.health(gpu).style
        for condition in gpu.health.conditions:
            yield cells.condition(f"GPU {gpu.index}", condition, str(style))
        codes = {condition.code for condition in gpu.health.conditions}
        for xid in {xid.code: xid for xid in gpu.health.recent_xids}.values():
            age = snapshot.sample_time.seconds - xid.event_time.seconds
            if f"XID_{xid.code}" not in codes and age < SHOW_XIDS_FOR_SECONDS:
                when = cells.local_time(xid.event_time)
                yield text(f"GPU {gpu.index} had XID {xid.code} at {when}: {xid.message}.", "dim")
        if is_on_host := uses_host_memory(gpu):
            available = cells.mebibytes(gpu.sharing, "available_bytes").plain
            yield text(f"GPU {gpu.index} uses the host's memory. Available to lease: {available}")
        # Without this line, a GPU whose processes are unknown would look idle.
        was_read = is_on_host or gpu.HasField("memory")
        if was_read and not lists_processes(gpu):
            yield text(f"GPU {gpu.index}: the driver did not list its processes.", "dim")
        elif size := used_bytes(unlisted_processes(gpu)):
            yield text(
                f"GPU {gpu.index}: the listed processes do not account for {format_mib(size)}.",
                "dim",
            )


def _process_table(snapshot: Snapshot, with_ages: bool) -> Table:
    ages = ("Age>", "Idle>") if with_ages else ()
    table = cells.table("GPU>", "PID>", "User", "Memory>", "SM>", *ages, "Process")
    for gpu in snapshot.gpus:
        for process in gpu.processes:
            *first, age, idle, name = process_cells(process, gpu, snapshot)
            table.add_row(*first, *((age, idle) if with_ages else ()), name)
    return table


def process_cells(process: Process, gpu: Gpu, snapshot: Snapshot) -> list[Text]:
    """Return a process's GPU, PID, user, memory, utilization, age, idle time and name."""
    name = field(process, "name")
    if process.intruder:
        name.append(" (intruder)", WARNING_STYLE)
    if process.mig_uuid:
        profiles = {device.uuid: device.profile for device in gpu.mig_devices}
        name.append(text(f" (MIG {profiles.get(process.mig_uuid) or process.mig_uuid})", "cyan"))
    if process.HasField("workload"):
        name.append(text(f" ({workload_name(process.workload)})", "dim"))
    idle = cells.duration(idle_seconds(process, snapshot), "yellow")
    return [
        *(text(gpu.index), text(process.pid), field(process, "user")),
        *(cells.mebibytes(process, "used_bytes"), field(process, "sm_percent", "{}%")),
        cells.duration(age_seconds(process, snapshot)),
        Text() if process.sm_percent else idle,
        name,
    ]
