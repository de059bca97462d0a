"""When samplers run, and what follows from a slow or stalled driver, on a virtual clock."""

import asyncio
import itertools
import random

import pytest

from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.poller import MIN_SPACING_SECONDS
from gpustat_svc.agent.driver.supervisor import SupervisorState
from tests.harness import codes, missing
from tests.health.snapshots import HEALTHY, UNHEALTHY, UNKNOWN
from tests.sources.virtual_node import HANGS, VIRTUAL_TIME, Driver

pytestmark = VIRTUAL_TIME
EACH_SAMPLER = sorted(table.ALL)


def states(node, since=0):
    return {gpu.health.state for at, p in node.published if at >= since for gpu in p.gpus}


def outages(node):
    """Return the code of each outage, and "" for each time between them."""
    return [code for code, _ in itertools.groupby(p.error_code for _, p in node.published)]


def first_time(node, wanted):
    return next(at for at, publication in node.published if wanted(publication))


async def finding_codes(node):
    return [(finding.code, finding.subject) for finding in node.findings(await node.get())]


async def test_each_sampler_keeps_the_period_of_the_table(driver, start_node):
    node = await start_node()
    await asyncio.sleep(60.5)
    counts = driver.run_counts(since=0.5)
    assert (counts["memory"], counts["processes"], counts["remapped_rows"]) == (60, 12, 6)
    assert counts == {name: 60 // max(1, table.SAMPLERS[name].period) for name in table.ALL}
    assert await finding_codes(node) == []


async def test_a_stream_speeds_up_only_its_own_samplers_and_none_beyond_the_table(
    driver, start_node
):
    node = await start_node()
    with node.poller.at_least_every(0.1, table.samplers_for(["power.draw_watts", "processes"])):
        await asyncio.sleep(20.05)
    counts = driver.run_counts(since=0.05)
    assert [counts[name] for name in ("power", "thermal", "processes")] == [200, 20, 4]
    await asyncio.sleep(10)
    assert driver.run_counts(since=20.05)["power"] == 10


async def test_processes_are_listed_in_the_poll_that_finds_memory_changed(driver, start_node):
    node = await start_node()
    await asyncio.sleep(1.5)
    driver.use(3, 10)
    await asyncio.sleep(1)
    assert len((await node.get()).gpus[3].processes) == 1
    assert [driver.run_counts(1.5, index)["processes"] for index in (0, 3)] == [0, 1]


async def test_a_sampler_that_failed_is_tried_again_before_it_is_due(driver, start_node):
    sample = driver.sample

    async def fail_for_three_seconds(name, index):
        result = await sample(name, index)
        has_failed = name == "fan" and result.at < 2.5
        return result._replace(missing={"thermal.fan_percent": "FAILED"}) if has_failed else result

    driver.sample = fail_for_three_seconds
    node = await start_node()
    await asyncio.sleep(9)
    assert driver.run_counts()["fan"] == 4
    assert int(first_time(node, lambda p: not missing(p.gpus[0]))) == 3


async def test_an_unwatched_poll_is_published_when_it_has_news_or_is_asked_for(driver, start_node):
    node = await start_node(unwatched=True)
    await asyncio.sleep(0.5)
    driver.gpus[0]["utilization"] = {"utilization.gpu_percent": 50}
    await asyncio.sleep(2)
    assert len(node.published) == 1
    latest = await node.get()
    assert (int(latest.started_at), latest.gpus[0].utilization.gpu_percent) == (2, 50)
    driver.gpus[0]["recovery_action"] = {"errors.recovery_action": 1}
    await asyncio.sleep(1)
    assert codes(node.published[-1][1].gpus[0]) == ["RECOVERY_REQUIRED"]


async def test_callers_share_readings_that_start_after_they_ask(driver, start_node):
    driver.seconds["memory"] = 0.01
    node = await start_node(interval=3600)

    async def ask(delay):
        await asyncio.sleep(1 + delay)
        asked_at, publication = driver.clock.monotonic(), await node.get(0, table.MEMORY)
        assert min(t["memory"] for t in publication.freshness.sample_times.values()) >= asked_at
        return publication.started_at

    leaving = asyncio.create_task(ask(0))
    asyncio.get_running_loop().call_later(1.02, leaving.cancel)
    starts = sorted(set(await asyncio.gather(*(ask(n / 1000) for n in range(500)))))
    assert 5 <= len(starts) <= 8
    assert min(b - a for a, b in itertools.pairwise(starts)) >= MIN_SPACING_SECONDS


async def test_callers_and_polls_take_turns_on_a_slow_driver(driver, start_node):
    driver.seconds["utilization"] = 0.1
    node = await start_node()
    await asyncio.sleep(2)
    waits = []
    with node.poller.at_least_every(0.1, table.samplers_for(["utilization"])):
        while (asked_at := driver.clock.monotonic()) < 32:
            await node.get(0, table.MEMORY)
            waits.append(driver.clock.monotonic() - asked_at)
            await asyncio.sleep(0.001)
    assert max(waits) < 0.2  # A poll takes 0.8 s.
    assert driver.run_counts(since=2)["remapped_rows"] >= 2


@pytest.mark.parametrize("sampler", EACH_SAMPLER)
@pytest.mark.parametrize("seconds", [0.1, 0.3])
async def test_a_slow_sampler_makes_no_gpu_unknown(driver, start_node, sampler, seconds):
    driver.seconds[sampler], driver.has_one_lock = seconds, True
    node = await start_node()
    await asyncio.sleep(30)
    assert states(node) == {HEALTHY}
    assert outages(node) in ([""], ["NVML_STARTING", ""])
    if sampler not in table.NEVER_SLOWED:
        counts = driver.run_counts(since=10, index=7)
        assert 1 <= counts[sampler] <= 3
        assert min(counts["memory"], counts["utilization"]) >= 19


async def test_the_costliest_sampler_is_slowed_only_as_far_as_needed(driver, start_node):
    driver.seconds |= {"energy": 0.03, "power": 0.002}
    node = await start_node()
    await asyncio.sleep(45.5)
    assert await finding_codes(node) == [("SAMPLER_SLOWED", "energy")]
    counts = driver.run_counts(since=5.5)
    assert (counts["energy"], counts["power"]) == (10, 40)
    assert sum(seconds for _, _, at, seconds in driver.runs if at > 5.5) < 4
    del driver.seconds["energy"]
    await asyncio.sleep(15)
    assert await finding_codes(node) == []
    assert driver.run_counts(since=50.5)["energy"] == 10


@pytest.mark.parametrize("sampler", EACH_SAMPLER)
async def test_a_gpu_that_hangs_is_named_two_seconds_later(driver, start_node, sampler):
    node = await start_node()
    await asyncio.sleep(9.5)
    driver.seconds[sampler, 2] = HANGS
    await asyncio.sleep(10)
    named_at = first_time(node, lambda p: codes(p.gpus[2]) == ["UNRESPONSIVE"])
    assert 11.9 < named_at < 12.1
    assert {g.health.state for _, p in node.published for g in p.gpus if g.index != 2} == {HEALTHY}
    assert node.source.state is SupervisorState.PARTIAL
    driver.use(2, 10)
    driver.seconds.clear()
    await asyncio.sleep(2)
    assert states(node, since=21) == {HEALTHY}
    served = [p.gpus[2] for at, p in node.published if at > 12 and p.gpus[2].HasField("memory")]
    assert {len(gpu.processes) for gpu in served} == {1}


async def test_a_hung_gpu_is_named_on_a_slow_driver_and_beside_another(driver, start_node):
    driver.seconds["memory"], driver.has_one_lock = 0.3, True
    node = await start_node()
    await asyncio.sleep(10)
    driver.seconds["memory", 0] = driver.seconds["memory", 1] = HANGS
    await asyncio.sleep(10)
    assert [codes(gpu) for gpu in (await node.get()).gpus] == [["UNRESPONSIVE"]] * 2 + [[]] * 6


@pytest.mark.parametrize("sampler", ["memory", "processes", "driver"])
@pytest.mark.parametrize("gpu_count", [1, 8, 20])
@pytest.mark.parametrize(("seconds", "one_lock"), [(HANGS, False), (4, False), (4, True)])
async def test_a_stall_of_all_gpus_is_one_outage(
    driver, start_node, sampler, gpu_count, seconds, one_lock
):
    driver.gpus, driver.has_one_lock = Driver(gpu_count).gpus, one_lock
    node = await start_node()
    await asyncio.sleep(9.9)
    driver.seconds[sampler] = seconds
    await asyncio.sleep(4)
    assert states(node, since=12.5) == {UNKNOWN}
    driver.use(0, 10)
    driver.seconds.clear()
    await asyncio.sleep(60)
    assert outages(node) == ["", "NVML_UNRESPONSIVE", ""]
    assert states(node) == {HEALTHY, UNKNOWN}
    after = [p.gpus[0] for at, p in node.published if at > 13 and p.gpus[0].HasField("memory")]
    assert {(gpu.memory.used_bytes >> 30, len(gpu.processes)) for gpu in after} == {(10, 1)}


@pytest.mark.parametrize("gpu_count", [2, 8, 20])
@pytest.mark.parametrize("lasts", [2.5, 3, 5, 5.9, 6.5, 9, 12.2])
async def test_calls_of_four_seconds_blame_no_gpu_whenever_they_stop(
    driver, start_node, gpu_count, lasts
):
    driver.gpus = Driver(gpu_count).gpus
    node = await start_node()
    await asyncio.sleep(10)
    driver.seconds["memory"] = 4
    await asyncio.sleep(lasts)
    driver.seconds.clear()
    await asyncio.sleep(10)
    assert (outages(node), states(node)) == (["", "NVML_UNRESPONSIVE", ""], {HEALTHY, UNKNOWN})


async def test_gpus_are_unhealthy_after_five_minutes_of_a_stall(driver, start_node):
    node = await start_node()
    await asyncio.sleep(9.9)
    driver.seconds["memory"] = HANGS
    await asyncio.sleep(310)
    assert 312 <= first_time(node, lambda p: codes(p.gpus[0]) == ["UNRESPONSIVE"]) <= 314
    assert states(node, since=314) == {UNHEALTHY}
    assert driver.workers[0].alive  # It still receives the XIDs.
    driver.seconds.clear()
    await asyncio.sleep(3)
    assert states(node, since=322) == {HEALTHY}


@pytest.mark.parametrize(
    "seconds", [{"nvmlInit": 8}, {"nvmlInit": 30}, {"handle": 3}, {("handle", 0): 4.3}], ids=str
)
async def test_a_slow_start_is_waited_for_with_one_worker(driver, start_node, seconds):
    driver.seconds, driver.has_one_lock = dict(seconds), True
    sample = driver.sample

    async def wake_once(name, index):
        result = await sample(name, index)
        if name == "handle":
            driver.seconds[name, index] = 0
        return result

    driver.sample = wake_once
    node = await start_node()
    await asyncio.sleep(40)
    assert set(outages(node)[:-1]) <= {"NVML_STARTING"}
    assert (states(node), len(driver.workers)) == ({HEALTHY}, 1)
    assert await finding_codes(node) == [("SLOW_START", "nvmlInit")]


async def test_a_start_that_takes_over_a_minute_is_a_stall_and_may_still_end(driver, start_node):
    driver.seconds["nvmlInit"] = 100
    node = await start_node()
    await asyncio.sleep(59)
    assert len(driver.workers) == 1
    await asyncio.sleep(45)
    assert outages(node) == ["NVML_STARTING", "NVML_UNRESPONSIVE", ""]


async def test_a_sampler_that_crashes_on_every_gpu_is_left_out_without_back_off(driver, start_node):
    driver.crashes = {("activity", index) for index in range(8)}
    node = await start_node()
    await asyncio.sleep(6)
    assert len(driver.workers) == 17
    assert [missing(gpu) for gpu in (await node.get()).gpus] == [{"activity": "FAILED"}] * 8


async def test_other_crashes_are_retried_with_back_off_for_ever(driver, start_node):
    driver.crashes = {("driver", -1)}
    node = await start_node()
    await asyncio.sleep(60)
    assert len(driver.workers) == 16  # After 0.25, 0.5, 1, 2 and 4 s, and then every 5 s.
    assert (node.source.state, outages(node)) == (SupervisorState.FAILED, ["WORKER_DIED"])
    assert not any(worker.alive for worker in driver.workers)


@pytest.mark.parametrize("seed", range(12))
async def test_however_slow_the_driver_is_no_gpu_is_unhealthy_and_all_recover(
    driver, start_node, seed
):
    rng, node = random.Random(seed), await start_node()
    await asyncio.sleep(rng.uniform(0, 10))
    driver.has_one_lock = rng.random() < 0.7
    durations = [0.01, 0.1, 0.24, 0.3, 0.9, 1.5, 2.5, 4, HANGS]
    driver.seconds = {name: rng.choice(durations) for name in rng.sample(EACH_SAMPLER, 3)}
    for _ in range(12):
        node.poller.request(rng.choice([table.FIT, table.MEMORY, ()]))
        await asyncio.sleep(rng.uniform(0.1, 10))
    assert UNHEALTHY not in states(node)
    driver.seconds = {}
    await asyncio.sleep(45)
    assert {gpu.health.state for gpu in (await node.get()).gpus} == {HEALTHY}


@pytest.mark.parametrize("to_mig", [True, False])
@pytest.mark.parametrize("seconds", [0.005, 0.015, 0.025, 0.035, 0.045])
async def test_a_change_of_mig_between_two_samples_is_no_link_fault(
    driver, start_node, to_mig, seconds
):
    def set_mig(is_on):
        driver.gpus[0]["mig_mode"] = {"mig_enabled": is_on}
        for gpu in driver.gpus:
            gpu["fabric"] = {"fabric": {"state": 3, "status": 0}}
            gpu["nvlink_state"] = {"nvlink_up_count": 0 if is_on else 18}

    set_mig(not to_mig)
    driver.seconds = {"mig_mode": 0.002, "fabric": 0.002, "nvlink_state": 0.002}
    node = await start_node()
    await asyncio.sleep(5.5)
    asyncio.get_running_loop().call_later(seconds, set_mig, to_mig)
    await node.get(0)
    await asyncio.sleep(30)
    await node.get(0)
    assert states(node) == {HEALTHY}
