"""A node on a simulated clock, with the real lease queue, client sessions and extender rule.

Only the network and the driver are imitated, so that stalls can be made to happen at any moment.
"""

import random
import time
from collections import Counter, deque
from contextlib import ExitStack

from grpc import StatusCode

from gpustat_client import GpuStatsError, HeldLease
from gpustat_client._lease import LeaseSession
from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.tenants.attribution.owners import Attribution
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.cluster.extender.admission import check_admission
from gpustat_svc.cluster.extender.node_capacity import agent_report, compute_capacity
from gpustat_svc.cluster.kube.agents import AgentSettings, snapshot_status
from gpustat_svc.cluster.kube.gpu_objects import parse_node, parse_pod
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY, Snapshot
from tests.clocks import GivenClock
from tests.double.machine import GIB
from tests.extender import objects

USABLE_GIB, GRACE, KEEPALIVE, TICK = 12, 3, 20, 0.5
BROKEN = GpuStatsError("The connection broke.", StatusCode.UNAVAILABLE)


class Call(ExitStack):
    """One HoldLease call. It stands in for the server's `ResponseSlot`, and for the socket."""

    def __init__(self):
        super().__init__()
        self.unread = deque()
        self._last = None

    def put(self, response):
        if response != self._last:
            self._last = response
            self.unread.append(response)

    def end(self, reason):
        self.unread.append(GpuStatsError(str(reason), StatusCode[reason.status], reason.code))


class Job:
    """A client that waits for a lease, and runs as soon as its session lets it."""

    def __init__(self, node, gib, count, traceable):
        self.node, self.gib, self.traceable = node, gib, traceable
        self.pid = node.new_pid()
        demand = {"memory_bytes": gib * GIB} if gib else {"whole_device": True}
        request = HoldLeaseRequest(demand=demand | {"gpu_count": count}, wait=True)
        self.session = LeaseSession(request, self._on_event, lambda _error: None)
        self.lease = self.call = self.stopped_at = None
        self.reconnect_at = node.now
        self.act()

    def act(self):
        """Read what has arrived, and reconnect if it is time to."""
        while self.call and self.call.unread:
            message = self.call.unread.popleft()
            if isinstance(message, GpuStatsError):
                self.call.close()
                delay, self.call = self.session.handle_error(message), None
                self.reconnect_at = (
                    None if delay is None else self.node.now + self.node.rng.random()
                )
            elif not self.session.handle_response(message):
                with self.call:
                    self._connect()
        if not self.call and self.reconnect_at is not None and self.reconnect_at <= self.node.now:
            self._connect()

    def disconnect(self):
        if self.call:
            self.call.close()
            self.call.unread.append(BROKEN)

    def exit(self):
        self.disconnect()
        self.session.close()
        self.node.jobs.remove(self)

    def _connect(self):
        request, self.call = parse_lease_request(self.session.next_request()), Call()
        request.responses = self.call
        request.reservation.owner = ("process", self.pid) if self.traceable else None
        self.call.enter_context(self.node.leases.hold(request))

    def _on_event(self, event):
        if isinstance(event, HeldLease) and self.session.accept(event):
            self.lease = event
            self.node.counts["started"] += 1


class NodeModel:
    def __init__(self, seed, gpu_count):
        self.rng, self.now, self.counts = random.Random(seed), 0.0, Counter()
        self.uuids = [f"GPU-{index}" for index in range(gpu_count)]
        self.jobs = []
        self.processes = {}  # By PID: the GPU's UUID, the GiB, and whether it can be traced.
        self.pods = []  # The PIDs of the bound pods, which take all their memory at once.
        self.restart_server()

    def new_pid(self):
        self.counts["pids"] += 1
        return self.counts["pids"]

    def submit(self, gib, count=1, traceable=True):
        self.jobs.append(Job(self, gib, count, traceable))
        return self.jobs[-1]

    def restart_server(self):
        for job in self.jobs:
            job.disconnect()
        self.leases = Leases(GRACE, lambda *_: None, GivenClock(lambda: self.now))
        self.leases.grace.start()

    def stall_server(self):
        """The holders give up on the server, but the waiters are slower to notice."""
        self.now += 45
        for job in self.jobs:
            if job.lease:
                job.disconnect()

    def tick(self):
        """Let a moment pass, take a reading, and let every client that is not stopped act on it."""
        self.now += TICK
        snapshot = self.read()
        for job in list(self.jobs):
            if job.stopped_at is None:
                job.act()
            elif self.now - job.stopped_at > KEEPALIVE:
                job.disconnect()
        return snapshot

    def bind_pod(self, gib):
        """Bind a pod if the extender admits it by a new reading. The kubelet picks any GPU."""
        node = parse_node(objects.node("n", "", 10 * len(self.uuids), len(self.uuids)))
        capacity = compute_capacity(
            node, [], agent_report(snapshot_status(self.read(), AgentSettings(0)))
        )
        if not check_admission(parse_pod(objects.pod("p", f"{gib}Gi"), None), capacity):
            self.pods.append(pid := self.new_pid())
            self.processes[pid] = (self.rng.choice(self.uuids), gib, True)
            self.counts["bound"] += 1

    def promised_gib(self, uuid):
        running = (job for job in self.jobs if job.lease and uuid in job.lease.uuids)
        pods = (self.processes[pid] for pid in self.pods)
        leased = sum(job.gib or USABLE_GIB for job in running)
        return leased + sum(gib for gpu, gib, _traceable in pods if gpu == uuid)

    def read(self):
        snapshot = Snapshot(sample_time={"seconds": int(time.time())})
        for index, uuid in enumerate(self.uuids):
            gpu = snapshot.gpus.add(index=index, uuid=uuid, health={"state": HEALTH_STATE_HEALTHY})
            for pid, (on, gib, _traceable) in self.processes.items():
                if on == uuid:
                    gpu.processes.add(pid=pid, used_bytes=gib * GIB)
            gpu.memory.total_bytes, gpu.memory.reserved_bytes = USABLE_GIB * GIB, 0
            gpu.memory.used_bytes = sum(process.used_bytes for process in gpu.processes)
        attributions = {
            pid: Attribution((("process", pid),) * traceable)
            for pid, (_uuid, _gib, traceable) in self.processes.items()
        }
        ledger = Ledger(list(snapshot.gpus), attributions, Placements())
        self.leases.apply(ledger, snapshot, Freshness(self.now, {}))
        ledger.write_sharing()
        return snapshot
