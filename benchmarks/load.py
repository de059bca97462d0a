"""What callers cost the server."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration

from benchmarks import callers
from benchmarks.figures import Figure, compare
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from tests.harness import TIMEOUT_SECONDS, channel_to

# More than elsewhere: the margin is narrower than a shared machine's noise.
ROUNDS = 15
CALL_COUNT, CALLER_COUNT = 4000, 16
STREAM_PERIOD, STREAM_SECONDS = 0.25, 2.0
VIEW_COUNTS = {"one view": 1, "16 views": 16}


def cached_calls(rig: Rig) -> Iterator[Figure]:
    ours, floor = _ours_and_floor(rig)
    for label, count in VIEW_COUNTS.items():
        cost = partial(_cpu_per_call, requests=_views(pb.GetSnapshotRequest(), count))
        ratio, detail = compare(
            partial(_run, cost, *ours), partial(_run, cost, *floor), "µs", ROUNDS
        )
        yield Figure(
            f"CPU per cached call over the floor, {label}", ratio, "×", 1.25, detail=detail
        )


def streamed_messages(rig: Rig) -> Iterator[Figure]:
    ours, floor = _ours_and_floor(rig)
    request = pb.WatchSnapshotsRequest(interval=Duration(nanos=round(STREAM_PERIOD * 1e9)))
    for label, count in VIEW_COUNTS.items():
        cost = partial(_cpu_per_message, requests=_views(request, count))
        ratio, detail = compare(
            partial(_run, cost, *ours), partial(_run, cost, *floor), "µs", ROUNDS
        )
        name = f"CPU per message to 1,000 streams over the floor, {label}"
        yield Figure(name, ratio, "×", 1.25, detail=detail)


def shared_reads(rig: Rig) -> Iterator[Figure]:
    address = rig.serve(rig.machine()).address
    fresh = pb.GetSnapshotRequest(max_age=Duration()).SerializeToString()
    answers = [answer for _ in range(5) for answer in _run(_burst, address, fresh, 1000)]
    assert len(answers) == 5000, "A call that failed would go uncounted below."
    began = sorted({sampled for _asked, sampled in answers})
    gap = min(later - earlier for earlier, later in itertools.pairwise(began))
    detail = f"{len(began)} reads served five bursts"
    yield Figure(
        "Least gap between reads, 1,000 `max_age=0` calls", gap / 1e6, " ms", None, 50, detail
    )
    stale = sum(sampled < asked for asked, sampled in answers)
    yield Figure("Of those, readings older than their request", stale, "", 0)
    yield Figure(
        "Failures of 3,000 simultaneous calls", 3000 - len(_run(_burst, address, b"", 3000)), "", 0
    )


def churn(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine())
    sizes = []
    for count in (5_000, 20_000):
        _run(_open_and_cancel, server.address, count)
        time.sleep(1)
        sizes.append(memory_mib(server.process.pid, "rss"))
    name, detail = "Growth from 20,000 opened and cancelled streams", "RSS, after 5,000 to warm up"
    yield Figure(name, sizes[1] - sizes[0], " MiB", 5, detail=detail)


def _run(function: Any, *arguments: object) -> Any:
    return callers.run(function(*arguments))


def _ours_and_floor(rig: Rig) -> tuple[tuple[int, str], tuple[int, str]]:
    server = rig.serve(rig.machine())
    size = pb.GetSnapshotResponse(snapshot=server.fresh()).ByteSize()
    pid, port = rig.serve_module("benchmarks.baseline", str(size), str(STREAM_PERIOD))
    return (server.process.pid, server.address), (pid, f"127.0.0.1:{port}")


def _views(request: Any, count: int) -> list[bytes]:
    """Distinct filters that every GPU passes, so that each answer is of the floor's size."""
    requests = []
    for size in range(count):
        request.filter.min_free_bytes = size
        requests.append(request.SerializeToString())
    return requests


async def _cpu_per_call(pid: int, address: str, requests: Sequence[bytes]) -> float:
    async def keep_asking(caller: int) -> None:
        for _ in range(CALL_COUNT // CALLER_COUNT):
            await get(requests[caller % len(requests)])

    async with channel_to(address, grpc.aio) as channel:
        get = channel.unary_unary(callers.GET)
        await get(b"")
        before = cpu_seconds(pid)
        await asyncio.gather(*map(keep_asking, range(CALLER_COUNT)))
        return (cpu_seconds(pid) - before) / CALL_COUNT


async def _cpu_per_message(pid: int, address: str, requests: Sequence[bytes]) -> float:
    received = 0

    async def drain(call: Any) -> None:
        nonlocal received
        while await call.read():
            received += 1

    async with callers.streams(address, requests) as calls:
        readers = [asyncio.create_task(drain(call)) for call in calls]
        await asyncio.sleep(4 * STREAM_PERIOD)  # What queued up while the rest were opened.
        before, received = cpu_seconds(pid), 0
        await asyncio.sleep(STREAM_SECONDS)
        cost = (cpu_seconds(pid) - before) / received
        for reader in readers:
            reader.cancel()
        return cost


async def _burst(address: str, request: bytes, count: int) -> list[tuple[int, int]]:
    """For each call that succeeds: when it was made, and when its reading began."""

    async def ask() -> tuple[int, int]:
        asked = time.time_ns()
        answer = pb.GetSnapshotResponse.FromString(await get(request, timeout=TIMEOUT_SECONDS))
        return asked, answer.snapshot.sample_time.ToNanoseconds()

    async with channel_to(address, grpc.aio) as channel:
        get = channel.unary_unary(callers.GET)
        outcomes = await asyncio.gather(*(ask() for _ in range(count)), return_exceptions=True)
    return [outcome for outcome in outcomes if isinstance(outcome, tuple)]


async def _open_and_cancel(address: str, count: int) -> None:
    async with channel_to(address, grpc.aio) as channel:
        for _ in range(count // 100):
            calls = [channel.unary_stream(callers.WATCH)(b"") for _ in range(100)]
            await callers.read_each(
                calls[:50]
            )  # The rest are cancelled at whatever stage they are.
            for call in calls:
                call.cancel()
