"""A small scheduler: it leases memory for each job on the node that has the most room.

Run it to place some jobs on three simulated nodes, one of which has a faulty GPU. On real nodes,
a scheduler needs their --listen addresses, because read-only ones grant no lease.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpustat_client import (
    Client,
    Fleet,
    NeverFitsError,
    NodeState,
    NoRoomError,
    Tls,
    UnavailableError,
)


def room(node: NodeState) -> int:
    """Return the most memory that one GPU of a node can promise, or 0 if that is unknown."""
    if not node.snapshot or node.snapshot.recovering:
        return 0
    return max((gpu.sharing.available_bytes for gpu in node.snapshot.gpus), default=0)


@contextmanager
def place(fleet: Fleet, job: str, memory: str, tls: Tls | None = None) -> Iterator[str | None]:
    """Hold a lease for a job, and yield its node's name, or None if no node grants one."""
    with ExitStack() as stack:
        # Snapshots only give the order. The lease decides, so two schedulers never collide.
        for node in sorted(filter(room, fleet.nodes), key=room, reverse=True):
            client = stack.enter_context(Client(node.address, tls=tls))
            try:
                stack.enter_context(client.lease(memory, holder=job, wait=False))
            except (NoRoomError, NeverFitsError, UnavailableError):
                continue
            yield node.hostname  # A real job would start here, on the lease's `uuids`.
            return
        yield None


def main() -> None:
    from gpustat_svc.testing import SimulatedServer

    with ExitStack() as stack:
        servers = [stack.enter_context(SimulatedServer(1, hostname=f"node{n}")) for n in (1, 2, 3)]
        servers[1].raise_xid(0, 79)
        fleet = stack.enter_context(Fleet([server.address for server in servers]))
        for job in ("train", "evaluate", "sweep"):
            print(job, "->", stack.enter_context(place(fleet, job, "50GiB")))


if __name__ == "__main__":
    main()
