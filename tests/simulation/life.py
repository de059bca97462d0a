"""The life of one node: some minutes of disturbances, then repairs, and so on again."""

import asyncio
import logging
import tempfile
from pathlib import Path

import looptime

from gpustat_svc.agent.store.records import Operation
from tests.simulation import checks, disturbances, usage, users
from tests.simulation.model import ModelNode
from tests.simulation.server import without_threads

MEAN_SECONDS_BETWEEN = 5
# The slowest recovery is a new worker, which is tried every 30 s.
RECOVERY_SECONDS = 40
# The database is synced to the disk after each write, which a memory file system makes quick.
_SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None


def simulate(seed, hours):
    """Return how often each disturbance and verdict occurred. Raises Violation, with a history."""
    loop = looptime.new_event_loop(noop_cycles=0, _enabled=True)
    logging.disable()
    try:
        with tempfile.TemporaryDirectory(dir=_SCRATCH) as directory:
            return loop.run_until_complete(_watch(seed, hours, Path(directory)))
    finally:
        logging.disable(logging.NOTSET)
        loop.close()


async def _watch(seed, hours, directory):
    model = ModelNode(seed, directory)
    with without_threads(model):
        life = asyncio.create_task(_live(model, hours))
        await asyncio.wait([life, model.violation], return_when=asyncio.FIRST_COMPLETED)
        failure = model.violation.exception() if model.violation.done() else life.exception()
        story = "\n".join([_describe(model, seed), *model.history, f"{model.now:10.3f} s  the end"])
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
    if failure:
        failure.args = (f"{failure}\n{story}",)
        raise failure
    return model.counts


async def _live(model, hours):
    await disturbances.reboot(model, None)
    await asyncio.sleep(10)
    while model.now < 3600 * hours:
        await _disturb(model, until=model.now + model.rng.uniform(30, 240))
        await _repair(model)
    await _run_long_jobs(model)
    model.counts["total seconds"] = round(model.now)


async def _run_long_jobs(model):
    """Let every server watch the same quiet jobs, kill one server, and check all usage so far."""
    await _until_all_has_ended(model)
    for card in model.listed:
        model.spawn(disturbances.job_without_a_lease(model, card, seconds=3600))
    await asyncio.sleep(model.rng.uniform(70, 130))
    await (killed := model.servers[0]).stop(kill=True)
    disturbances.start_servers(model)
    await asyncio.sleep(5)
    usage.check_loss(killed)
    for server in model.running:
        await usage.check_usage(server)


async def _disturb(model, until):
    rng, weights = model.rng, disturbances.WEIGHTS
    # Some kinds are left out each time, so that the others meet more often.
    kinds = [kind for kind in weights if rng.random() < 0.7]
    model.is_disturbed = True
    while model.now < until:
        await asyncio.sleep(rng.expovariate(1 / rng.choice([0.2, 2 * MEAN_SECONDS_BETWEEN])))
        (kind,) = rng.choices(kinds, [weights[kind] for kind in kinds])
        card = rng.choice(model.listed) if model.listed else None
        if card:
            model.counts[f"disturbance {kind.__name__}"] += 1
            model.note(kind.__name__, card)
            task = model.spawn(kind(model, card))
            if kind is disturbances.reboot:
                await task
    model.is_disturbed = False


async def _repair(model):
    """Wait for the disturbances to end, mend what is broken as an admin would, and check it."""
    await _until_all_has_ended(model)
    model.note("the disturbances have stopped")
    for card in (card for card in model.cards if card.is_mig):
        card.is_mig, card.mig_changed_at = False, model.now
    if any(card.has("GPU_LOST") for card in model.cards):
        model.note("reboot, which may not bring a lost card back")
        await disturbances.reboot(model, None)
    await asyncio.sleep(RECOVERY_SECONDS)
    for server in model.running:
        checks.check_missing(server, await server.node.pipeline.get(0))
    waiter = users.Job(model, patience=2 * RECOVERY_SECONDS, number=0)
    users.change_database(model, Operation.DELETE, lambda records: records.cordons.values())
    for card in model.cards:
        card.faults = [fault for fault in card.faults if fault.code != "CORDONED"]
    codes = {fault.code for card in model.cards for fault in card.faults}
    if codes & {"GPU_LOST", "ROW_REMAP_FAILED"} or model.listed != model.cards:
        model.note("reboot to repair")
        await disturbances.reboot(model, None, repair=True)
    else:
        for card in (card for card in model.cards if card.had_fault):
            model.note("reset to repair", card)
            await disturbances.reset(model, card)
            if not model.has_persistence or model.rng.random() < 0.3:
                users.clear_faults(model, card)
        if model.had_fault:
            model.faults.clear()
            users.clear_faults(model, None)
    model.spawn(waiter.run())
    await asyncio.sleep(RECOVERY_SECONDS)
    for server in model.running:
        checks.check_recovered(server, await server.node.pipeline.get(0))
    for owner in (model, *model.cards):
        owner.had_fault = False


async def _until_all_has_ended(model):
    while len(model.tasks) > len(model.running):  # noqa: ASYNC110
        await asyncio.sleep(1)


def _describe(model, seed):
    features = ("persistence", "log", "switches", "one_lock")
    present = ", ".join(name for name in features if getattr(model, f"has_{name}"))
    servers = f"intervals and hidden slots {model.setups}"
    return f"Seed {seed}: {len(model.cards)} cards; {present}; {servers}"


def tally(counts):
    """Return a table of how often each disturbance occurred, and each verdict in a snapshot."""
    kinds = sorted(f"disturbance {kind.__name__}" for kind in disturbances.WEIGHTS)
    verdicts = sorted(key for key in counts if key.startswith("verdict "))
    lines = [f"{counts[key]:12,}  {key}" for key in (*kinds, *verdicts)]
    hours, total = counts["total seconds"] / 3600, sum(counts[kind] for kind in kinds)
    return "\n".join([*lines, f"{hours:.1f} hours with {total:,} disturbances broke no check."])
