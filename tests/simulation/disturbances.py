"""What can happen to a node. Each function does it, and ends when it is over."""

import asyncio
import uuid

from gpustat_svc.agent.driver import table
from gpustat_svc.agent.store.records import Cordon, Operation
from tests.simulation import usage, users
from tests.simulation.server import Server

WEIGHTS = {}
_SAMPLERS = ["memory", "utilization", "energy", "processes", "remapped_rows", "handle", "driver"]


def disturbance(weight):
    """Register a disturbance, with how often it is drawn. It gets the model and a card."""

    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


def raise_xid(model, card, xid, words="", *, fault=None, may_be_lost=True):
    """Report an XID through NVML and the log. Either may lose it."""
    if not (may_be_lost and model.rng.random() < 0.15):
        for server in model.running:
            if sum(session.send_event(card, xid) for session in server.sessions) and fault:
                fault.heard_at[server] = model.now
    if not (may_be_lost and model.rng.random() < 0.1):
        logged_at = model.write_log(f"NVRM: Xid (PCI:{card.address}): {xid}, {words or 'pid=7'}")
        if fault:
            fault.logged_at = logged_at


def start_servers(model):
    for number, server in enumerate(model.servers):
        model.servers[number] = server or Server(model, number)


@disturbance(12)
async def job(model, _card):
    await users.Job(model, patience=model.rng.uniform(0.5, 6)).run()


@disturbance(4)
async def job_whose_scheduler_goes_away(model, _card):
    await users.Job(model, patience=3, linger=model.rng.choice([3, 10])).run()


@disturbance(2)
async def change_of_mig(model, card):
    """Turn MIG on or off, which the driver allows only while nothing runs on the card."""
    if not (card.processes or card.faults):
        card.is_mig, card.mig_changed_at = not card.is_mig, model.now


@disturbance(3)
async def job_without_a_lease(model, card, seconds=None):
    # One that started while a request is being decided could not be known to the server.
    if not (model.waiters or card.promised or card.is_mig):
        pid = model.new_pid()
        card.processes[pid] = 70
        model.promise(card, pid, 70)
        (entry := model.directory / f"proc/{pid}").mkdir()
        (entry / "comm").write_text("train\n")
        (entry / "status").write_text(f"Name:\ttrain\nUid:\t{usage.STRANGER}\n")
        held = usage.hold(model, card, card.uuid, user=usage.STRANGER)
        try:
            await asyncio.sleep(seconds or model.rng.uniform(1, 6))
        finally:
            held.end = model.now
            del card.processes[pid]
            model.promise(card, pid, 0)
            model.note("the job without a lease ends", card)


@disturbance(5)
async def handover(model, card):
    """Have a job wait for a card that is in use, while something happens to it."""
    if model.rng.random() < 0.5:
        model.spawn(job_without_a_lease(model, card))
    else:
        model.spawn(users.Job(model, patience=1, card=card).run())
    await asyncio.sleep(0.2)
    model.spawn(users.Job(model, patience=10, card=card).run())
    await asyncio.sleep(model.rng.uniform(0, 3))
    if model.is_disturbed:
        mishap = model.rng.choice(
            [fault_without_xid, fault_without_xid, fatal_xid, restart, restart]
        )
        model.note(mishap.__name__, card)
        await mishap(model, card)


@disturbance(14)
async def question(model, _card):
    if model.running:
        server = model.rng.choice(model.running)
        await server.call(users.ask(server))


@disturbance(2)
async def fast_stream(model, _card):
    if model.running:
        poller = model.rng.choice(model.running).node.pipeline.poller
        with poller.at_least_every(0.1, table.samplers_for(["utilization"])):
            await asyncio.sleep(model.rng.uniform(1, 4))


@disturbance(4)
async def fatal_xid(model, card):
    xid = model.rng.choice([48, 95, 119])
    raise_xid(model, card, xid, fault=model.add_fault(card, f"XID_{xid}"))
    for server in model.running if xid == 119 else ():
        for session in server.sessions:
            session.send_event(card, None)
    if model.rng.random() < 0.4:
        model.add_fault(card, "RECOVERY_REQUIRED")


@disturbance(1)
async def nvlink_xid_that_only_its_words_make_fatal(model, card):
    if model.has_log:
        fault = model.add_fault(card, "XID_149")
        raise_xid(model, card, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 04", may_be_lost=False)
        fault.logged_at = model.now


@disturbance(3)
async def harmless_xid(model, card):
    xid = model.rng.choice([13, 31, 43, 94] + [145] * 2 * model.has_log)
    words = "RLW_RXPIPE Nonfatal XC0 i0 Link 13" if xid == 145 else ""
    raise_xid(model, card, xid, words, may_be_lost=xid != 145)


@disturbance(3)
async def fault_without_xid(model, card):
    codes = ["ROW_REMAP_FAILED", "RECOVERY_REQUIRED", *["NVLINK_DOWN"] * (not card.is_mig)]
    model.add_fault(card, model.rng.choice(codes + ["FABRIC_FAILED"] * model.has_switches))


@disturbance(0.7)
async def fall_off_the_bus(model, card):
    raise_xid(model, card, 79, fault=model.add_fault(card, "XID_79"))
    model.add_fault(card, "GPU_LOST")


@disturbance(0.7)
async def switch_error(model, _card):
    if model.has_switches and model.has_log:
        is_fatal = model.rng.random() < 0.5
        words = "20034, Fatal, Link 48 LTSSM Fault Up" if is_fatal else "12028, Non-fatal, Link 9"
        model.write_log(f"nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): {words}")
        if is_fatal:
            model.add_fault(None, "SXID_20034")


@disturbance(4)
async def odd_energy_reading(model, card):
    if not card.odd_joules:
        # The last answer in the queue keeps two such mishaps from making a run of three.
        card.odd_joules.extend([*model.rng.choice([[0], [0, 0], [1e12]]), None])


@disturbance(3)
async def reset(model, card):
    """Reset a card. That mends all but a failed remap and a lost card."""
    if not card.has("GPU_LOST"):
        card.faults = [fault for fault in card.faults if fault.code == "ROW_REMAP_FAILED"]
        card.counter_started_at = model.now
        if model.rng.random() < 0.3 and model.is_disturbed:
            await asyncio.sleep(model.rng.uniform(0, 1.5))
            model.note("fatal_xid just after the reset", card)
            await fatal_xid(model, card)


@disturbance(0.5)
async def reboot(model, _card, *, repair=False):
    """Reboot the node. A card that was lost may stay away, unless it is repaired or replaced."""
    for task in model.tasks - {asyncio.current_task()}:
        task.cancel()
    for server in model.running:
        await server.stop(kill=model.rng.random() < 0.5)
    model.faults, model.log = [], []
    (boot_id := model.directory / "proc/sys/kernel/random/boot_id").parent.mkdir(
        parents=True, exist_ok=True
    )
    boot_id.write_text(str(uuid.UUID(int=model.rng.getrandbits(128))))
    for card in list(model.cards):
        if repair and (card.has("ROW_REMAP_FAILED") or model.rng.random() < 0.2):
            model.note("the card is replaced", card)
            card = model.cards[card.slot] = model.new_card(card.slot)
        stays_away = not card.is_listed or (card.has("GPU_LOST") and model.rng.random() < 0.6)
        card.is_listed = repair or not stays_away
        card.faults = [fault for fault in card.faults if fault.code == "ROW_REMAP_FAILED"]
        card.counter_started_at = model.now
        model.had_fault |= not card.is_listed
        if not card.is_listed and model.rng.random() < 0.5:
            model.write_log(f"NVRM: GPU {card.address}.0: RmInitAdapter failed! (0x22:0x56:894)")
    start_servers(model)


@disturbance(3)
async def slow_driver(model, _card):
    await _slow_down(model, model.rng.choice([0.02, 0.1, 0.3, 1, 4]), model.rng.uniform(2, 40))


@disturbance(2)
async def stalled_driver(model, _card):
    await _slow_down(model, 3600, model.rng.uniform(0.2, 30))


@disturbance(0.1)
async def stall_of_over_five_minutes(model, _card):
    def blame_all():
        for card in model.cards:
            card.had_fault = True

    timer = asyncio.get_running_loop().call_later(300, blame_all)
    await _slow_down(model, 3600, 320)
    timer.cancel()


async def _slow_down(model, seconds, duration):
    if (sampler := model.rng.choice(_SAMPLERS)) not in model.seconds:
        model.note(f"{sampler} takes {seconds} s, for {duration:.3f} s")
        model.seconds[sampler], model.slow_until[sampler] = seconds, model.now + duration
        try:
            await asyncio.sleep(duration)
        finally:
            del model.seconds[sampler]


@disturbance(1)
async def hung_gpu(model, card):
    card.is_hung = card.had_fault = True
    try:
        await asyncio.sleep(model.rng.uniform(1, 20))
    finally:
        card.is_hung = False


@disturbance(2)
async def killed_worker(model, _card):
    for server in model.running:
        for session in server.sessions[:1]:
            session.kill()


@disturbance(1)
async def crashing_sampler(model, card):
    model.crashes.add(job := (model.rng.choice(["fan", "activity"]), model.listed.index(card)))
    try:
        await asyncio.sleep(model.rng.uniform(0, 12))
    finally:
        model.crashes.discard(job)


@disturbance(3)
async def restart(model, _card):
    if model.running:
        server, kill = model.rng.choice(model.running), model.rng.random() < 0.5
        model.note(f"server {server.number} is {'killed' if kill else 'stopped'}")
        await server.stop(kill=kill)
        await asyncio.sleep(model.rng.choice([0.1, 2, 20]))
        model.note("servers start")
        start_servers(model)


@disturbance(2)
async def failing_disk(model, _card):
    if not model.disk_refuses:
        model.disk_refuses = {model.rng.choice(["read", "write"])}
        model.note(f"the disk refuses each {model.disk_refuses}")
        try:
            await asyncio.sleep(model.rng.uniform(1, 30))
        finally:
            model.disk_refuses, model.disk_failed_at = set(), model.now
            model.note("the disk works")


@disturbance(1)
async def cordon(model, card):
    if not (model.disk_refuses or card.has("CORDONED")):
        record = Cordon(card.uuid, model.clock.time_ns(), "admin", "")
        users.change_database(model, Operation.PUT, lambda _records: [record])
        model.add_fault(card, "CORDONED")


@disturbance(1)
async def clock_jump(model, _card):
    model.clock.offset = model.rng.choice([0, -3600, 7200, 40 * 86400])
