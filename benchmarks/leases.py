"""What leases, waiters and replicas cost."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from statistics import median
from typing import Any

import grpc

from benchmarks import callers
from benchmarks.figures import ROUNDS, Figure, compare
from benchmarks.rig import MIB, Rig, cpu_seconds
from gpustat_svc.v1.capacity_pb2 import Demand
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse
from tests.capacity.holders import Holders, grant_of
from tests.harness import channel_to, eventually
from tests.sharing.kubelet import Kubelet

HOLD = "/gpustat_svc.v1.GpuStats/HoldLease"
HELD_COUNT = 1000
WAITER_COUNTS = (1000, 10_000)
WAIT = 5.0
CALLS_PER_CONNECTION = 500
# Longer than two reads' spacing, so that no call waits for the read that a release asks for.
PAUSE = 0.12


def handover(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine(1), "--lease-grace", 0)
    holders, size, delays = rig.enter_context(Holders(server.address)), 60_000 * MIB, []
    for number in range(4 * ROUNDS):
        holder = holders.spawn(size)
        assert "granted\n" in holder.stdout
        waiter = holders.waiting(size)
        time.sleep(0.005 * number)  # Deaths at every phase of the poller's beat.
        holder.kill()
        began = time.monotonic()
        grant_of(waiter)
        delays.append(1000 * (time.monotonic() - began))
        waiter.cancel()
    detail = f"median {median(delays):.0f} ms, of {len(delays)}"
    yield Figure(
        "From a holder's SIGKILL to the waiter's grant", max(delays), " ms", 200, detail=detail
    )


def many_leases(rig: Rig) -> Iterator[Figure]:
    busy, quiet = (rig.serve(rig.machine(), "--lease-grace", 0) for _ in range(2))
    holders = rig.enter_context(Holders(busy.address))
    for call in [holders.call(64 * MIB, placement="PLACEMENT_SPREAD") for _ in range(HELD_COUNT)]:
        grant_of(call)
    others = rig.enter_context(Holders(quiet.address))
    tries = {
        "FindFit": [partial(server.client.find_fit, MIB) for server in (busy, quiet)],
        "A lease's grant": [partial(each.granted, MIB) for each in (holders, others)],
    }
    for name, (with_leases, without) in tries.items():
        ratio, detail = compare(partial(_latency, with_leases), partial(_latency, without), "ms")
        yield Figure(f"{name} with 1,000 leases held, over none", ratio, "×", 5, detail=detail)


def many_waiters(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine(), "--lease-grace", 0, "--max-streams", 20_000)
    moves: dict[int, list[float]] = {count: [] for count in WAITER_COUNTS}

    def cost(count: int) -> float:
        moving, waiting = callers.run(_queue_and_serve(server, count))
        moves[count].append(moving)
        return moving + waiting

    few, many = WAITER_COUNTS
    ratio, detail = compare(partial(cost, many), partial(cost, few), "ms")
    name = f"CPU for 10,000 waiters to queue, wait {WAIT:g} s and be granted, over 1,000"
    yield Figure(name, ratio, "×", 10, detail=detail)
    ratio, detail = compare(iter(moves[many]).__next__, iter(moves[few]).__next__, "ms")
    yield Figure("The same without the wait", ratio, "×", 10, detail=detail)


def many_replicas(rig: Rig) -> Iterator[Figure]:
    def server_with(count: int) -> Any:
        machine, kubelet = rig.machine(1), rig.enter_context(closing(Kubelet(rig.new_path())))
        kubelet.advertise(machine.gpus, count)
        server = rig.serve(machine, "--kubelet-socket", kubelet.path)
        eventually(lambda: server.fresh().gpus[0].sharing.replica_count == count)
        return server

    many, few = server_with(50_000), server_with(4)
    ratio, detail = compare(partial(_latency, many.fresh), partial(_latency, few.fresh), "ms", 15)
    yield Figure("A fresh snapshot with 50,000 replicas, over 4", ratio, "×", 1.25, detail=detail)
    began, before = time.monotonic(), cpu_seconds(many.process.pid)
    time.sleep(30)
    percent = 100 * (cpu_seconds(many.process.pid) - before) / (time.monotonic() - began)
    yield Figure("Idle CPU while the kubelet lists those 50,000", percent, "% of a core", 5)


def _latency(call: Any) -> float:
    times = []
    for _ in range(11):
        time.sleep(PAUSE)
        began = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - began)
        getattr(answer, "cancel", lambda: None)()
    return median(times)


async def _queue_and_serve(server: Any, count: int) -> tuple[float, float]:
    """CPU seconds for the arrivals and grants, and for the wait between them."""
    cpu = partial(cpu_seconds, server.process.pid)
    everything = Demand(memory_bytes=server.fresh().gpus[0].memory.free_bytes, gpu_count=8)
    blocker = HoldLeaseRequest(demand=everything)
    # Each differs, so that no two can share a judgement.
    sizes = range(8 * MIB, 8 * MIB + count)
    requests = [HoldLeaseRequest(demand=Demand(memory_bytes=size), wait=True) for size in sizes]
    async with AsyncExitStack() as stack:
        async with _calls(server.address, [blocker]):
            start = cpu()
            calls = await stack.enter_async_context(_calls(server.address, requests))
            queued = cpu()
            await asyncio.sleep(WAIT)
            waited = cpu()
        await asyncio.gather(*map(_until_granted, calls))
        total = cpu() - waited + queued - start
    eventually(lambda: not any(gpu.sharing.tenants for gpu in server.fresh().gpus))
    return total, waited - queued


@asynccontextmanager
async def _calls(address: str, requests: list[HoldLeaseRequest]) -> AsyncIterator[list[Any]]:
    """Open calls, each past its first answer."""
    async with AsyncExitStack() as stack:
        calls = []
        for start in range(0, len(requests), CALLS_PER_CONNECTION):
            hold = (await stack.enter_async_context(channel_to(address, grpc.aio))).unary_stream(
                HOLD
            )
            batch = [hold(r.SerializeToString()) for r in requests[start:][:CALLS_PER_CONNECTION]]
            await callers.read_each(batch)
            calls += batch
        yield calls


async def _until_granted(call: Any) -> None:
    while not HoldLeaseResponse.FromString(await call.read()).HasField("granted"):
        pass
