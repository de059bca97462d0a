"""A small scheduler: it leases memory for each job on the node that has the most room.

Its leases linger, and their tokens are in a file, so it can be restarted without losing any.

    python scheduler.py                      Places some jobs on three simulated nodes.
    python scheduler.py FILE SERVERS JOB...  Holds 50 GiB for each job, until you press Enter.

On real nodes, a scheduler needs their --listen addresses, because read-only ones grant no lease.
"""

import fcntl
import json
import logging
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from gpustat_client import (
    Client,
    Fleet,
    HeldLease,
    LeaseLostError,
    NeverFitsError,
    NodeState,
    NoRoomError,
    Tls,
    UnavailableError,
)

LINGER_SECONDS = 600  # The scheduler may be down for this long.

Placed = dict[str, str]  # The node's name, its address and the lease's token.

log = logging.getLogger("scheduler")


def room(node: NodeState) -> int:
    """Return the most memory that one GPU of a node can promise, or 0 if that is unknown."""
    if not node.snapshot or node.snapshot.recovering:
        return 0
    return max((gpu.sharing.available_bytes for gpu in node.snapshot.gpus), default=0)


class JobScheduler:
    """Holds a lease for each job. It starts by taking up the leases in its file.

    An earlier deployment may still be running, and using the same file.
    """

    def __init__(self, fleet: Fleet, path: Path, tls: Tls | None = None) -> None:
        self._fleet, self._path, self._tls = fleet, path, tls
        self._clients: dict[str, Client] = {}
        self._leases: dict[str, HeldLease] = {}
        self.jobs = self._load()  # The jobs that this deployment looks after.
        self.reclaim()

    def reclaim(self) -> None:
        """Take up the leases of the jobs, and forget those that are lost. Call it now and then."""
        for job, placed in list(self.jobs.items()):
            try:
                if job not in self._leases:
                    self._leases[job] = self._client(placed["address"]).reclaim(placed["token"])
                if error := self._leases[job].lost:
                    raise error
            except UnavailableError:
                continue  # The job may still be running, so its token stays for the next try.
            except LeaseLostError as error:
                self._leases.pop(job, None)
                del self.jobs[job]
                if error.code != "LEASE_TAKEN_OVER":  # Otherwise a later deployment has the job.
                    self._store(job, None)

    def place(self, job: str, memory: str) -> str | None:
        """Return the name of the node that has a lease for a job, or log why none grants one."""
        if placed := self._load().get(job):
            return placed["node"]
        refusals = []
        # Snapshots only give the order. The lease decides, so two schedulers never collide.
        for node in sorted(filter(room, self._fleet.nodes), key=room, reverse=True):
            client = self._client(node.address)
            try:
                # A real scheduler would also give `owner`, so that the job is not charged twice.
                lease = client.acquire(memory, holder=job, wait=False, linger=LINGER_SECONDS)
            except (NoRoomError, NeverFitsError, UnavailableError) as error:
                refusals.append(f"{node.hostname}: {error}")
                continue
            self._leases[job] = lease
            self.jobs[job] = {"node": node.hostname, "address": node.address, "token": lease.token}
            self._store(job, self.jobs[job])
            return node.hostname  # A real job would start here, on the lease's `uuids`.
        log.warning("%s is not placed. %s", job, " ".join(refusals) or "No live node has room.")
        return None

    def finish(self, job: str) -> None:
        """Release a job's lease, and forget the job, unless a later deployment has taken it."""
        self.reclaim()
        if lease := self._leases.pop(job, None):
            lease.release()
        if self.jobs.pop(job, None):
            self._store(job, None)

    def close(self) -> None:
        """Stop, and leave the leases to linger for the next start."""
        for client in self._clients.values():
            client.close()

    def _client(self, address: str) -> Client:
        if address not in self._clients:
            self._clients[address] = Client(address, tls=self._tls)
        return self._clients[address]

    def _load(self) -> dict[str, Placed]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def _store(self, job: str, placed: Placed | None) -> None:
        """Change one job in the file, and keep what another deployment has written there."""
        with ExitStack() as stack:
            stack.callback(os.close, directory := os.open(self._path.parent, os.O_RDONLY))
            fcntl.flock(directory, fcntl.LOCK_EX)
            jobs = {name: each for name, each in (self._load() | {job: placed}).items() if each}
            # Tokens are secrets, and only its owner can read a temporary file. The rename means
            # that a crash leaves either the old file or the new one.
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as draft:
                json.dump(jobs, draft)
                draft.flush()
                os.fsync(draft.fileno())
            Path(draft.name).replace(self._path)


def hold(path: str, servers: str, *jobs: str) -> None:
    with Fleet(servers) as fleet, closing(JobScheduler(fleet, Path(path))) as scheduler:
        for job in jobs:
            print(job, "->", scheduler.place(job, "50GiB"), flush=True)
        input()
        for job in list(scheduler.jobs):
            scheduler.finish(job)


def simulate() -> None:
    from gpustat_svc.testing import SimulatedServer

    with ExitStack() as stack:
        servers = [stack.enter_context(SimulatedServer(1, hostname=f"node{n}")) for n in (1, 2, 3)]
        servers[1].raise_xid(0, 79)
        fleet = stack.enter_context(Fleet([server.address for server in servers]))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "jobs.json")
        scheduler = stack.enter_context(closing(JobScheduler(fleet, path)))
        for job in ("train", "evaluate", "sweep"):
            print(job, "->", scheduler.place(job, "50GiB"))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        simulate()
    elif len(sys.argv) == 2:
        sys.exit(__doc__)
    else:
        hold(*sys.argv[1:])
