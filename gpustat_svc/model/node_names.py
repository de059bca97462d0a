"""Names the nodes of a lab for people, from their addresses and the host names that they report."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpustat_client import NodeState
from gpustat_svc._base.address import DEFAULT_PORT


def distinct(nodes: Iterable[NodeState]) -> list[NodeState]:
    """Return the nodes, with a server that was given under several addresses only once."""
    by_server: dict[object, NodeState] = {}
    for node in nodes:
        started = node.snapshot and node.snapshot.server_start_time.ToNanoseconds()
        by_server.setdefault((node.hostname, started) if started else node.address, node)
    return list(by_server.values())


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
