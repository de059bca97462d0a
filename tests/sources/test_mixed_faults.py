"""Slowness, stalls, crashes and losses that come together, on a virtual clock."""

import asyncio

import pytest

from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.schedule import MAX_HEALTH_AGE_SECONDS
from gpustat_svc.agent.store.records import Cordon
from tests.harness import codes, missing
from tests.health.snapshots import HEALTHY
from tests.sources.virtual_node import HANGS, VIRTUAL_TIME

pytestmark = VIRTUAL_TIME


def conditions_seen(node):
    return {(gpu.index, code) for _, p in node.published for gpu in p.gpus for code in codes(gpu)}


@pytest.mark.parametrize(("slow", "seconds"), [(["memory", "energy"], 0.3), (table.ALL, 0.1)])
async def test_no_gpus_health_is_starved_of_samples(driver, start_node, slow, seconds):
    node = await start_node()
    await asyncio.sleep(2)
    driver.seconds, driver.has_one_lock = dict.fromkeys(slow, seconds), True
    await asyncio.sleep(200)
    ages = (
        p.started_at - times["remapped_rows"]
        for _, p in node.published
        for times in p.freshness.sample_times.values()
    )
    assert max(ages) <= MAX_HEALTH_AGE_SECONDS


async def test_a_lost_gpu_and_an_eager_caller_do_not_stop_the_polls(driver, start_node):
    node = await start_node()
    await asyncio.sleep(2.5)
    driver.fails |= {(name, 7): "LOST" for name in table.ALL - {"handle"}}
    driver.gpus[0]["remapped_rows"] = {"errors.remapped_rows": {"failed": True}}
    while driver.clock.monotonic() < 20:
        await node.get(0, table.samplers_for(["memory"]))
        await asyncio.sleep(0.001)
    assert conditions_seen(node) == {(0, "ROW_REMAP_FAILED"), (7, "GPU_LOST")}


@pytest.mark.parametrize(("where", "seconds"), [("handle", HANGS), (("handle", 3), 0.4)])
async def test_only_the_gpu_that_left_is_lost_while_the_others_are_looked_up(
    driver, start_node, where, seconds
):
    node = await start_node()
    await asyncio.sleep(2.5)
    del driver.gpus[7]
    driver.seconds[where] = seconds
    await asyncio.sleep(4)
    driver.seconds.clear()
    await asyncio.sleep(5)
    assert conditions_seen(node) == {(7, "GPU_LOST")}


async def test_an_idle_gpu_does_not_put_the_blame_on_all_busy_ones(driver, start_node):
    node = await start_node()
    await asyncio.sleep(4.5)
    driver.seconds |= {("process_utilization", index): HANGS for index in range(1, 8)}
    await asyncio.sleep(290)
    assert conditions_seen(node) == set()
    await asyncio.sleep(20)
    assert conditions_seen(node) == {(index, "UNRESPONSIVE") for index in range(1, 8)}


@pytest.mark.parametrize("period", [0.1, 1])
async def test_a_gpu_recovers_from_one_slow_call(driver, start_node, period):
    driver.seconds["processes", 1] = 0.6
    node = await start_node()
    with node.poller.at_least_every(period, table.MEMORY):
        await asyncio.sleep(6)
        driver.seconds["processes", 1] = 0.12
        await asyncio.sleep(20)
    assert {p.gpus[1].health.state for at, p in node.published if at > 12} == {HEALTHY}


async def test_a_gpu_whose_lookup_crashed_is_named_and_tried_again(driver, start_node):
    node = await start_node()
    await asyncio.sleep(2.5)
    driver.crashes.add(("handle", 2))
    await asyncio.sleep(40)
    latest = await node.get()
    assert [(f.code, f.subject) for f in node.findings(latest)] == [("SAMPLER_CRASHED", "GPU 2")]
    assert {p.error_code for at, p in node.published if at > 10} == {""}
    driver.crashes.clear()
    await asyncio.sleep(35)
    latest = await node.get()
    assert ({gpu.health.state for gpu in latest.gpus}, node.findings(latest)) == ({HEALTHY}, [])


async def test_crashes_that_are_hours_apart_leave_nothing_out(driver, start_node):
    node = await start_node(interval=600)
    for _ in range(3):
        await asyncio.sleep(3700)
        driver.crashes = {("fan", 0)}
        assert (await node.get(0)).error_code == "WORKER_DIED"
        driver.crashes = set()
    await asyncio.sleep(10)
    assert missing((await node.get(0)).gpus[0]) == {}


async def test_a_cordon_ends_during_an_outage(driver, start_node):
    node = await start_node()
    node.state.put(cordon := Cordon("GPU-0", 1, "root", ""))
    await asyncio.sleep(2)
    driver.crashes = {("driver", -1)}
    await asyncio.sleep(10)
    assert codes((await node.get(0)).gpus[0]) == ["CORDONED"]
    node.state.delete(cordon)
    await asyncio.sleep(1)
    assert codes((await node.get(0)).gpus[0]) == []
