"""How long each XID counts, and which reports are one event, on a virtual clock."""

import asyncio

import pytest

from gpustat_svc.agent.driver.source import DriverEvent, LogLine
from gpustat_svc.agent.health import xids
from tests.harness import codes
from tests.health.snapshots import DEGRADED, HEALTHY, UNHEALTHY
from tests.sources.virtual_node import VIRTUAL_TIME

pytestmark = VIRTUAL_TIME


@pytest.fixture
def start(driver, start_node):
    """Starts a pipeline for one GPU in persistence mode, and waits for its first reading."""

    async def start():
        del driver.gpus[1:]
        driver.gpus[0]["persistence_mode"] = {"persistence_mode": True}
        started = await start_node(interval=10)
        await started.get()
        return started

    return start


async def report(node, xid, *, from_log=False, is_fatal=None, then_wait=0.1):
    """Report an XID on the GPU, and return its health a moment later."""
    times, line = (node.clock.time_ns(), node.clock.monotonic()), LogLine(-1, "", False)
    event = DriverEvent("GPU-0", xid, *times, line if from_log else None, is_fatal=is_fatal)
    node.health.on_driver_event(event)
    await asyncio.sleep(then_wait)
    return (await node.get()).gpus[0]


@pytest.mark.parametrize(
    ("numbers", "state"),
    [
        ([46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158], UNHEALTHY),
        ([167, 169, 173, 175], UNHEALTHY),
        ([8, 11, 13, 25, 31, 32, 39, 41, 60, 68, 69, 80, 86, 94, 96, 105, 109, 126, 139], HEALTHY),
        ([14, 37, 38, 43, 44, 45, 63, 66, 92, 93, 106, 121, 137, 152, 154, 157, 161], HEALTHY),
        ([162, 174, 176], HEALTHY),
        ([54, 78, 142, 144, 150, 159, 163, 164, 165, 166, 168, 170, 171], DEGRADED),
    ],
)
async def test_each_xid_has_its_words_and_its_effect(start, numbers, state):
    node = await start()
    for xid in numbers:
        assert (xid, (await report(node, xid)).health.state) == (xid, state)
        assert xids.meaning(xid) != xids.meaning(999)
        for fault in node.state.records.faults("GPU-0").values():
            node.state.delete(fault)
        await asyncio.sleep(601 if state == DEGRADED else 0)


async def test_other_xids_degrade_for_ten_minutes_after_the_last(start):
    node = await start()
    await report(node, 999, then_wait=103)
    assert (await report(node, 999, then_wait=599.9)).health.state == DEGRADED
    await asyncio.sleep(0.2)
    assert (await node.get()).gpus[0].health.state == HEALTHY


async def test_xid_162_ends_xid_163(start):
    node = await start()
    assert [codes(await report(node, xid)) for xid in (163, 162)] == [["XID_163"], []]


async def test_time_alone_never_clears_a_fatal_xid(start):
    node = await start()
    assert codes(await report(node, 79, then_wait=3600)) == ["XID_79"]


async def test_repeats_of_one_xid_count_once_a_second(start):
    node = await start()
    counts = [len((await report(node, 31, then_wait=0.35)).health.recent_xids) for _ in range(5)]
    assert counts == [1, 1, 1, 2, 2]


async def test_each_xid_that_both_sources_report_counts_once(start):
    node = await start()
    reports = [(False, 3), (True, 2), (True, 0.1), (False, 1.9), (False, 23), (True, 1)]
    gpus = [await report(node, 31, from_log=source, then_wait=wait) for source, wait in reports]
    assert [len(gpu.health.recent_xids) for gpu in gpus] == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("log_first", [True, False])
@pytest.mark.parametrize(("is_fatal", "state"), [(True, UNHEALTHY), (False, HEALTHY)])
async def test_the_words_of_a_line_outweigh_the_number_from_nvml(start, log_first, is_fatal, state):
    node = await start()
    for from_log in (log_first, not log_first):
        gpu = await report(node, 149, from_log=from_log, is_fatal=is_fatal if from_log else None)
    assert (gpu.health.state, len(gpu.health.recent_xids)) == (state, 1)


async def test_xid_154_ends_only_what_it_began(start):
    node = await start()
    await report(node, 119)
    assert codes(await report(node, 154, from_log=True, is_fatal=True)) == ["XID_119", "XID_154"]
    assert codes(await report(node, 154, from_log=True, is_fatal=False)) == ["XID_119"]


@pytest.mark.parametrize(
    ("joules", "is_reset"),
    [
        ([5, 6, 7], True),
        ([5, 6, 1000, 7, 8], False),
        ([5, 6, None, 7, 8], False),
        ([1e12, 1000, 1000, 1000, 1000], False),
    ],
    ids=["three low", "interrupted", "unread", "one too high"],
)
async def test_a_reset_takes_three_low_energy_samples_in_a_row(driver, start, joules, is_reset):
    node = await start()
    await report(node, 48)
    for value in joules:
        driver.gpus[0]["energy"] = {} if value is None else {"power.energy_joules": value}
        assert codes((await node.get()).gpus[0]) == ["XID_48"]
        await asyncio.sleep(10)
    assert codes((await node.get()).gpus[0]) == ([] if is_reset else ["XID_48"])


async def test_a_counter_that_restarts_clears_nothing_while_the_driver_asks_for_more(driver, start):
    node = await start()
    await report(node, 48)
    driver.gpus[0] |= {"energy": {"power.energy_joules": 1}}
    driver.gpus[0] |= {"recovery_action": {"errors.recovery_action": 2}}
    await asyncio.sleep(60)
    assert codes((await node.get()).gpus[0]) == ["RECOVERY_REQUIRED", "XID_48"]


async def test_links_get_time_to_come_up_after_a_reset(driver, start):
    node = await start()

    async def codes_with(link_count):
        driver.gpus[0]["nvlink_state"] = {"nvlink_up_count": link_count}
        await asyncio.sleep(10.1)
        return codes((await node.get()).gpus[0])

    assert await codes_with(18) == []
    driver.gpus[0]["energy"] = {"power.energy_joules": 1}
    assert [await codes_with(count) for count in (0, 12, 18)] == [[], ["NVLINK_DOWN"], []]
