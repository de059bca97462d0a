"""Measures the cost of many leases, waiters and replicas."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from functools import partial
from statistics import median
from typing import Any

from benchmarks import callers
from benchmarks.figures import ROUNDS, Figure, compare
from benchmarks.peers import latency
from benchmarks.rig import MIB, Rig, cpu_seconds, memory_mib
from gpustat_svc.v1.capacity_pb2 import Demand
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest, HoldLeaseResponse
from tests.capacity.holders import Holders, grant_of
from tests.double.machine import memory
from tests.harness import eventually
from tests.sharing.kubelet import Kubelet

HELD_COUNT, BATCH_COUNT, READING_COUNT = 1000, 50, 20
WAITER_COUNTS = (1000, 10_000)
CALLS_PER_CONNECTION = 500
# Releasing a lease triggers a read. This pause keeps the next call from having to wait for it.
PAUSE_SECONDS = 0.12


def handover(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine(1), "--lease-grace", 0)
    holders, size, delays = rig.enter_context(Holders(server.address)), 60_000 * MIB, []
    for number in range(4 * ROUNDS):
        holder = holders.spawn(size)
        assert "granted\n" in holder.stdout
        waiter = holders.waiting(size)
        time.sleep(0.005 * number)  # The kills fall at different phases of the poll interval.
        holder.kill()
        began = time.monotonic()
        grant_of(waiter)
        delays.append(1000 * (time.monotonic() - began))
        waiter.cancel()
    detail = f"median {median(delays):.0f} ms, of {len(delays)}"
    name = "From a holder's SIGKILL to the waiter's grant"
    yield Figure(name, max(delays), " ms", 200, detail=detail)


def many_leases(rig: Rig) -> Iterator[Figure]:
    busy, idle = (rig.serve(rig.machine(), "--lease-grace", 0) for _ in range(2))
    holders = rig.enter_context(Holders(busy.address))
    for call in [holders.call(64 * MIB, placement="PLACEMENT_SPREAD") for _ in range(HELD_COUNT)]:
        grant_of(call)
    others = rig.enter_context(Holders(idle.address))
    calls = {
        "FindFit": [partial(server.client.find_fit, MIB) for server in (busy, idle)],
        "A lease's grant": [partial(each.granted, MIB) for each in (holders, others)],
    }
    for name, pair in calls.items():
        yield compare(f"{name} with 1,000 leases held, over none", *map(_timer, pair), at_most=5)


def lingering_leases(rig: Rig) -> Iterator[Figure]:
    lingering, held = (_serve_leases(rig, is_lingering) for is_lingering in (True, False))

    def cpu_per_reading(server: Any) -> float:
        before = cpu_seconds(server.process.pid)
        for _ in range(READING_COUNT):
            server.fresh()
        return (cpu_seconds(server.process.pid) - before) / READING_COUNT

    name = "CPU for a reading with 1,000 lingering leases, over 1,000 held ones"
    costs = (partial(cpu_per_reading, server) for server in (lingering, held))
    yield compare(name, *costs, at_most=1, rounds=15)
    top, bottom = (memory_mib(server.process.pid) for server in (lingering, held))
    detail = f"{top:.1f} against {bottom:.1f} MiB"
    yield Figure("The server's memory (PSS), likewise", top / bottom, "×", 1, detail=detail)


def many_waiters(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine(), "--lease-grace", 0, "--max-streams", 20_000)

    def cost(count: int) -> float:
        return callers.run(_queue_and_serve(server, count))

    few, many = (partial(cost, count) for count in WAITER_COUNTS)
    yield compare(
        "CPU for 10,000 waiters to queue and be granted, over 1,000", many, few, at_most=15
    )


def placement(rig: Rig) -> Iterator[Figure]:
    """Time the choice of 8 GPUs among 16 whose links are irregular, which is the hardest case."""
    machine, rng = rig.machine(16), random.Random(0)
    levels = {frozenset((a, b)): rng.choice([10, 20, 30, 50]) for a in range(16) for b in range(16)}
    machine.link_between = lambda a, b: levels[frozenset((a, b))]
    machine.save()
    client = rig.serve(machine, "--lease-grace", 0).client

    def cost(count: int) -> float:
        for gpu in machine.gpus:  # A new order of the GPUs keeps the last answer from being reused.
            gpu.memory = memory(used=rng.randrange(4, 40) << 30)
        machine.save()
        client.snapshot(max_age=0)
        return latency(partial(client.find_fit, MIB, gpu_count=count), 1, PAUSE_SECONDS)

    yield compare(
        "FindFit for 8 GPUs of 16, over one", partial(cost, 8), partial(cost, 1), at_most=5
    )


def many_replicas(rig: Rig) -> Iterator[Figure]:
    def server_with(count: int) -> Any:
        machine, kubelet = rig.machine(1), rig.enter_context(closing(Kubelet(rig.new_path())))
        kubelet.advertise(machine.gpus, count)
        server = rig.serve(machine, "--kubelet-socket", kubelet.path)
        eventually(lambda: server.fresh().gpus[0].sharing.replica_count == count)
        return server

    many, few = server_with(50_000), server_with(4)
    name = "A fresh snapshot with 50,000 replicas, over 4"
    yield compare(name, _timer(many.fresh), _timer(few.fresh), at_most=1.25, rounds=15)
    began, before = time.monotonic(), cpu_seconds(many.process.pid)
    time.sleep(30)
    percent = 100 * (cpu_seconds(many.process.pid) - before) / (time.monotonic() - began)
    yield Figure("Idle CPU while the kubelet lists those 50,000", percent, "% of a core", 5)


def _serve_leases(rig: Rig, is_lingering: bool) -> Any:
    """Return a server with HELD_COUNT leases, which were granted in batches."""
    server = rig.serve(rig.machine(), "--lease-grace", 0)
    holders = rig.enter_context(Holders(server.address))
    request = {"placement": "PLACEMENT_SPREAD", "linger": {"seconds": 3600}}
    for _ in range(HELD_COUNT // BATCH_COUNT):
        for call in [holders.call(64 * MIB, **request) for _ in range(BATCH_COUNT)]:
            grant_of(call)
            if is_lingering:
                call.cancel()

    def count() -> int:
        tenants = (tenant for gpu in server.fresh().gpus for tenant in gpu.sharing.tenants)
        return sum(
            t.leased_bytes and t.HasField("linger_end_time") == is_lingering for t in tenants
        )

    eventually(lambda: count() == HELD_COUNT)
    return server


def _timer(call: Callable[[], object]) -> Callable[[], float]:
    """Return a function that measures the latency of a call."""
    return partial(latency, call, 11, PAUSE_SECONDS)


async def _queue_and_serve(server: Any, count: int) -> float:
    """Return the CPU seconds for queueing and granting `count` leases."""
    cpu = partial(cpu_seconds, server.process.pid)
    everything = Demand(memory_bytes=server.fresh().gpus[0].memory.free_bytes, gpu_count=8)
    blocker = HoldLeaseRequest(demand=everything)
    # Every size differs, so that the server cannot reuse one waiter's verdict for another.
    sizes = range(8 * MIB, 8 * MIB + count)
    requests = [HoldLeaseRequest(demand=Demand(memory_bytes=size), wait=True) for size in sizes]
    async with AsyncExitStack() as stack:
        async with _open_leases(server.address, [blocker]):
            start = cpu()
            calls = await stack.enter_async_context(_open_leases(server.address, requests))
        await asyncio.gather(*map(_until_granted, calls))
        total = cpu() - start
    eventually(lambda: not any(gpu.sharing.tenants for gpu in server.fresh().gpus))
    return total


def _open_leases(address: str, requests: list[Any]) -> AbstractAsyncContextManager[list[Any]]:
    raw = [request.SerializeToString() for request in requests]
    return callers.open_calls(address, callers.HOLD, raw, CALLS_PER_CONNECTION)


async def _until_granted(call: Any) -> None:
    while not HoldLeaseResponse.FromString(await call.read()).HasField("granted"):
        pass
