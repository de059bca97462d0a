"""Measures how soon faults are reported and recovered from. Each figure is the worst trial."""

import asyncio
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from google.protobuf.duration_pb2 import Duration

from benchmarks import callers
from benchmarks.figures import ROUNDS, Figure
from benchmarks.rig import Rig
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from tests.double.machine import Error
from tests.harness import WATCHER, codes, eventually, first, is_alive, stalled_reader

HOURLY = pb.WatchSnapshotsRequest(interval=Duration(seconds=3600)).SerializeToString()
# The second outage is long enough for the delay between worker restarts to reach its maximum.
OUTAGE_SECONDS = (0.0, 12.0)
OUTAGES = {
    "a crash": ("crash", "Count"),
    "a hang of every call": ("wedge", "*"),
    "a version mismatch": (f"poison {Error.LIB_RM_VERSION_MISMATCH.value}", "*"),
}


def hang(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    server = rig.serve(machine)
    stream = server.client.watch()
    times = []
    for _ in range(ROUNDS):
        first(stream, _all_healthy)  # The hang begins just after a poll, the worst case.
        with machine.broken("hang", machine.gpus[0]):
            times.append(_elapsed(lambda: first(stream, lambda s: codes(s.gpus[0]))))
    yield Figure("From a hang to UNRESPONSIVE, polling at 1 Hz", max(times), " s", 3.5)

    stream.close()
    for label, fault in (("hangs", "hang"), ("stalls for 0.4 s on every read", "sleep 400")):
        stream = server.client.watch(interval=0.1, devices=1)
        with machine.broken(fault, machine.gpus[0], "PowerUsage"):
            began = next(stream).sample_time.ToNanoseconds()
            for _ in range(100):
                last = next(stream)
                assert last.gpus[0].HasField("memory")
        stream.close()
        rate = 100e9 / (last.sample_time.ToNanoseconds() - began)
        yield Figure(f"A 10 Hz stream while another GPU {label}", rate, " Hz", None, 9.5)


def recovery(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    pause = rig.new_path()
    server = rig.serve(machine, "--pause-file", pause)
    stream = server.client.watch(interval=3600)
    for label, (fault, function) in OUTAGES.items():
        times = []
        for seconds in OUTAGE_SECONDS:
            with machine.broken(fault, function=function):
                first(stream, lambda s: s.HasField("error"))
                time.sleep(seconds)
            times.append(_elapsed(lambda: first(stream, _all_healthy)))
        yield Figure(f"Readings resume after {label}", max(times), " s", 10)

    times = []
    for hung in (False, True):
        if hung:
            machine.break_calls("wedge")
        pause.touch()
        times.append(_elapsed(lambda: first(stream, lambda s: s.error.code == "PAUSED")))
        assert not server.workers
        machine.repair()
        pause.unlink()
        first(stream, _all_healthy)
    yield Figure("`--pause-file` frees the driver, hung or not", max(times), " s", 2)


def xid(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    server = _serve_with_hung_gpu(rig, machine)

    async def worst() -> float:
        times = []
        async with callers.watches(server.address, [HOURLY]) as calls:
            for gpu in machine.gpus[:ROUNDS]:
                reading = asyncio.ensure_future(callers.read_each(calls))
                await asyncio.sleep(0.5)
                began = time.monotonic()
                machine.raise_xid(gpu, 79)
                payloads = await reading
                times.append(time.monotonic() - began)
                assert {payload.count(b"XID_79") for payload in payloads} == {len(times)}
        return max(times)

    name = "A fatal XID reaches 1,000 hourly streams during a hang"
    yield Figure(name, 1000 * callers.run(worst()), " ms", 250)


def stop(rig: Rig) -> Iterator[Figure]:
    async def seconds_to_stop() -> float:
        machine = rig.machine()
        server = _serve_with_hung_gpu(rig, machine)
        machine.break_calls("wedge", function="Shutdown")
        workers = server.workers
        with ExitStack() as stack:
            for _ in range(10):
                stack.enter_context(stalled_reader(server.address))
            async with callers.watches(server.address, [HOURLY]):
                began = time.monotonic()
                assert await asyncio.to_thread(server.stop) == 0
                assert not any(map(is_alive, workers))
                return time.monotonic() - began

    name = "SIGTERM with 1,000 streams, 10 stalled readers and a hung GPU"
    yield Figure(name, max(callers.run(seconds_to_stop()) for _ in range(3)), " s", 2)

    server = rig.serve(rig.machine(), "--max-streams", 1)
    command = [sys.executable, "-c", WATCHER, server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer:
        try:
            assert peer.stdout
            peer.stdout.readline()
            peer.send_signal(signal.SIGSTOP)
            seconds = _elapsed(lambda: eventually(lambda: next(server.client.watch()), 60))
        finally:
            peer.kill()
    yield Figure("Keepalive frees a silent peer's stream", seconds, " s", 30)


def _serve_with_hung_gpu(rig: Rig, machine: Any) -> Any:
    server = rig.serve(machine)
    machine.break_calls("wedge", machine.gpus[0])
    eventually(lambda: codes(server.fresh().gpus[0]))
    return server


def _all_healthy(snapshot: Any) -> bool:
    return bool(snapshot.summary.healthy_count == len(snapshot.gpus))


def _elapsed(action: Callable[[], object]) -> float:
    """Return the seconds that an action takes."""
    began = time.monotonic()
    action()
    return time.monotonic() - began
