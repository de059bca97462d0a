"""Tells the nodes of a lab apart, and names them by their addresses and their host names."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpustat_client import NodeState
from gpustat_svc._base.address import DEFAULT_PORT
from gpustat_svc.v1.snapshot_pb2 import Snapshot


def distinct(nodes: Iterable[NodeState]) -> list[NodeState]:
    """Return the nodes, with a server that was given under several addresses only once."""
    by_server: dict[object, NodeState] = {}
    for node in nodes:
        started = node.snapshot and node.snapshot.server_start_time.ToNanoseconds()
        by_server.setdefault((node.hostname, started) if started else node.address, node)
    return list(by_server.values())


def readable(node: NodeState) -> Snapshot | None:
    """Return a node's snapshot, unless it has none or its driver cannot be read."""
    return None if not node.snapshot or node.snapshot.HasField("error") else node.snapshot


def readable_snapshots(nodes: Iterable[NodeState]) -> dict[str, Snapshot]:
    """Return the snapshot of each readable node, by its address."""
    return {node.address: snapshot for node in nodes if (snapshot := readable(node))}


def full_name(address: str, hostname: str) -> str:
    """Return a host name, with the address in parentheses if that says more."""
    host = address.removesuffix(f":{DEFAULT_PORT}")
    return host if hostname in ("", host) else f"{hostname} ({host})"


def short_names(hostnames: Mapping[str, str]) -> dict[str, str]:
    """Return a distinct name for each address: its host name, if no other has the same."""
    counts = Counter(hostnames.values())
    return {
        address: name if name and counts[name] == 1 else full_name(address, "")
        for address, name in hostnames.items()
    }
