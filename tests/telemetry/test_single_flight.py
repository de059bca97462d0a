import asyncio
import itertools
import time

from gpustat_client import AsyncClient
from gpustat_svc.agent.driver.poller import MIN_SPACING_SECONDS
from tests.harness import TIMEOUT_SECONDS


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
