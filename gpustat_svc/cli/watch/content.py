"""Decides what the full-screen display lists, and in which order."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from gpustat_client import NodeState
from gpustat_svc.cli.render import cells, fleet
from gpustat_svc.cli.render.snapshot import MAX_HISTORY_WIDTH, NO_MATCH, SnapshotView
from gpustat_svc.cli.snapshots import SELECTION_NOTE
from gpustat_svc.model import usage
from gpustat_svc.model.node_names import readable, readable_snapshots
from gpustat_svc.model.usage_filter import UsageFilter
from gpustat_svc.model.word_filter import (
    WordFilter,
    device_terms,
    gpu_terms,
    node_terms,
    process_terms,
    waiter_terms,
)
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process, Snapshot

# Each order puts the largest value first. An unknown value reads as 0, and so comes last.
GPU_ORDERS: dict[str, Callable[[Gpu], int]] = {
    "index": lambda _gpu: 0,
    "free memory": lambda gpu: usage.memory_of(gpu).free_bytes,
    "utilization": lambda gpu: gpu.utilization.gpu_percent,
    "temperature": lambda gpu: gpu.thermal.gpu_celsius,
}
PROCESS_ORDERS: dict[str, Callable[[Process, Snapshot], int | None]] = {
    "memory": lambda process, _snapshot: process.used_bytes,
    "idle time": usage.idle_seconds,
    "age": usage.age_seconds,
}

LISTINGS = ("GPUs", "processes", "nodes")

Line = Text | list[Segment]


class DisplayPage(NamedTuple):
    """The lines that stay at the top, and those that scroll."""

    fixed: Sequence[Line]
    body: Sequence[Line]


class Content:
    """The user's choices of list, order and filter, and each GPU's recent utilization."""

    def __init__(self, *, is_selection: bool = False) -> None:
        self._is_selection = is_selection  # The servers send only some of their GPUs.
        self.filter_text = ""
        self.listing = LISTINGS[0]
        self._order_number = 0
        self._histories: dict[str, dict[int, deque[int | None]]] = defaultdict(dict)

    @property
    def order(self) -> str:
        names = list(PROCESS_ORDERS if self.listing == "processes" else GPU_ORDERS)
        return names[self._order_number % len(names)]

    def next_order(self) -> None:
        self._order_number += 1

    def next_listing(self, node_count: int) -> str:
        choices = LISTINGS if node_count > 1 else LISTINGS[:2]
        return choices[(choices.index(self.listing) + 1) % len(choices)]

    def switch_listing(self, node_count: int) -> None:
        self.listing, self._order_number = self.next_listing(node_count), 0

    def record(self, node: NodeState) -> None:
        """Append each GPU's utilization to its history, or None if the node lacks it."""
        gpus = node.snapshot.gpus if node.snapshot else ()
        measured = (gpu for gpu in gpus if gpu.utilization.HasField("gpu_percent"))
        percents = {gpu.index: gpu.utilization.gpu_percent for gpu in measured}
        histories = self._histories[node.address]
        for index in histories.keys() | percents.keys():
            histories.setdefault(index, deque(maxlen=MAX_HISTORY_WIDTH)).append(percents.get(index))

    def page(
        self, whole: Sequence[NodeState], wanted: UsageFilter, console: Console
    ) -> DisplayPage:
        """Return the chosen listing, narrowed by the options and by the filter."""
        if len(whole) == 1 and not whole[0].snapshot:
            notice = cells.text(f"Reconnecting. {whole[0].error}", "yellow")
            return DisplayPage([], console.render_lines(notice, pad=False))
        words = WordFilter(self.filter_text, whole)
        if self.listing == "processes":
            page = self._processes_page(whole, wanted, words)
        else:
            shown = [self._choose(node, wanted, words) for node in whole]
            if len(whole) == 1:
                page = self._one_node_page(whole[0], shown[0], console)
            else:
                page = self._many_nodes_page(whole, shown, wanted, words, console)
        notes = [SELECTION_NOTE] if self._is_selection else []
        notes += wanted.notes(readable_snapshots(whole).values())
        body = [*page.body, *(cells.text(note, "yellow") for note in notes)]
        return DisplayPage(_fitted(page.fixed, console), _fitted(body, console))

    def _one_node_page(self, whole: NodeState, shown: NodeState, console: Console) -> DisplayPage:
        assert shown.snapshot
        view = SnapshotView(shown.snapshot, self._histories[whole.address], whole=whole.snapshot)
        heading, *body = console.render_lines(view, pad=False)
        return DisplayPage([heading], body)

    def _many_nodes_page(
        self,
        whole: Sequence[NodeState],
        chosen: Sequence[NodeState],
        wanted: UsageFilter,
        words: WordFilter,
        console: Console,
    ) -> DisplayPage:
        shown = [node for node in chosen if _has_a_match(node, words)]
        if self.order != "index":
            shown.sort(key=self._node_rank, reverse=True)
        summary = fleet.summary_line(whole)
        if self.listing == "nodes":
            if words.is_active:
                summary += cells.shown_count(len(shown), len(whole), "nodes")
            by_address = {node.address: node for node in whole}
            lines = [fleet.node_line(by_address[node.address]) for node in shown]
            return DisplayPage([summary], lines or [Text("No node matches.")])
        if words.is_active or wanted.is_active:
            summary += cells.shown_count(fleet.gpu_count(shown), fleet.gpu_count(whole))
        ascii_only = console.options.ascii_only
        header, *lines = fleet.gpu_lines(whole, shown, console.width, ascii_only, self._histories)
        lines = lines or [Text(NO_MATCH)]
        lines += fleet.user_lines(whole, shown)
        lines += fleet.lease_lines(shown) if wanted.is_active else []
        lines += fleet.waiter_lines(whole, shown) if words.is_active else []
        return DisplayPage([summary, header], lines)

    def _processes_page(
        self, whole: Sequence[NodeState], wanted: UsageFilter, words: WordFilter
    ) -> DisplayPage:
        key, entries = PROCESS_ORDERS[self.order], []
        for node, snapshot, gpu in fleet.gpus_of(whole):
            place = (node_terms(node), device_terms(gpu, snapshot)) if words.is_active else ()
            for process in gpu.processes:
                is_found = not place or words.matches(*place, process_terms(process, snapshot))
                if is_found and wanted.matches(process, snapshot):
                    entries.append((-(key(process, snapshot) or 0), (node, gpu, process)))
        processes = [entry for _value, entry in sorted(entries, key=lambda pair: pair[0])]
        summary = fleet.summary_line(whole)
        if words.is_active or wanted.is_active:
            total = len(list(fleet.processes_of(whole)))
            summary += cells.shown_count(len(processes), total, "processes")
        header, *lines = fleet.process_lines(whole, processes)
        lines = lines or [Text("No listed process matches.")]
        if count := sum(usage.may_have_more_processes(gpu) for *_, gpu in fleet.gpus_of(whole)):
            lines.append(cells.text(f"GPUs that may have more processes: {count}.", "yellow"))
        return DisplayPage([summary, header], lines)

    def _choose(self, node: NodeState, wanted: UsageFilter, words: WordFilter) -> NodeState:
        """Return a node with only its matching waiters and GPUs, the GPUs in the chosen order."""
        if not (snapshot := node.snapshot):
            return node
        gpus, waiters = list(wanted.apply(snapshot).gpus), list(snapshot.waiters)
        if words.is_active:
            own = node_terms(node)
            found = {g.index for g in snapshot.gpus if words.matches(own, gpu_terms(g, snapshot))}
            gpus = [gpu for gpu in gpus if gpu.index in found]
            waiters = [waiter for waiter in waiters if words.matches(own, waiter_terms(waiter))]
        part = usage.with_gpus(snapshot, sorted(gpus, key=GPU_ORDERS[self.order], reverse=True))
        del part.waiters[:]
        part.waiters.extend(waiters)
        return dataclasses.replace(node, snapshot=part)

    def _node_rank(self, node: NodeState) -> int:
        """Return a node's sort value: the sum of its GPUs' values, or their highest temperature."""
        if not (snapshot := readable(node)):
            return -1
        values = list(map(GPU_ORDERS[self.order], snapshot.gpus))
        return max(values, default=0) if self.order == "temperature" else sum(values)


def _has_a_match(node: NodeState, words: WordFilter) -> bool:
    snapshot = readable(node)
    # A node that is unavailable, or has lost all its GPUs, must still be found.
    return bool(snapshot and (snapshot.gpus or snapshot.waiters)) or words.matches(node_terms(node))


def _fitted(lines: Iterable[Line], console: Console) -> list[Line]:
    """Return lines that fit the console. Those that are segments have been rendered to fit."""
    parts = (cells.fitted([line], console) if isinstance(line, Text) else [line] for line in lines)
    return [line for part in parts for line in part]
