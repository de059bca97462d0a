"""Measures the server's start-up time, and its CPU and memory use while it has no callers."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.figures import ROUNDS, Figure, compare
from benchmarks.peers import start_exporter
from benchmarks.rig import Rig, cpu_seconds, memory_mib

# This is the period of the slowest samplers.
IDLE_SECONDS = 10.0


def idle(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    machine.charge_latencies()
    ours = rig.serve(machine).process.pid
    theirs, _port = start_exporter(rig, machine)
    name = "Idle CPU at 1 Hz over nvitop-exporter's"
    yield compare(name, partial(_idle_cpu, ours), partial(_idle_cpu, theirs), at_most=0.2)
    pss, rss = memory_mib(ours), memory_mib(ours, "rss")
    detail = f"RSS {rss:.0f} MiB; nvitop-exporter's PSS {memory_mib(theirs):.0f} MiB"
    yield Figure("Idle memory (PSS), server and worker", pss, " MiB", 46, detail=detail)


def start(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    times = []
    for _ in range(ROUNDS):
        began = time.monotonic()
        server = rig.serve(machine)
        times.append(time.monotonic() - began)
        server.stop()
    detail = f"slowest {max(times):.2f} s"
    yield Figure("From start to the first snapshot", median(times), " s", 1, detail=detail)


def scale(rig: Rig) -> Iterator[Figure]:
    small, large = (rig.serve(rig.machine(count)).process.pid for count in (8, 80))
    name = "Idle CPU of 80 GPUs over that of 8"
    yield compare(name, partial(_idle_cpu, large), partial(_idle_cpu, small), at_most=10)
    yield Figure("Memory (PSS) that they add", memory_mib(large) - memory_mib(small), " MiB", 25)


def growth(rig: Rig) -> Iterator[Figure]:
    server = rig.serve(rig.machine())
    sizes = []
    for count in (200, 1000):
        for _ in range(count):
            server.fresh()
        sizes.append(memory_mib(server.process.pid, "rss"))
    name, detail = "Growth from 1,000 full readings", "RSS, after 200 to warm up"
    yield Figure(name, sizes[1] - sizes[0], " MiB", 2, detail=detail)


def _idle_cpu(pid: int) -> float:
    """Return the CPU seconds that a process uses in each second."""
    before = cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(pid) - before) / IDLE_SECONDS
