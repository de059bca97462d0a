"""Decides what the full-screen display lists, and in which order."""

import copy
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from gpustat_client import NodeState
from gpustat_svc.cli.render import cells, fleet
from gpustat_svc.cli.render.snapshot import MAX_HISTORY_WIDTH, NO_MATCH, SnapshotView
from gpustat_svc.cli.snapshots import SELECTION_NOTE, narrowed
from gpustat_svc.model import usage
from gpustat_svc.model.devices import lists_processes
from gpustat_svc.model.node_names import readable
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
        if len(whole) == 1 and not whole[0].snapshot:
            notice = cells.text(f"Reconnecting. {whole[0].error}", "yellow")
            return DisplayPage([], console.render_lines(notice, pad=False))
        nodes, words = (
            [narrowed(node, wanted) for node in whole],
            WordFilter(self.filter_text, whole),
        )
        is_filtered = words.is_active or wanted.is_active
        top = [fleet.summary_line(whole)]
        if self._is_selection:
            top.append(cells.text(SELECTION_NOTE, "yellow"))
        if self.listing == "processes":
            processes = self._processes(nodes, words)
            if is_filtered:
                total = sum(1 for _process in fleet.processes_of(whole))
                top[0] += cells.shown_count(len(processes), total, "processes")
            header, *lines = fleet.process_lines(nodes, processes)
            lines = lines or [Text("No listed process matches.")]
            return _fitted_page([*top, header], lines + _unlisted_note(whole), console)
        chosen = [self._choose(*pair, words) for pair in zip(whole, nodes, strict=True)]
        if len(nodes) == 1 and (snapshot := chosen[0].snapshot):
            histories = self._histories[nodes[0].address]
            view = SnapshotView(snapshot, histories, whole=whole[0].snapshot)
            heading, *body = console.render_lines(view, pad=False)
            return DisplayPage([heading], body)
        if words.is_active:
            chosen = [_with_matching_waiters(node, words) for node in chosen]
            chosen = [node for node in chosen if _has_a_match(node, words)]
        if self.order != "index":
            chosen.sort(key=self._node_rank, reverse=True)
        if self.listing == "nodes":
            if words.is_active:
                top[0] += cells.shown_count(len(chosen), len(whole), "nodes")
            by_address = {node.address: node for node in whole}
            lines = [fleet.node_line(by_address[node.address]) for node in chosen]
            return _fitted_page(top, lines or [Text("No node matches.")], console)
        if is_filtered:
            top[0] += cells.shown_count(fleet.gpu_count(chosen), fleet.gpu_count(whole))
        ascii_only = console.options.ascii_only
        header, *lines = fleet.gpu_lines(whole, chosen, console.width, ascii_only, self._histories)
        lines += fleet.user_lines(whole, chosen)
        lines += fleet.lease_lines(chosen) if wanted.is_active else []
        lines += fleet.waiter_lines(chosen) if words.is_active else []
        return _fitted_page([*top, header], lines or [Text(NO_MATCH)], console)

    def _processes(self, nodes: Sequence[NodeState], words: WordFilter) -> list[fleet.NodeProcess]:
        """Return the processes that pass the filter, in the chosen order."""
        key, entries = PROCESS_ORDERS[self.order], []
        for node, snapshot, gpu in fleet.gpus_of(nodes):
            place = (node_terms(node), device_terms(gpu, snapshot)) if words.is_active else ()
            for process in gpu.processes:
                if not place or words.matches(*place, process_terms(process, snapshot)):
                    entries.append((-(key(process, snapshot) or 0), (node, gpu, process)))
        return [entry for _value, entry in sorted(entries, key=lambda pair: pair[0])]

    def _choose(self, whole: NodeState, node: NodeState, words: WordFilter) -> NodeState:
        """Return `node`, which is a part of `whole`, with its matching GPUs in the chosen order."""
        if not (node.snapshot and whole.snapshot):
            return node
        gpus = list(node.snapshot.gpus)
        if words.is_active:
            own, snapshot = node_terms(whole), whole.snapshot
            matching = {
                g.index for g in snapshot.gpus if words.matches(own, gpu_terms(g, snapshot))
            }
            gpus = [gpu for gpu in gpus if gpu.index in matching]
        gpus.sort(key=GPU_ORDERS[self.order], reverse=True)
        return dataclasses.replace(node, snapshot=usage.with_gpus(node.snapshot, gpus))

    def _node_rank(self, node: NodeState) -> int:
        """Return a node's sort value: the sum of its GPUs' values, or their highest temperature."""
        if not (snapshot := readable(node)):
            return -1
        values = list(map(GPU_ORDERS[self.order], snapshot.gpus))
        return max(values, default=0) if self.order == "temperature" else sum(values)


def _fitted_page(fixed: Sequence[Text], body: Sequence[Text], console: Console) -> DisplayPage:
    return DisplayPage(list(cells.fitted(fixed, console)), list(cells.fitted(body, console)))


def _with_matching_waiters(node: NodeState, words: WordFilter) -> NodeState:
    if not (snapshot := readable(node)):
        return node
    own, part = node_terms(node), copy.copy(snapshot)
    del part.waiters[:]
    part.waiters.extend(w for w in snapshot.waiters if words.matches(own, waiter_terms(w)))
    return dataclasses.replace(node, snapshot=part)


def _has_a_match(node: NodeState, words: WordFilter) -> bool:
    snapshot = readable(node)
    # A node that is unavailable, or has lost all its GPUs, must still be found.
    return bool(snapshot and (snapshot.gpus or snapshot.waiters)) or words.matches(node_terms(node))


def _unlisted_note(nodes: Sequence[NodeState]) -> list[Text]:
    """Return a line that counts the GPUs whose processes may not all be listed, or nothing."""
    gpus = (gpu for _node, _snapshot, gpu in fleet.gpus_of(nodes))
    count = sum(
        not lists_processes(gpu) or bool(list(usage.unlisted_processes(gpu))) for gpu in gpus
    )
    return [cells.text(f"GPUs that may have more processes: {count}.", "yellow")] if count else []
