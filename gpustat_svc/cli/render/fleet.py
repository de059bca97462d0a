"""Renders the snapshots of several nodes, with one line for each GPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from gpustat_client import NodeState
from gpustat_svc._base.text import short_list
from gpustat_svc.cli.output import format_error
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import field, text
from gpustat_svc.cli.render.lease_marks import device_marks, leased_mark, tenant_marks
from gpustat_svc.cli.render.snapshot import History, process_cells
from gpustat_svc.cli.render.tenants import (
    WAITER_HEADERS,
    device_label,
    leased_size,
    queue_view,
    tenant_name,
    waiter_cells,
)
from gpustat_svc.model import tenants, usage
from gpustat_svc.model.devices import is_usable, lists_processes
from gpustat_svc.model.node_names import full_name, readable, readable_snapshots, short_names
from gpustat_svc.model.states import count_states, states_of
from gpustat_svc.model.totals import add_up
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_HEALTHY,
    Gpu,
    Process,
    Snapshot,
    Tenant,
)

# A terminal of at least this width gets more columns, and each user's memory.
WIDE = 120
HISTORY_WIDTH = 20

PROCESS_HEADERS = ("Node", "GPU>", "PID>", "User", "Memory>", "SM>", "Age>", "Idle>", "Process")
LEASE_HEADERS = ("Node", "GPU>", "User", "Leased>", "Held>", "Idle>", "Lease")

NodeProcess = tuple[NodeState, Gpu, Process]


@dataclass
class FleetView:
    """A rich renderable with each node's GPUs, and then the totals by user."""

    whole: Sequence[NodeState]
    nodes: Sequence[NodeState]  # The nodes of `whole`, with only what passes the filter.
    with_matches: bool = False  # This adds a table of the leases, and one of the processes.

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        ascii_only = options.ascii_only or not console.is_terminal
        summary = summary_line(self.whole)
        if self.with_matches:
            summary += cells.shown_count(gpu_count(self.nodes), gpu_count(self.whole))
        lines = [summary, Text()]
        lines += gpu_lines(self.whole, self.nodes, options.max_width, ascii_only)
        lines += user_lines(self.whole, self.nodes)
        if self.with_matches:
            lines += lease_lines(self.nodes)
            if processes := list(processes_of(self.nodes)):
                lines += [Text(), *process_lines(self.nodes, processes)]
        for line in cells.fitted(lines, console):
            yield from line.render(console, end="\n")


def processes_of(nodes: Sequence[NodeState]) -> Iterator[NodeProcess]:
    return ((node, gpu, process) for node, _, gpu in gpus_of(nodes) for process in gpu.processes)


def summary_line(nodes: Sequence[NodeState]) -> Text:
    """Return a line such as "6 nodes, 1 unavailable   40 GPUs, 12 free, 1 unhealthy"."""
    snapshots = readable_snapshots(nodes).values()
    line = Text.assemble((_count(len(nodes), "node"), "bold"))
    if away := len(nodes) - len(snapshots):
        line.append(f", {away} unavailable", "bold red")
    if faulty := sum(bool(node.snapshot and node.snapshot.conditions) for node in nodes):
        line.append(f", {faulty} with a fault", "bold red")
    line.append(f"   {_count(gpu_count(nodes), 'GPU')}", "bold")
    counts = count_states(snapshots)
    line.append(f", {counts['free']} free", "bold green")
    for state in ("unhealthy", "cordoned", "unknown"):
        if counts[state]:
            line.append(f", {counts[state]} {state}", cells.HEALTH_STYLES[state])
    return line


def gpu_count(nodes: Sequence[NodeState]) -> int:
    return sum(len(snapshot.gpus) for snapshot in readable_snapshots(nodes).values())


def gpu_lines(
    whole: Sequence[NodeState],
    nodes: Sequence[NodeState],
    width: int,
    ascii_only: bool,
    histories: Mapping[str, History] | None = None,
) -> list[Text]:
    """Return a header, and for each node a line about it and one for each of its faults and GPUs.

    `nodes` has only the GPUs to list. `whole` has the same nodes unfiltered, to count free GPUs
    and to mark leases.
    """
    headers = ["GPU>", "Name", "Memory", "GiB>", "Util>", "Temp>"]
    if is_wide := width >= WIDE:
        headers.insert(2, "Health")
        headers += ["Power>", "History"] if histories is not None else ["Power>"]
    rows, unfiltered = [], {(node.address, gpu.index): gpu for node, _, gpu in gpus_of(whole)}
    for node, snapshot, gpu in gpus_of(nodes):
        row = _gpu_cells(gpu, is_wide, ascii_only)
        if is_wide and histories is not None:
            history = list(histories.get(node.address, {}).get(gpu.index, ()))
            percents = ([None] * HISTORY_WIDTH + history)[-HISTORY_WIDTH:]
            row.append(cells.sparkline(percents, ascii_only=ascii_only))
        use = _occupants(gpu, unfiltered[node.address, gpu.index], snapshot, is_wide=is_wide)
        rows.append([*row, use])
    remaining = iter(cells.aligned([*headers, "Use"], rows))
    lines, by_address = [next(remaining)], {node.address: node for node in whole}
    for node in nodes:
        lines.append(node_line(by_address[node.address]))
        lines += cells.node_faults(node.snapshot) if node.snapshot else []
        lines += [next(remaining) for _gpu in gpus_of([node])]
    return lines


def node_line(node: NodeState) -> Text:
    """Return a node's name and faults, and how many of its GPUs are free or why that is unknown."""
    line = Text.assemble(text(full_name(node.address, node.hostname), "bold cyan"), "  ")
    if not (snapshot := node.snapshot):
        return line + text(format_error(node.error) if node.error else node.status, "red")
    for code in cells.node_fault_codes(snapshot):
        line += code + "  "
    if snapshot.HasField("error"):
        return line + text(f"{snapshot.error.code}: {snapshot.error.message}", "red")
    if snapshot.gpus:
        free = usage.free_count(snapshot)
        line.append(f"{free} of {len(snapshot.gpus)} free", "green" if free else "dim")
        if unknown := count_states([snapshot])["unknown"]:
            line.append(f", {unknown} unknown", cells.HEALTH_STYLES["unknown"])
    else:
        line.append("No GPU matches.", "dim")
    notes = (
        (snapshot.waiter_count, f"{snapshot.waiter_count} waiting", "yellow"),
        (snapshot.recovering, "waiting for lease holders", "yellow"),
        (snapshot.simulated, "SIMULATED", "bold magenta"),
    )
    return Text("  ").join([line, *(text(words, style) for shown, words, style in notes if shown)])


def user_lines(whole: Sequence[NodeState], nodes: Sequence[NodeState]) -> list[Text]:
    """Return an empty line and the totals of the users in `nodes`, or nothing without users.

    Each total covers `whole`, whatever `nodes` leaves out.
    """
    names, snapshots = _names(whole), readable_snapshots(whole)
    everyone = add_up(snapshots)["owner"]
    shown, owners = set(), {usage.UNKNOWN_OWNER}
    for node, _snapshot, gpu in gpus_of(nodes):
        shown.add((node.address, gpu.index))
        owners.update(map(usage.owner_name, gpu.processes))
        owners.update(map(usage.owner_name, tenants.tenants_of(gpu)))
    listed = [t for t in everyone if t.name in owners and not shown.isdisjoint(t.gpus)]
    if not listed:
        return []
    rows = [
        [
            *(text(total.name), text(len(total.gpus))),
            cells.gibibytes(total.size, at_least=total.is_partial),
            cells.gibibytes(total.idle_size) if total.idle_size else Text(),
            text(short_list(names[address] for address, _index in total.gpus)),
        ]
        for total in listed
    ]
    notes = []
    if len(listed) < len(everyone) or len(shown) < gpu_count(whole):
        notes.append(
            f"{len(listed)} of {_count(len(everyone), 'user')}, with their totals over all GPUs."
        )
    for total in everyone:
        if total.name == usage.UNKNOWN_OWNER and total not in listed:
            notes.append(f"Some use of {_count(len(total.gpus), 'other GPU')} has no known owner.")
    if away := [names[node.address] for node in whole if node.address not in snapshots]:
        notes.append(f"The use of {short_list(away)} is unknown, and not counted.")
    if recovering := [names[address] for address, each in snapshots.items() if each.recovering]:
        notes.append(f"Leases on {short_list(recovering)} may be missing.")
    headers = ("User", "GPUs>", "Memory>", "Idle>", "Nodes")
    return [Text(), *(text(note, "yellow") for note in notes), *cells.aligned(headers, rows)]


def waiter_lines(whole: Sequence[NodeState], nodes: Sequence[NodeState]) -> list[Text]:
    """Return a table of the waiters in `nodes`, and a count of those that `whole` does not name."""
    names = _names(whole)
    rows = [
        [text(names[address]), *waiter_cells(waiter, snapshot)]
        for address, snapshot in readable_snapshots(nodes).items()
        for waiter in snapshot.waiters
    ]
    lines = [Text(), *cells.aligned(("Node", *WAITER_HEADERS), rows)] if rows else []
    if more := sum(s.waiter_count - len(s.waiters) for s in readable_snapshots(whole).values()):
        lines.append(text(f"The nodes do not name {_count(more, 'more waiter')}.", "yellow"))
    return lines


def lease_lines(nodes: Sequence[NodeState]) -> list[Text]:
    """Return an empty line and a table of the leases on each device, or nothing without leases."""
    names = _names(nodes)
    rows = [
        [
            *(text(names[node.address]), device_label(device, gpu), field(lease, "user")),
            *(leased_size(lease), cells.duration(usage.age_seconds(lease, snapshot))),
            cells.duration(usage.idle_seconds(lease, snapshot), "yellow"),
            cells.comma_list([tenant_name(lease), *tenant_marks(lease, snapshot)]),
        ]
        for node, snapshot, gpu in gpus_of(nodes)
        for device, lease in tenants.leases_of(gpu)
    ]
    return [Text(), *cells.aligned(LEASE_HEADERS, rows)] if rows else []


def process_lines(nodes: Sequence[NodeState], processes: Sequence[NodeProcess]) -> list[Text]:
    names = _names(nodes)
    rows = [
        [text(names[node.address]), *process_cells(process, gpu, node.snapshot)]
        for node, gpu, process in processes
        if node.snapshot
    ]
    return cells.aligned(PROCESS_HEADERS, rows)


def queues_view(nodes: Sequence[NodeState]) -> Group:
    """Return each node's leases and waiters, or one line for a node that has neither."""
    parts: list[RenderableType] = []
    for node in nodes:
        if not (snapshot := readable(node)):
            parts.append(node_line(node))
            continue
        name = text(full_name(node.address, node.hostname), "bold cyan")
        has_leases = any(any(tenants.leases_of(gpu)) for gpu in snapshot.gpus)
        if has_leases or snapshot.waiter_count or snapshot.recovering:
            parts += [name, queue_view(snapshot), Text()]
        else:
            parts.append(Text.assemble(name, "  No lease is held, and nobody is waiting."))
    return Group(*parts)


def gpus_of(nodes: Sequence[NodeState]) -> Iterator[tuple[NodeState, Snapshot, Gpu]]:
    for node in nodes:
        if snapshot := readable(node):
            yield from ((node, snapshot, gpu) for gpu in snapshot.gpus)


def _gpu_cells(gpu: Gpu, is_wide: bool, ascii_only: bool) -> list[Text]:
    name = cells.model(gpu)
    name.truncate(26 if is_wide else 14, overflow="crop" if ascii_only else "ellipsis")
    return [
        *(text(gpu.index), name),
        *([cells.health(gpu)] if is_wide else []),
        cells.memory_bar(gpu, 12 if is_wide else 6, ascii_only=ascii_only),
        cells.memory_usage(gpu),
        field(gpu.utilization, "gpu_percent", "{:>3}%"),
        field(gpu.thermal, "gpu_celsius", "{}C"),
        *([cells.power(gpu)] if is_wide else []),
    ]


def _occupants(gpu: Gpu, unfiltered: Gpu, snapshot: Snapshot, *, is_wide: bool) -> Text:
    """Return a GPU's condition codes, the marks of its leases, and its users or "free"."""
    health = cells.health(gpu)
    parts = [text(condition.code, str(health.style)) for condition in gpu.health.conditions]
    if not is_wide:  # There is no room for the codes, or for a column that mostly says "healthy".
        parts = [health] if gpu.health.state != HEALTH_STATE_HEALTHY else []
    if usage.is_free(gpu, snapshot):
        parts.append(text("free", "bold green"))
    leased = leased_mark(unfiltered.sharing)
    if marks := device_marks(tenants.tenants_of(unfiltered), unfiltered.processes, snapshot):
        # These come first, because a narrow terminal cuts the end of the line. "leased" follows
        # them, so that they do not seem to accuse the first user.
        parts += [*marks, leased]
    parts += _users(gpu, unfiltered, snapshot, with_sizes=is_wide)
    parts += [] if marks else [leased]
    users = {process.user for process in gpu.processes} - {""}
    for tenant in tenants.tenants_of(gpu):  # These can hold a GPU without running anything on it.
        if tenant.lease_holder and tenant.user not in users:
            parts.append(text(tenant.lease_holder) + _idle_note([tenant], snapshot))
        elif not unfiltered.processes:
            parts.append(tenant_name(tenant))
    if usage.uses_host_memory(gpu) and gpu.sharing.HasField("available_bytes"):
        parts.append(text(f"{gpu.sharing.available_bytes // cells.GIB}Gi to lease", "cyan"))
    if devices := gpu.mig_devices:
        free = sum(usage.is_free(device, snapshot) for device in devices)
        parts.append(text(f"MIG: {free} of {len(devices)} free", "cyan"))
    return cells.comma_list(parts)


def _users(gpu: Gpu, unfiltered: Gpu, snapshot: Snapshot, *, with_sizes: bool) -> Iterator[Text]:
    """Yield the owner of each of a GPU's processes once, and "unknown" if there may be others."""
    by_user = defaultdict(list)
    for process in (*gpu.processes, *usage.unlisted_processes(unfiltered)):
        by_user[usage.owner_name(process)].append(process)
    is_undecided = "unknown" in states_of(gpu, snapshot) and is_usable(gpu)
    if is_undecided or not lists_processes(gpu):
        by_user.setdefault(usage.UNKNOWN_OWNER, [])
    for user, processes in by_user.items():
        part, size = text(user), usage.used_bytes(processes) if with_sizes else None
        if size and all(process.HasField("used_bytes") for process in processes):
            part.append(f" {size / cells.GIB:.0f}Gi" if size >= cells.GIB else " <1Gi", "dim")
        elif size and size >= cells.GIB:
            part.append(f" >={size // cells.GIB}Gi", "dim")
        yield part + _idle_note(processes, snapshot)


def _idle_note(items: Iterable[Process | Tenant], snapshot: Snapshot) -> Text:
    """Return the time for which all of these have been idle, or nothing below the threshold."""
    seconds = min((usage.idle_seconds(item, snapshot) or 0 for item in items), default=0)
    is_long = seconds >= usage.IDLE_AFTER_SECONDS
    return text(f" idle {cells.duration(seconds).plain}" if is_long else "", "yellow")


def _names(nodes: Sequence[NodeState]) -> dict[str, str]:
    return short_names({node.address: node.hostname for node in nodes})


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
