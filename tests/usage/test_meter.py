"""How readings add up over time, on a given clock and in a real database."""

import shutil
import tracemalloc

import pytest

from gpustat_svc.agent.store.database import StateError
from gpustat_svc.agent.store.records import KnownGpu
from gpustat_svc.agent.usage import tables
from tests.state.databases import query
from tests.usage.meters import DAY, HOUR, START, Meter, SetClock, gpu, job

AL, BO = gpu(job("al")), gpu(job("bo"))


@pytest.fixture
def clock():
    return SetClock()


@pytest.fixture
def start(clock, tmp_path):
    return lambda **how: Meter(clock, tmp_path / "state", **how)


async def unobserved_hours(meter, *period):
    return (await meter.ask(*period)).unobserved.ToMilliseconds() / 3.6e6


async def test_written_and_unwritten_time_count_once(start):
    meter = start().see(AL, seconds=HOUR).write().see(BO, seconds=HOUR / 2)
    assert await meter.held() == {"al": 1, "bo": 0.5}
    meter.meter.note_written = lambda: None  # The write is done, but the meter has not heard so.
    assert await meter.write().write().held() == await start().held() == {"al": 1, "bo": 0.5}


async def test_without_a_directory_usage_is_kept_in_memory(clock):
    meter = Meter(clock, None).see(AL, seconds=HOUR).see(BO, seconds=HOUR).see(AL, seconds=36)
    assert await meter.held() == {"al": 1.01, "bo": 1}


async def test_outages_silence_and_stopped_servers_are_unobserved(start, clock):
    start().see(AL, seconds=HOUR).see(AL, error={"code": "PAUSED"}, seconds=HOUR).write()
    clock.advance(HOUR)
    frozen = start(interval=6).see(AL, seconds=HOUR)
    assert await frozen.held() == {"al": 1.01}
    assert await unobserved_hours(frozen, START, START + DAY) == pytest.approx(2.99)


async def test_a_gpu_that_alone_was_unobserved_is_named(start):
    other = gpu(uuid="GPU-b", index=1)
    meter = start().see(AL, other, seconds=HOUR).see(AL, seconds=2 * HOUR)
    (finding,) = (await meter.ask(gpus=[AL, other])).findings
    assert finding.message == "GPU 1 was unobserved for another 2.00 hours."


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_period_may_end_on_any_quarter_of_an_hour(start, is_written):
    midnight = START + 18.25 * HOUR  # That is in Nepal.
    meter = start().see(gpu(), seconds=18 * HOUR).see(AL, seconds=900).see(BO, seconds=2700)
    if is_written:
        meter.write()
    assert await meter.held(START, midnight) == {"al": 0.25}
    assert await meter.held(midnight) == {"bo": 0.75}
    assert await meter.held(midnight - 360, midnight + 1080) == {"al": 0.1, "bo": 0.3}
    assert await meter.held(midnight + 36, midnight + 72) == {"bo": 0.01}


async def test_a_part_of_a_quarter_goes_by_the_time_that_was_observed(start, clock):
    clock.advance(540)
    meter = start().see(AL, seconds=360).write()
    assert await meter.held(START, START + 540) == {}
    assert await meter.held(START + 720) == {"al": 0.05}


@pytest.mark.parametrize("boot_id", ["boot", ""])
async def test_two_servers_count_nothing_twice(start, clock, boot_id):
    other = gpu(job("bo"), uuid="GPU-b")
    first, second = start(boot_id=boot_id), start(boot_id=boot_id)
    first.see(AL, seconds=HOUR)
    second.see(AL, other, seconds=HOUR / 2).write()
    first.see(AL, seconds=HOUR / 2).write()
    clock.advance(HOUR)
    assert await second.held() == {"al": 3, "bo": 2}
    second.write()
    assert await first.write().held() == {"al": 3, "bo": 2}
    assert query(first.directory, "SELECT count(*) FROM usage_spans") == [(2,)]


async def test_servers_that_disagree_about_mig_count_a_gpu_once(start):
    half = {"uuid": "MIG-a", "memory": {"total_bytes": 40 << 30}}
    first = start().see(gpu(job("bo", mig_uuid="MIG-a"), mig_devices=[half]))
    start().see(AL, seconds=HOUR).write()
    assert await first.write().held() == {"al": 1}


async def test_hosts_that_share_a_directory_report_their_own_cards(start):
    here = start().see(AL)
    there = start(hostname="far", boot_id="other").see(gpu(job("bo"), uuid="GPU-b"), seconds=HOUR)
    there.write()
    assert (await here.write().held(), await there.held()) == ({"al": 1}, {"bo": 1})
    moved = {"GPU-a": KnownGpu("GPU-a", 0, 1, "", "far", "")}
    assert await here.held(known=moved) == {}
    assert await there.held(known=moved) == {"al": 1, "bo": 1}


@pytest.mark.parametrize("jump", [-HOUR, 800 * DAY, -800 * DAY])
async def test_a_jump_of_the_clock_adds_no_time_and_deletes_none(start, clock, jump):
    first = start().see(AL, seconds=HOUR).write()
    clock.wall += jump
    first.see(AL, seconds=HOUR).write()
    second = start().see(AL, seconds=2 * DAY).write()
    assert await second.held(START - 900 * DAY, START + 900 * DAY) == {"al": 50}


async def test_rows_are_kept_for_400_days(start):
    meter = start().see(AL, seconds=DAY).see(BO, seconds=DAY).see(gpu(), seconds=398 * DAY).write()
    assert await meter.held(START) == {"al": 24, "bo": 24}
    assert await meter.see(gpu(), seconds=DAY + HOUR).write().held(START) == {"bo": 24}
    assert await unobserved_hours(meter, START) == 24
    assert query(meter.directory, "SELECT user FROM usage_series") == [("bo",)]


@pytest.mark.parametrize(
    ("max_rows", "lengths", "hours"), [(800, [1, 4], 240), (100, [4, 96], 240), (16, [96], 96)]
)
async def test_old_rows_are_joined_before_any_is_deleted(
    start, monkeypatch, max_rows, lengths, hours
):
    monkeypatch.setattr(tables, "MAX_ROWS", max_rows)
    meter = start().see(AL, seconds=10 * DAY).write()
    rows = [length for (length,) in query(meter.directory, "SELECT quarters FROM usage_rows")]
    assert (sorted(set(rows)), await meter.held()) == (lengths, {"al": hours})
    assert len(rows) <= max_rows
    assert await unobserved_hours(meter, START) == 240 - hours
    assert await meter.held(START + 7.26 * DAY, START + 8.51 * DAY) == {"al": 30}


async def test_the_shortest_spans_give_way(start, monkeypatch):
    monkeypatch.setattr(tables, "MAX_SPANS", 2)
    meter = start()
    for seconds in (HOUR, 1, 2, 2 * HOUR):
        meter.see(gpu(), seconds=seconds).see(seconds=1)
    lengths = query(meter.write().directory, "SELECT end_ms - start_ms FROM usage_spans")
    assert lengths == [(HOUR * 1000,), (2 * HOUR * 1000,)]


async def test_a_long_time_without_a_write_loses_nothing_and_takes_little_memory(start):
    meter = start()
    tracemalloc.start()
    for _ in range(2000):
        meter.see(AL, seconds=2.7).see(BO, seconds=0.9)
    size, _peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 500_000
    assert await meter.write().held() == {"al": 1.5, "bo": 0.5}


async def test_the_time_of_a_deleted_database_is_unobserved(start):
    meter = start().see(AL, seconds=HOUR).write().see(BO, seconds=HOUR)
    shutil.rmtree(meter.directory)
    assert await meter.held() == await meter.write().held() == {"bo": 1}
    assert await unobserved_hours(meter, START) == 1


async def test_invalid_values_are_damage(start):
    meter = start().see(AL, seconds=HOUR).write().see(BO, seconds=HOUR)
    query(meter.directory, "UPDATE usage_spans SET start_ms = 'x'")
    assert await meter.held() == {"bo": 1}
    with pytest.raises(StateError, match="is damaged"):
        meter.write()
