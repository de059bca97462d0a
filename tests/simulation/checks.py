"""The checks. They compare what a server says with the model's truth.

1. No GPU is granted or said to fit, if the driver or the log had evidence against it before the
   request came or the room was freed.
2. No fault ends without a real reset, a reboot or `clear-faults`.
3. A GPU that has had no fault is never unhealthy or degraded, however slow the driver is.
4. What holders were promised never exceeds a device.
5. Nothing about a hidden GPU reaches a caller.
6. Once the disturbances stop, every repaired GPU is healthy, every waiter that fits is served, and
   no lease lingers.
7. Each user's GPU-hours are right to within 1% of the observed GPU time. This one is in usage.py.
"""

import asyncio
import textwrap

from gpustat_svc.v1.snapshot_pb2 import HealthState
from tests.simulation.model import CAPACITY_GIB, MIG_GIB, NEVER, SHOWN_BY_SAMPLES

# A log file is polled, and so is the database.
LOG_DELAY_SECONDS, STORE_SECONDS = 0.25, 5
# These leave a GPU degraded, so it may still get work.
USABLE_WITH = ("NVLINK_DOWN",)


class Violation(AssertionError):
    def __init__(self, number, words):
        super().__init__(f"Check {number}: {textwrap.shorten(words, 400)}")
        self.number = number


def fail(model, number, words):
    """End the simulation. An exception would be caught by the server that has called a check."""
    if not model.violation.done():
        model.violation.set_exception(Violation(number, words))


def check_offer(server, card, uuid, cause_at, what):
    """Check 1, for a device that was granted or said to fit."""
    if not card.offers(uuid) and card.mig_changed_at < cause_at:
        fail(server.model, 1, f"server {server.number} {what} {uuid}, after a change of MIG")
    for fault in card.faults:
        times = [fault.heard_at.get(server, NEVER), fault.logged_at + LOG_DELAY_SECONDS]
        times += [fault.began_at if fault.code in SHOWN_BY_SAMPLES else fault.stored_at]
        if min(times) < cause_at and fault.code not in USABLE_WITH:
            words = f"server {server.number} {what} slot {card.slot}, which has {fault.code}"
            fail(server.model, 1, words)


def check_grant(server, card, uuid, gib, asked_at):
    """Checks 1 and 4, for a new lease."""
    history = card.promised_history
    beside = sum(size for pid, size in card.promised.items() if card.devices[pid] == uuid)
    # A GPU and its MIG devices have the same memory.
    overlaps = any((other == card.uuid) != (uuid == card.uuid) for other in card.devices.values())
    if overlaps or beside + gib > (CAPACITY_GIB if uuid == card.uuid else MIG_GIB):
        fail(server.model, 4, f"{uuid} got {gib} GiB beside {card.promised} on {card.devices}")
    position = len(history) - 1
    while position and history[position - 1][1] + gib <= CAPACITY_GIB:
        position -= 1
    check_offer(server, card, uuid, max(asked_at, history[position][0]), "granted")


def check_snapshot(server, publication):
    """Checks 2 and 3, and a part of 5, for every snapshot that a server publishes."""
    model, cards = server.model, {card.uuid: card for card in server.visible}
    for gpu in publication.gpus:
        state = HealthState.Name(gpu.health.state).removeprefix("HEALTH_STATE_")
        codes = [condition.code for condition in gpu.health.conditions]
        model.counts.update(f"verdict {word}" for word in (state, *codes))
        if not (card := cards.get(gpu.uuid)):
            if gpu.uuid:
                fail(model, 5, f"server {server.number} lists {gpu.uuid}")
            continue
        said = f"server {server.number} calls slot {card.slot} {state} {codes}"
        if state in ("UNHEALTHY", "DEGRADED") and not card.had_fault:
            fail(model, 3, f"{said}, which has had no fault")
        for fault in card.faults:
            _check_lasts(server, fault, codes, said, is_judged=state in ("HEALTHY", "DEGRADED"))
    codes = [condition.code for condition in publication.header.conditions]
    model.counts.update(f"verdict {code}" for code in codes)
    said = f"server {server.number} gives the node {codes}"
    if codes and not model.had_fault:
        fail(model, 3, f"{said}, which has had no fault")
    is_judged = any(
        gpu.health.state == HealthState.Value("HEALTH_STATE_HEALTHY") for gpu in publication.gpus
    )
    for fault in model.faults:
        _check_lasts(server, fault, codes, said, is_judged=is_judged)


def _check_lasts(server, fault, codes, said, *, is_judged):
    model = server.model
    if fault.code not in codes:
        if is_judged and (server in fault.shown_by or fault.stored_at < model.now):
            fail(model, 2, f"{said}, but its {fault.code} has not ended")
    elif server not in fault.shown_by and model.now > fault.began_at and _could_know(server, fault):
        fault.shown_by.add(server)
        # On a board with NVSwitches, the other GPUs' samples show a link fault.
        is_shown_by_others = fault.code == "NVLINK_DOWN" and model.has_switches
        if fault.code not in SHOWN_BY_SAMPLES and not is_shown_by_others:
            asyncio.get_running_loop().call_later(STORE_SECONDS, _note_stored, server, fault)


def _could_know(server, fault):
    """Return False if the server can only be showing an earlier XID with the same number."""
    was_told = server in fault.heard_at or min(fault.logged_at, fault.stored_at) < NEVER
    return was_told or not fault.code.startswith("XID_")


def _note_stored(server, fault):
    model = server.model
    could_write = not model.disk_refuses and model.disk_failed_at < model.now - STORE_SECONDS
    if could_write and server in model.running:
        fault.stored_at = min(fault.stored_at, model.now)


def check_answer(server, answer):
    """Check 5, for anything that a caller gets."""
    text = str(answer).lower()
    for card in server.hidden:
        if card.uuid[4:-1] in text or card.address in text:
            fail(server.model, 5, f"server {server.number} names slot {card.slot}: {answer}")


def check_missing(server, publication):
    """Check 2, for a card that has vanished in a reboot. That is no end of its fault."""
    messages = [c.message for c in publication.header.conditions if c.code == "GPU_MISSING"]
    for card in server.visible:
        if not card.is_listed and not any(card.address in message for message in messages):
            fail(server.model, 2, f"server {server.number} does not miss slot {card.slot}")


def check_recovered(server, publication):
    """Check 6, once the disturbances have stopped and everything has been repaired."""
    model, healthy = server.model, HealthState.Value("HEALTH_STATE_HEALTHY")
    health = {gpu.uuid: gpu.health for gpu in publication.gpus}
    for card in server.visible:
        if card.uuid not in health or health[card.uuid].state != healthy:
            found = health.get(card.uuid)
            fail(model, 6, f"server {server.number} still gives slot {card.slot}: {found}")
    if publication.header.conditions:
        fail(model, 6, f"server {server.number} still has {publication.header.conditions}")
    devices = [device for gpu in publication.gpus for device in (gpu, *gpu.mig_devices)]
    if any(t.HasField("linger_end_time") for device in devices for t in device.sharing.tenants):
        fail(model, 6, f"server {server.number} still has a lingering lease")
    if not server.number and model.waiters and not any(c.promised for c in server.visible):
        fail(model, 6, "a waiter is not served, although every GPU is free")
