"""What users and the admin do: jobs, questions, and the commands that write to the database."""

import asyncio
from contextlib import suppress

import anyio

from gpustat_svc._base.errors import ServiceError
from gpustat_svc.agent.leases.demand import parse_demand
from gpustat_svc.agent.leases.lease_request import parse_lease_request
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.agent.store.records import Change, Fault, Operation
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.capacity_pb2 import Demand
from tests.simulation import checks, usage
from tests.simulation.model import CAPACITY_GIB, GIB, MIG_GIB, NEVER

# Other servers wait at least this long for one that has gone, and then its leases are lost.
OTHERS_WAIT_SECONDS = 9


class Job:
    """A client that waits for a lease, uses it, and reclaims it after each restart.

    With `linger`, it stays away for a part of that time, or for all of it, as a scheduler would.
    """

    def __init__(self, model, patience, card=None, *, number=None, linger=0):
        rng, self.model = model.rng, model
        self.pid = model.new_pid()
        self.number = rng.randrange(len(model.servers)) if number is None else number
        self.gib, self.card = rng.choice([20, 20, 50, 50, CAPACITY_GIB]), None
        demand = (
            {"whole_device": True} if self.gib == CAPACITY_GIB else {"memory_bytes": self.gib * GIB}
        )
        is_named = card in model.visible_to(self.number)
        demand |= {"filter": {"devices": [card.uuid] if is_named else []}, "allow_mig": True}
        self.request = pb.HoldLeaseRequest(demand=demand, wait=True, linger={"seconds": linger})
        self.scope = anyio.move_on_after(patience)
        self.held_at = NEVER  # When a server last had its lease.
        self.process = None  # The time for which its process holds the device, if it has one.

    async def run(self):
        model = self.model
        model.waiters.append(self)
        try:
            with self.scope:
                while len(model.servers) == 1 or model.now < self.held_at + OTHERS_WAIT_SECONDS:
                    if (server := model.servers[self.number]) and await self._visit(server):
                        break
                    await asyncio.sleep(model.rng.uniform(0.1, 1))
        finally:
            if self.process:
                self.process.end = model.now
            if card := self.card:
                card.processes.pop(self.pid, None)
                model.promise(card, self.pid, 0)
                model.note(f"job {self.pid} ends", card)
            else:
                model.waiters.remove(self)

    async def _visit(self, server):
        """Make one call, perhaps leave it, and return True if there is no point in another."""
        model, linger = self.model, self.request.linger.seconds
        with anyio.CancelScope() as self.call_scope:
            return await server.call(self._hold(server))
        model.note(f"job {self.pid} lets its lease linger for {linger} s", self.card)
        model.counts["verdict lingers"] += 1
        is_back_in_time = model.rng.random() < 0.7
        # A server that restarts forgets the lease, so the job's promise then ends too.
        is_kept = await server.call(asyncio.sleep(linger - 2 * is_back_in_time, result=True))
        self.held_at = model.now
        return not (is_kept and is_back_in_time)

    async def _hold(self, server):
        asked_at, is_held, lease = self.model.now, False, None
        try:
            async with server.node.hold_lease(parse_lease_request(self.request), None) as responses:
                while True:
                    response = pb.HoldLeaseResponse.FromString(await responses.next())
                    checks.check_answer(server, response)
                    if response.granted.uuids and not self.card:
                        self._start(server, response.granted, asked_at)
                    is_held = bool(response.granted.uuids)
                    if is_held and not lease:
                        (uuid,) = response.granted.uuids
                        lease = usage.hold(self.model, self.card, uuid, server=server)
        except ServiceError as error:
            checks.check_answer(server, error)
            return error.status != "UNAVAILABLE"
        finally:
            self.held_at = self.model.now if is_held else self.held_at
            if lease:
                lease.end = self.model.now + self.request.linger.seconds

    def _start(self, server, lease, asked_at):
        model, (uuid,) = self.model, lease.uuids
        self.card = card = model.card_of(uuid)
        gib = self.gib if uuid == card.uuid else min(self.gib, MIG_GIB)
        model.waiters.remove(self)
        where = f"{uuid[:3]} from server {server.number}"
        model.note(f"job {self.pid}, asking at {asked_at:.3f} s, gets {gib} GiB of a {where}", card)
        model.counts["verdict granted"] += 1
        model.counts["verdict granted by the second server"] += server.number
        model.counts["verdict granted on MIG"] += uuid != card.uuid
        checks.check_grant(server, card, uuid, gib, asked_at)
        model.promise(card, self.pid, gib, uuid)
        if model.rng.random() < 0.4 and card.offers(uuid):  # The others still load their data.
            card.processes[self.pid], self.process = gib, usage.hold(model, card, uuid)
        self.request.reclaim.id, self.request.reclaim.uuids[:] = lease.id, lease.uuids
        self.scope.deadline = model.now + model.rng.uniform(1, 40)
        if self.request.linger.seconds:
            self.call_scope.deadline = model.now + model.rng.uniform(0, 3)


async def ask(server):
    """Ask a server all that a monitor or a scheduler might, and check the answers."""
    node, model, asked_at = server.node, server.model, server.model.now
    try:
        fit = await node.find_fit(parse_demand(Demand(memory_bytes=GIB, allow_mig=True)))
        checks.check_answer(server, fit)
        for verdict in (verdict for verdict in fit.verdicts if verdict.fits):
            model.counts["verdict fits"] += 1
            if card := model.card_of(verdict.uuid):
                checks.check_offer(server, card, verdict.uuid, asked_at, "found room on")
    except ServiceError as error:
        checks.check_answer(server, error)
    if server.hidden:
        with suppress(ServiceError):
            checks.check_answer(
                server, pb.GetSnapshotResponse.FromString(await node.snapshot(Query(), None))
            )
        recent = pb.ListEventsRequest(start_time={"seconds": model.clock.time_ns() // 10**9 - 60})
        checks.check_answer(server, await node.list_events(recent))
        checks.check_answer(server, node.pipeline.health.report(await node.pipeline.get()))


def change_database(model, operation, choose):
    """Write to the database as a command does. `choose` picks the records from those stored."""
    database = StateDatabase(model.directory / "state", model.clock)
    database.write(Change(operation, record) for record in choose(database.load().records))


def clear_faults(model, card):
    """Clear the stored faults of a card, or those of the node if that is None."""
    uuids = {each.uuid for each in model.cards}

    def faults(records):
        found = (record for record in records.by_key.values() if isinstance(record, Fault))
        return [f for f in found if (f.uuid == card.uuid if card else f.uuid not in uuids)]

    model.note("clear-faults", card)
    change_database(model, Operation.DELETE, faults)
