"""Measures the CPU and memory that calls and streams cost the server."""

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

# These ratios need more rounds than others, because their margin is within the machine's noise.
ROUNDS = 15
CALL_COUNT, CALLER_COUNT = 4000, 16
STREAM_INTERVAL_SECONDS, STREAM_SECONDS = 0.25, 2.0
VIEW_COUNTS = {"one view": 1, "16 views": 16}


def cached_calls(rig: Rig) -> Iterator[Figure]:
    return _against_baseline(rig, "CPU per cached call", _cpu_per_call, pb.GetSnapshotRequest())


def streamed_messages(rig: Rig) -> Iterator[Figure]:
    interval = Duration(nanos=round(STREAM_INTERVAL_SECONDS * 1e9))
    request = pb.WatchSnapshotsRequest(interval=interval)
    return _against_baseline(rig, "CPU per message to 1,000 streams", _cpu_per_message, request)


def shared_reads(rig: Rig) -> Iterator[Figure]:
    address = rig.serve(rig.machine()).address
    fresh = pb.GetSnapshotRequest(max_age=Duration()).SerializeToString()
    answers = [answer for _ in range(5) for answer in _run(_burst, address, fresh, 1000)]
    assert len(answers) == 5000, "A call that failed would go uncounted below."
    began = sorted({sampled for _asked, sampled in answers})
    gap = min(later - earlier for earlier, later in itertools.pairwise(began))
    detail = f"{len(began)} reads served five bursts"
    name = "Least gap between reads, 1,000 `max_age=0` calls"
    yield Figure(name, gap / 1e6, " ms", at_least=50, detail=detail)
    stale = sum(sampled < asked for asked, sampled in answers)
    yield Figure("Of those, readings older than their request", stale, "", 0)
    failures = 3000 - len(_run(_burst, address, b"", 3000))
    yield Figure("Failures of 3,000 simultaneous calls", failures, "", 0)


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


def _against_baseline(rig: Rig, name: str, measure: Any, request: Any) -> Iterator[Figure]:
    """Compare what `measure` returns for the real server and for the bare one in baseline.py."""
    server = rig.serve(rig.machine())
    size = pb.GetSnapshotResponse(snapshot=server.fresh()).ByteSize()
    pid, port = rig.serve_module("benchmarks.baseline", str(size), str(STREAM_INTERVAL_SECONDS))
    for label, count in VIEW_COUNTS.items():
        requests = _views(request, count)
        ours = partial(_run, measure, server.process.pid, server.address, requests)
        baseline = partial(_run, measure, pid, f"127.0.0.1:{port}", requests)
        title = f"{name} over the baseline, {label}"
        yield compare(title, ours, baseline, at_most=1.25, unit="µs", rounds=ROUNDS)


def _views(request: Any, count: int) -> list[bytes]:
    """Return requests with distinct filters that every GPU passes, so responses have one size."""
    requests = []
    for size in range(count):
        request.filter.min_free_bytes = size
        requests.append(request.SerializeToString())
    return requests


async def _cpu_per_call(pid: int, address: str, requests: Sequence[bytes]) -> float:
    async def call_repeatedly(caller: int) -> None:
        for _ in range(CALL_COUNT // CALLER_COUNT):
            await get(requests[caller % len(requests)])

    async with channel_to(address, grpc.aio) as channel:
        get = channel.unary_unary(callers.GET)
        await get(b"")
        before = cpu_seconds(pid)
        await asyncio.gather(*map(call_repeatedly, range(CALLER_COUNT)))
        return (cpu_seconds(pid) - before) / CALL_COUNT


async def _cpu_per_message(pid: int, address: str, requests: Sequence[bytes]) -> float:
    received = 0

    async def drain(call: Any) -> None:
        nonlocal received
        while await call.read():
            received += 1

    async with callers.watches(address, requests) as calls:
        readers = [asyncio.create_task(drain(call)) for call in calls]
        # The readers first drain the messages that queued up while the streams were being opened.
        await asyncio.sleep(4 * STREAM_INTERVAL_SECONDS)
        before, received = cpu_seconds(pid), 0
        await asyncio.sleep(STREAM_SECONDS)
        cost = (cpu_seconds(pid) - before) / received
        for reader in readers:
            reader.cancel()
        return cost


async def _burst(address: str, request: bytes, count: int) -> list[tuple[int, int]]:
    """Make calls at once, and return the request time and sample time of each that succeeds."""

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
            # The other half are cancelled at whatever stage they have reached.
            await callers.read_each(calls[:50])
            for call in calls:
                call.cancel()
