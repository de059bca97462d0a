"""Check 7: the GPU-hours that a server reports agree with the model's truth.

A set of moments is an integer with one bit for each tick. Each card has two halves, because a MIG
device of the model is half a card.
"""

from collections import defaultdict
from dataclasses import dataclass

from gpustat_svc.v1.usage_pb2 import GetUsageRequest
from tests.simulation import checks
from tests.simulation.model import NEVER

TICK_SECONDS, TOLERANCE = 0.01, 0.01
MAX_LOST_SECONDS = 61
# Jobs without a lease have this user. The others have none that a server could know.
STRANGER = "1000"


@dataclass
class Stretch:
    """A time in which a GPU or MIG device was held, or observed."""

    card: object
    uuid: str
    start: float
    end: float = NEVER
    server: object = None  # The one that observed it, or with which a lease ends.
    user: str = ""

    @property
    def halves(self):
        return [
            (self.card, uuid) for uuid in self.card.mig_uuids if self.uuid in (uuid, self.card.uuid)
        ]

    def moments(self, until):
        first, last = (round(time / TICK_SECONDS) for time in (self.start, min(self.end, until)))
        return (1 << last) - (1 << first) if first < last else 0


def hold(model, card, uuid, **details):
    """Note that a device is held from now on, and return the stretch for its end to be set."""
    model.held.append(stretch := Stretch(card, uuid, model.now, **details))
    return stretch


def note_observed(server, publication):
    """Note the devices that a snapshot shows. One that another server has leased is that one's."""
    model, shown = server.model, set()
    for gpu in () if publication.error_code else publication.gpus:
        for device in (gpu.mig_devices or [gpu]) if gpu.HasField("memory") else ():
            if {tenant.lease_holder for tenant in device.sharing.tenants} != {"another server"}:
                shown.add(device.uuid)
    for uuid in server.observing.keys() - shown:
        server.observing.pop(uuid).end = model.now
    for uuid in sorted(shown - server.observing.keys()):
        if card := model.card_of(uuid):
            server.observing[uuid] = Stretch(card, uuid, model.now, server=server)
            model.observed.append(server.observing[uuid])


def check_loss(server):
    """Check that a server which has been killed while jobs ran had stored all but a minute."""
    if (lost := server.stopped_at - server.stored_until) > MAX_LOST_SECONDS:
        checks.fail(server.model, 7, f"server {server.number} has lost {lost:.1f} s")


async def check_usage(server):
    model = server.model
    response = await server.node.usage(
        GetUsageRequest(start_time={}, end_time={"seconds": 1 << 32})
    )
    checks.check_answer(server, response)
    observed, held = defaultdict(int), defaultdict(int)
    for stretch in model.observed:
        if stretch.card in server.visible or not server.hidden:
            until = model.now if stretch.server is server else stretch.server.stored_until
            for half in stretch.halves:
                observed[half] |= stretch.moments(until)
    for stretch in model.held:
        until = min(model.now, stretch.server.stopped_at if stretch.server else NEVER)
        for half in stretch.halves:
            held[stretch.user, half] |= stretch.moments(until) & observed[half]
    # A server whose only card is new has observed so little that one poll can be over 1% of it.
    interval, _hidden_slots = model.setups[server.number]
    limit = max(TOLERANCE * _gpu_seconds(observed.values()), 2 * interval)
    reported = {usage.name: usage.held_gpu_hours * 3600 for usage in response.usages}
    for user in {STRANGER, "", *reported}:
        truth = _gpu_seconds(moments for (holder, _), moments in held.items() if holder == user)
        model.counts["verdict GPU-seconds held"] += round(truth)
        if abs((said := reported.get(user, 0)) - truth) > limit:
            figures = f"{said:.1f} GPU-seconds, and not {truth:.1f} ± {limit:.1f}"
            checks.fail(model, 7, f"server {server.number} gives the user {user!r} {figures}")


def _gpu_seconds(moments_of_halves):
    return sum(moments.bit_count() for moments in moments_of_halves) * TICK_SECONDS / 2
