"""Prints snapshots for `show` and `watch`, after applying --user and --idle-for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gpustat_client import NodeState
from gpustat_svc.agent.snapshots.selection import summarize
from gpustat_svc.cli.output import print_json, print_node_json
from gpustat_svc.model.node_names import distinct
from gpustat_svc.model.usage_filter import UsageFilter
from gpustat_svc.v1.gpu_stats_pb2 import GetSnapshotResponse
from gpustat_svc.v1.snapshot_pb2 import Snapshot

# The `render` package is imported inside functions, so that `serve` and --json never load rich.

SELECTION_NOTE = "The counts and totals cover only the GPUs that the options select."


def is_selection(request: Mapping[str, Any]) -> bool:
    """Return whether options such as --model make the servers leave out GPUs."""
    has_limit = (request["min_free_bytes"], request["max_utilization_percent"]) != (None, None)
    return has_limit or any(request[name] for name in ("devices", "model", "healthy_only"))


def narrowed(node: NodeState, wanted: UsageFilter) -> NodeState:
    """Return a node with only the processes and leases that pass the filter, and their GPUs."""
    if not node.snapshot:
        return node
    return dataclasses.replace(node, snapshot=_narrowed_snapshot(node.snapshot, wanted))


def print_snapshot(snapshot: Snapshot, wanted: UsageFilter, as_json: bool) -> None:
    shown = _narrowed_snapshot(snapshot, wanted)
    if as_json:
        print_json(GetSnapshotResponse(snapshot=shown))
    else:
        from gpustat_svc.cli.render.screen import print_view
        from gpustat_svc.cli.render.snapshot import SnapshotView

        print_view(SnapshotView(shown, with_ages=wanted.is_active, whole=snapshot))


def print_nodes(nodes: Sequence[NodeState], wanted: UsageFilter, as_json: bool) -> None:
    if as_json:
        for node in (narrowed(node, wanted) for node in nodes):
            print_node_json(node.address, GetSnapshotResponse(snapshot=node.snapshot), node.error)
    else:
        from gpustat_svc.cli.render.fleet import FleetView
        from gpustat_svc.cli.render.screen import print_view

        whole = distinct(nodes)
        shown = [narrowed(node, wanted) for node in whole]
        print_view(FleetView(whole, shown, with_matches=wanted.is_active))


def _narrowed_snapshot(snapshot: Snapshot, wanted: UsageFilter) -> Snapshot:
    if (part := wanted.apply(snapshot)) is not snapshot:
        part.summary.CopyFrom(summarize(part.gpus))
    return part
