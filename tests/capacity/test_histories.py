"""Seeded histories of leases, use and faults, checked against the account's formula."""

import itertools
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.tenants.attribution.owners import Attribution
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from gpustat_svc.v1.snapshot_pb2 import (
    HEALTH_STATE_HEALTHY,
    HEALTH_STATE_UNHEALTHY,
    Snapshot,
    Workload,
)
from tests.clocks import GivenClock

USABLE = {"GPU-a": 12, "GPU-b": 8}
GRACE = 3
# 1 is the parent of 2 and 3, and 2 of 4. 3 and 5 are of one job, and nothing is known of 6.
OWNERS = {1: [1], 2: [2, 1], 3: [3, 1, "job"], 4: [4, 2, 1], 5: [5, "job"], 6: []}


def attribution_of(pid):
    workload = Workload(slurm_job_id="1") if "job" in OWNERS[pid] else None
    return Attribution(tuple((owner,) for owner in OWNERS[pid]), workload)


ATTRIBUTIONS = {pid: attribution_of(pid) for pid in OWNERS}


@dataclass(eq=False)
class Caller:
    size: int
    count: int
    owner: object
    request: object = None
    call: ExitStack = None


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.grants = Counter()
        self.now = 0.0
        self.use = {uuid: {} for uuid in USABLE}
        self.lost = set()
        self.callers = []
        self.known = set()  # Those whose grants have been checked.
        self.boot()
        self.now += GRACE

    def boot(self):
        self.leases = Leases(GRACE, lambda *_: None, GivenClock(lambda: self.now))
        self.leases.grace.start()
        self.grace_ends = self.now + GRACE

    def call_server(self, caller, **details):
        demand = {"memory_bytes": caller.size, "gpu_count": caller.count}
        caller.request = parse_lease_request(HoldLeaseRequest(demand=demand, **details))
        caller.request.reservation.owner = caller.owner and (caller.owner,)
        caller.call = ExitStack()
        caller.call.enter_context(self.leases.hold(caller.request))

    def step(self):
        weights = {self.ask: 8, self.end_a_call: 7, self.change_use: 8, self.wait_and_read: 12}
        weights |= {self.lose_or_regain: 1, self.restart: 1}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def ask(self):
        while len(self.callers) > 7:
            self.end_a_call()
        choice = self.random.choice
        owner = choice([None, 1, 1, 2, 4, "job"])
        self.callers.append(Caller(choice([1, 2, 2, 3, 4, 7]), choice([1, 1, 1, 2]), owner))
        self.call_server(self.callers[-1], wait=choice([True, False]))

    def end_a_call(self):
        if self.callers:
            self.callers.pop(self.random.randrange(len(self.callers))).call.close()

    def change_use(self):
        uuid, pid, size = (self.random.choice([*of]) for of in (USABLE, OWNERS, [0, 0, 0, 1, 2, 5]))
        others = sum(self.use[uuid].values()) - self.use[uuid].get(pid, 0)
        self.use[uuid][pid] = min(size, USABLE[uuid] - others)

    def lose_or_regain(self):
        self.lost = set() if self.lost else {self.random.choice([*USABLE])}

    def restart(self):
        self.boot()
        self.read()
        self.now += self.random.choice([0, 0, GRACE])
        self.known.clear()
        for caller in self.callers:
            id_, uuids = caller.request.id, caller.request.uuids
            self.call_server(
                caller, wait=True, reclaim={"id": id_, "uuids": uuids} if uuids else None
            )
        if self.random.random() < 0.3:  # This holder missed an earlier restart.
            self.callers.append(Caller(7, 1, None))
            self.call_server(
                self.callers[-1], reclaim={"id": str(self.random.random()), "uuids": ["GPU-b"]}
            )

    def wait_and_read(self):
        self.now += self.random.choice([0.1, 1])
        gpus = self.read()
        held = [caller for caller in self.callers if caller in self.known]
        new = [caller for caller in self.callers if caller.request.uuids and caller not in held]
        # In the order of their grants: reclaims in the grace period, waiters, and then the rest.
        for caller in sorted(new, key=lambda caller: not self.is_reclaim_in_grace(caller)):
            held.append(caller)
            self.check_grant(caller, held)
        self.known = set(held)
        for gpu in gpus:
            self.check_account(gpu, [caller for caller in held if gpu.uuid in caller.request.uuids])

    def read(self, started_at=None):
        snapshot = Snapshot()
        for index, (uuid, usable) in enumerate(USABLE.items()):
            gpu = snapshot.gpus.add(index=index, uuid=uuid)
            gpu.health.state = HEALTH_STATE_UNHEALTHY if uuid in self.lost else HEALTH_STATE_HEALTHY
            gpu.memory.total_bytes, gpu.memory.reserved_bytes = usable + 1, 1
            gpu.memory.used_bytes = sum(self.use[uuid].values())
            for pid, size in self.use[uuid].items():
                gpu.processes.add(pid=pid, used_bytes=size)
        ledger = Ledger(list(snapshot.gpus), ATTRIBUTIONS, Placements())
        self.leases.apply(ledger, snapshot, Freshness(started_at or self.now, {}))
        ledger.write_sharing()
        return snapshot.gpus

    def is_reclaim_in_grace(self, caller):
        return bool(caller.request.reclaims) and caller.request.arrived_at < self.grace_ends

    def charge(self, uuid, holders):
        """Return a GPU's committed memory: for each owner, the greater of its leases and use."""
        holders = [caller for caller in holders if uuid in caller.request.uuids]
        owners = {caller.owner for caller in holders}
        payers = {pid: next((o for o in chain if o in owners), "") for pid, chain in OWNERS.items()}
        return sum(
            max(
                sum(caller.size for caller in holders if caller.owner == payer),
                sum(size for pid, size in self.use[uuid].items() if payers[pid] == payer),
            )
            for payer in {*owners, ""}
        )

    def check_grant(self, caller, held):
        uuids = caller.request.uuids
        self.grants[bool(caller.request.reclaims), self.is_reclaim_in_grace(caller)] += 1
        assert len(set(uuids)) == caller.count
        for uuid in uuids:
            assert sum(c.size for c in held if uuid in c.request.uuids) <= USABLE[uuid]
            if not self.is_reclaim_in_grace(caller):
                assert self.now >= self.grace_ends
                assert uuid not in self.lost
                assert self.charge(uuid, held) <= USABLE[uuid]

    def check_account(self, gpu, holders):
        sharing = gpu.sharing
        credited = (tenant.used_bytes for tenant in sharing.tenants)
        assert sum(itertools.chain(credited, [sharing.unattributed_bytes])) == gpu.memory.used_bytes
        leased = [tenant.leased_bytes for tenant in sharing.tenants if tenant.lease_holder]
        assert sorted(leased) == sorted(caller.size for caller in holders)
        room = max(0, USABLE[gpu.uuid] - self.charge(gpu.uuid, holders))
        assert sharing.available_bytes == (
            0 if gpu.uuid in self.lost or sharing.held_back else room
        )


@pytest.mark.parametrize("seed", range(4))
def test_no_grant_exceeds_what_is_available_and_no_byte_is_credited_twice(seed):
    history = History(seed)
    for _ in range(5000):
        history.step()
    assert len(history.grants) == 3  # New leases, and reclaims both early and late.
    assert min(history.grants.values()) > 10


def test_a_reading_applies_only_requests_and_releases_from_before_its_start():
    history, holder, newcomer = History(0), Caller(12, 1, None), Caller(12, 1, None)
    history.now += 1
    history.call_server(holder)
    history.read(started_at=history.now - 0.001)
    assert not holder.request.uuids
    history.read()
    history.call_server(newcomer, wait=True)
    started_at = history.now = history.now + 1
    history.now += 1
    holder.call.close()  # It may have taken the memory just now, and kept it.
    history.read(started_at)
    assert not newcomer.request.uuids
    history.read()
    assert newcomer.request.uuids == holder.request.uuids == ("GPU-a",)
