import asyncio
import itertools
import time

import pytest

from gpustat_client import AsyncClient
from gpustat_svc.agent.driver.single_flight import MIN_SPACING_SECONDS, SingleFlight
from tests.harness import TIMEOUT_SECONDS


class Reads:
    """Reads that end when the test says so."""

    def __init__(self):
        self.started_at = asyncio.Queue()
        self.end = asyncio.Semaphore(0)
        self.cache = SingleFlight()

    async def read(self, started_at, _fields):
        self.started_at.put_nowait(started_at)
        await self.end.acquire()


@pytest.fixture
async def reads():
    reads = Reads()
    task = asyncio.create_task(reads.cache.run(reads.read))
    yield reads
    task.cancel()


async def test_a_read_in_flight_serves_only_callers_for_whom_it_is_recent_enough(reads):
    reads.cache.request()
    started_at = await reads.started_at.get()
    content, demanding = reads.cache.wait(started_at), reads.cache.wait(started_at + 1e-6)
    reads.end.release()
    await content
    assert await reads.started_at.get() >= started_at + MIN_SPACING_SECONDS
    assert not demanding.done()
    reads.end.release()
    await demanding


async def test_a_cancelled_caller_does_not_cancel_the_read(reads):
    leaving, staying = reads.cache.wait(0), reads.cache.wait(0)
    await reads.started_at.get()
    leaving.cancel()
    reads.end.release()
    await staying
    assert reads.started_at.empty()


async def test_callers_who_want_new_readings_share_them(serve):
    async def ask():
        asked = time.time_ns()
        sampled = (await client.snapshot(max_age=0, fields="index")).sample_time.ToNanoseconds()
        assert sampled >= asked
        return sampled

    async with AsyncClient(serve("--interval", "1h").address, timeout=TIMEOUT_SECONDS) as client:
        times = sorted(set(await asyncio.gather(*(ask() for _ in range(300)))))
    assert len(times) < 100
    assert all(
        later - earlier > 0.9e9 * MIN_SPACING_SECONDS
        for earlier, later in itertools.pairwise(times)
    )


def test_max_age_decides_between_the_cache_and_a_new_reading(machine, serve):
    client = serve("--interval", "1h").client
    cached = client.snapshot(max_age=0)
    machine.gpus[0].celsius = 90
    machine.save()
    assert client.snapshot() == client.snapshot(max_age=3600) == cached
    assert client.snapshot(max_age=0).gpus[0].thermal.gpu_celsius == 90
