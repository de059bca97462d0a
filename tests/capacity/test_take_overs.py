"""Take-overs: who wins a lease that two callers want, and tokens that the server does not know."""

import asyncio
from contextlib import ExitStack

import pytest

from gpustat_svc._base.errors import ServiceError
from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.leases.leases import Leases
from gpustat_svc.agent.leases.ledger import Ledger
from gpustat_svc.agent.snapshots.freshness import Freshness
from gpustat_svc.agent.tenants.attribution.owners import Attribution
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.gpu_stats_pb2 import OWNER_SOURCE_DEFAULT, HoldLeaseRequest, HoldLeaseResponse
from tests.clocks import GivenClock
from tests.double.machine import GIB

GRACE, TAKEN_OVER, LOST = 3, "LEASE_TAKEN_OVER", "LEASE_LOST"
JOB, STRANGER = 1, 2  # These are PIDs, and each process is its own owner.
LATER = 2**61  # This generation is higher than any that the clock gives.


class Node:
    """A server that has just started, with one GPU of 80 GiB."""

    def __init__(self):
        self.now, self.use, self.health = 0.0, {}, pb.HEALTH_STATE_HEALTHY
        self.leases = Leases(GRACE, lambda *_: None, GivenClock(lambda: self.now))
        self.leases.grace.start()

    def call(self, lease_id=None, generation=0, *, gib=70, linger=600, owner=None, **fields):
        lease = lease_id and {"id": lease_id, "uuids": ["GPU-a"], "generation": generation}
        demand = {"memory_bytes": gib * GIB} if gib else {"whole_device": True}
        request = parse_lease_request(
            HoldLeaseRequest(demand=demand, reclaim=lease, linger={"seconds": linger}, **fields)
        )
        request.reservation.owner = owner and ("process", owner)
        call = ExitStack()
        call.responses = call.enter_context(self.leases.hold(request))
        self.read()
        return call

    def read(self, after=0.01):
        self.now += after
        gpu = pb.Gpu(index=0, uuid="GPU-a", health={"state": self.health})
        gpu.memory.total_bytes, gpu.memory.reserved_bytes = 81 * GIB, GIB
        gpu.memory.used_bytes = sum(self.use.values()) * GIB
        for pid, gib in self.use.items():
            gpu.processes.add(pid=pid, used_bytes=gib * GIB)
        found = {pid: Attribution((("process", pid),), None, True) for pid in self.use}
        self.leases.apply(
            Ledger([gpu], found, Placements()), pb.Snapshot(), Freshness(self.now, {})
        )


async def state(call):
    """Return the code that has ended a call, or else the kind of its latest response."""
    try:
        call.last = HoldLeaseResponse.FromString(
            await asyncio.wait_for(call.responses.next(), 0.01)
        )
    except ServiceError as error:
        call.error = str(error)
        return error.code
    except asyncio.TimeoutError:
        pass
    return call.last.WhichOneof("state")


@pytest.fixture
def node():
    return Node()


@pytest.mark.parametrize("how", [{"take_over": True}, {}], ids=["by token", "by an old client"])
async def test_an_earlier_holder_can_neither_reconnect_nor_release(node, how):
    old, new = node.call("x", 1), node.call("x", **how)
    stale = node.call("x", 1), node.call("x", 1, linger=0, only_if_held=True)
    assert [await state(call) for call in (old, *stale, new)] == [*[TAKEN_OVER] * 3, "granted"]
    assert await state(node.call("x", new.last.granted.generation)) == "granted"


@pytest.mark.parametrize("order", [(1, LATER), (LATER, 1)])
async def test_the_later_holder_wins_after_a_restart_in_either_order(node, order):
    calls = {generation: node.call("x", generation) for generation in order}
    assert (await state(calls[1]), await state(calls[LATER])) == (TAKEN_OVER, "granted")
    assert await state(token := node.call("x", take_over=True)) == "granted"
    assert token.last.granted.generation == LATER + 1


async def test_the_later_holder_wins_even_if_the_earlier_one_has_released_first(node):
    node.call("x", 1).close()
    node.call("x", 1, linger=0, only_if_held=True).close()
    assert await state(node.call("x", take_over=True)) == LOST
    assert await state(node.call("x", LATER)) == "granted"


async def test_an_unknown_token_comes_after_the_holders_and_before_the_queue(node):
    waiter = node.call(gib=30, wait=True)
    large, small = node.call("x", take_over=True), node.call("y", gib=30, take_over=True)
    holder = node.call("z", gib=50)
    calls = holder, large, small, waiter
    assert [await state(call) for call in calls] == ["granted", *["waiting"] * 3]
    node.read(after=GRACE)
    assert [await state(call) for call in calls] == ["granted", LOST, "granted", "waiting"]


async def test_a_token_gets_its_lease_at_once_when_the_earlier_holder_comes_back(node):
    token, holder = node.call("x", linger=0, take_over=True), node.call("x", 1, linger=0)
    assert (await state(token), await state(holder)) == ("granted", TAKEN_OVER)


NAMED, DEFAULT = {"owner": JOB}, {"owner": 3, "owner_source": OWNER_SOURCE_DEFAULT}


@pytest.mark.parametrize(
    ("use", "is_sick", "fields", "result"),
    [
        ({}, False, {}, "granted"),
        ({}, False, {"linger": 0}, LOST),
        ({}, True, {}, LOST),
        ({JOB: 60}, False, {}, "granted"),
        ({JOB: 60}, True, DEFAULT, "granted"),
        ({JOB: 60}, False, DEFAULT | {"gib": None}, "granted"),
        ({JOB: 75}, False, NAMED, "granted"),
        ({JOB: 60, STRANGER: 10}, False, NAMED, "granted"),
        ({JOB: 60, STRANGER: 11}, False, NAMED, LOST),
        ({STRANGER: 1}, True, NAMED, LOST),
        ({STRANGER: 1}, False, NAMED | {"gib": None}, LOST),
        ({STRANGER: 75}, False, {}, LOST),
    ],
)
async def test_an_unknown_token_gets_what_may_be_its_jobs(node, use, is_sick, fields, result):
    node.use, node.health = use, pb.HEALTH_STATE_UNHEALTHY if is_sick else node.health
    node.read(after=GRACE)
    assert await state(node.call("x", take_over=True, **fields)) == result


async def test_an_unknown_token_does_not_get_what_a_holder_has_overrun(node):
    node.use, holder = {STRANGER: 20}, node.call("z", gib=5, owner=STRANGER)
    node.read(after=GRACE)
    assert (await state(holder), await state(node.call("x", take_over=True))) == ("granted", LOST)


@pytest.mark.parametrize(
    "fields",
    [
        {"take_over": True},
        {"lease_id": "x", "generation": -1},
        {"lease_id": "x", "generation": 2**63 - 1},
    ],
)
def test_a_bad_take_over_is_named(node, fields):
    with pytest.raises(ServiceError, match=r"take_over needs|generation is"):
        node.call(**fields)
