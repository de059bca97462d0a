"""Decides what the full-screen display lists, and in which order."""

import dataclasses
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from gpustat_client import NodeState
from gpustat_svc.cli.render import cells, fleet
from gpustat_svc.cli.render.snapshot import MAX_HISTORY_WIDTH, NO_MATCH, SnapshotView
from gpustat_svc.cli.snapshots import narrowed
from gpustat_svc.model import usage
from gpustat_svc.model.tenants import tenants_of
from gpustat_svc.model.usage_filter import UsageFilter
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process, Snapshot, Tenant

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

    def __init__(self) -> None:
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
        nodes = [narrowed(node, wanted) for node in whole]
        if len(nodes) == 1 and not nodes[0].snapshot:
            notice = cells.text(f"Reconnecting. {nodes[0].error}", "yellow")
            return DisplayPage([], console.render_lines(notice, pad=False))
        summary = fleet.summary_line(whole)
        if self.listing == "processes":
            header, *lines = self._process_lines(nodes)
            return _fitted_page([summary, header], lines or [Text("No process matches.")], console)
        chosen = [self._choose_gpus(node) for node in nodes]
        if len(nodes) == 1 and (snapshot := chosen[0].snapshot):
            view = SnapshotView(
                snapshot, self._histories[nodes[0].address], whole=whole[0].snapshot
            )
            heading, *body = console.render_lines(view, pad=False)
            return DisplayPage([heading], body)
        if self.filter_text.strip():
            chosen = [node for node in chosen if self._keeps(node)]
        if self.order != "index":
            chosen.sort(key=self._node_rank, reverse=True)
        if self.listing == "nodes":
            by_address = {node.address: node for node in whole}
            lines = [fleet.node_line(by_address[node.address]) for node in chosen]
            return _fitted_page([summary], lines or [Text("No node matches.")], console)
        ascii_only = console.options.ascii_only
        header, *lines = fleet.gpu_lines(whole, chosen, console.width, ascii_only, self._histories)
        lines += fleet.user_lines(chosen)
        lines += fleet.lease_lines(chosen) if wanted.is_active else []
        return _fitted_page([summary, header], lines or [Text(NO_MATCH)], console)

    def _process_lines(self, nodes: Sequence[NodeState]) -> list[Text]:
        key = PROCESS_ORDERS[self.order]
        processes = [
            (node, gpu, process)
            for node, gpu, process in fleet.processes_of(nodes)
            if self._matches([*_gpu_words(node, gpu), *_process_words(process)])
        ]
        processes.sort(key=lambda entry: -(key(entry[2], entry[0].snapshot or Snapshot()) or 0))
        return fleet.process_lines(nodes, processes)

    def _choose_gpus(self, node: NodeState) -> NodeState:
        if not node.snapshot:
            return node
        gpus = [
            gpu
            for gpu in node.snapshot.gpus
            if self._matches(
                _gpu_words(node, gpu)
                + [word for tenant in tenants_of(gpu) for word in _tenant_words(tenant)]
                + [word for process in gpu.processes for word in _process_words(process)]
            )
        ]
        gpus.sort(key=GPU_ORDERS[self.order], reverse=True)
        return dataclasses.replace(node, snapshot=usage.with_gpus(node.snapshot, gpus))

    def _keeps(self, node: NodeState) -> bool:
        if snapshot := fleet.readable(node):
            # A node that has lost all its GPUs must still be found.
            return bool(snapshot.gpus or (snapshot.conditions and self._matches(_node_words(node))))
        return self._matches([*_node_words(node), node.status, "unavailable"])

    def _node_rank(self, node: NodeState) -> int:
        """Return a node's sort value: the sum of its GPUs' values, or their highest temperature."""
        if not (snapshot := fleet.readable(node)):
            return -1
        values = list(map(GPU_ORDERS[self.order], snapshot.gpus))
        return max(values, default=0) if self.order == "temperature" else sum(values)

    def _matches(self, words: Iterable[str]) -> bool:
        """Return whether each word of the filter is a prefix of one of `words`, or of its parts."""
        text = " ".join(words).lower()
        wanted = self.filter_text.lower().split()
        return all(re.search(rf"(?<![a-z0-9]){re.escape(word)}", text) for word in wanted)


def _fitted_page(fixed: Sequence[Text], body: Sequence[Text], console: Console) -> DisplayPage:
    return DisplayPage(list(cells.fitted(fixed, console)), list(cells.fitted(body, console)))


def _node_words(node: NodeState) -> list[str]:
    codes = [fault.code for fault in node.snapshot.conditions] if node.snapshot else []
    return [node.address, node.hostname, *codes, "fault" if codes else ""]


def _gpu_words(node: NodeState, gpu: Gpu) -> list[str]:
    is_free = node.snapshot and usage.is_free(gpu, node.snapshot)
    return [
        *_node_words(node),
        *(gpu.name, cells.health(gpu.health.state).plain),
        *(condition.code for condition in gpu.health.conditions),
        "free" if is_free else "",
    ]


def _tenant_words(tenant: Tenant) -> list[str]:
    return [tenant.lease_holder, tenant.user, usage.workload_name(tenant.workload)]


def _process_words(process: Process) -> list[str]:
    return [str(process.pid), process.user, process.name, usage.workload_name(process.workload)]
