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
from tests.simulation import checks
from tests.simulation.model import CAPACITY_GIB, GIB


class Job:
    """A client that waits for a lease, uses it, and reclaims it after each restart."""

    def __init__(self, model, patience, card=None):
        rng, self.model = model.rng, model
        self.pid = model.new_pid()
        self.gib, self.card = rng.choice([20, 50, 50, CAPACITY_GIB]), None
        demand = (
            {"whole_device": True} if self.gib == CAPACITY_GIB else {"memory_bytes": self.gib * GIB}
        )
        demand["filter"] = {"devices": [card.uuid] if card in model.visible_to(0) else []}
        self.request = pb.HoldLeaseRequest(demand=demand, wait=True)
        self.scope = anyio.move_on_after(patience)

    async def run(self):
        model = self.model
        model.waiters.append(self)
        try:
            with self.scope:
                while True:
                    if (server := model.servers[0]) and await server.call(self._hold(server)):
                        break
                    await asyncio.sleep(model.rng.uniform(0.1, 1))
        finally:
            if card := self.card:
                card.processes.pop(self.pid, None)
                model.promise(card, self.pid, 0)
                model.note(f"job {self.pid} ends", card)
            else:
                model.waiters.remove(self)

    async def _hold(self, server):
        """Make one call, and return True if there is no point in another."""
        asked_at = self.model.now
        try:
            async with server.node.hold_lease(parse_lease_request(self.request), None) as responses:
                while True:
                    response = pb.HoldLeaseResponse.FromString(await responses.next())
                    checks.check_answer(server, response)
                    if response.granted.uuids and not self.card:
                        self._start(server, response.granted, asked_at)
        except ServiceError as error:
            checks.check_answer(server, error)
            return error.status != "UNAVAILABLE"

    def _start(self, server, lease, asked_at):
        model = self.model
        (self.card,) = (card for card in model.cards if card.uuid in lease.uuids)
        model.waiters.remove(self)
        model.note(
            f"job {self.pid}, which asked at {asked_at:.3f} s, gets {self.gib} GiB", self.card
        )
        model.counts["verdict granted"] += 1
        checks.check_grant(server, self.card, self.gib, asked_at)
        model.promise(self.card, self.pid, self.gib)
        if model.rng.random() < 0.4:  # The others are still loading their data.
            self.card.processes[self.pid] = self.gib
        self.request.reclaim.id, self.request.reclaim.uuids[:] = lease.id, lease.uuids
        self.scope.deadline = model.now + model.rng.uniform(1, 40)


async def ask(server):
    """Ask a server all that a monitor or a scheduler might, and check the answers."""
    node, model, asked_at = server.node, server.model, server.model.now
    try:
        fit = await node.find_fit(parse_demand(Demand(memory_bytes=GIB)))
        checks.check_answer(server, fit)
        for verdict in (verdict for verdict in fit.verdicts if verdict.fits):
            model.counts["verdict fits"] += 1
            for card in (card for card in model.cards if card.uuid == verdict.uuid):
                checks.check_offer(server, card, asked_at, "found room on")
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
