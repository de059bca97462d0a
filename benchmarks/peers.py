"""Compares the latency of a call with those of nvitop-exporter and gpustat."""

import http.client
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.figures import Figure, compare
from benchmarks.rig import PROCESSES_PER_GPU, Rig
from tests.harness import environment, eventually

# gpustat runs in a new process, because the loader reads LD_LIBRARY_PATH only at start-up.
QUERY = """
import gpustat, time
from benchmarks.peers import latency
assert sum(len(gpu.processes) for gpu in gpustat.new_query()) == 32
print(latency(gpustat.new_query, 10))
"""


def latency(ask: Callable[[], object], count: int, pause: float = 0) -> float:
    """Return the median seconds of `count` calls, each made after a pause.

    A result that has a `cancel` method, such as a lease's call, is cancelled after it is timed.
    """
    times = []
    for _ in range(count):
        time.sleep(pause)
        began = time.perf_counter()
        result = ask()
        times.append(time.perf_counter() - began)
        if hasattr(result, "cancel"):
            result.cancel()
    return statistics.median(times)


def start_exporter(rig: Rig, machine: Any) -> tuple[int, int]:
    """Start nvitop-exporter, and return its PID and port once it reports every GPU process."""
    pid, port = rig.serve_module("benchmarks.exporter", **machine.environment)
    process_count = len(machine.gpus) * PROCESSES_PER_GPU
    eventually(lambda: _scrape(port).count(b"\nprocess_gpu_memory_MiB{") == process_count)
    return pid, port


def cached_against_scrape(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    server, (_pid, port) = rig.serve(machine), start_exporter(rig, machine)
    scrape = partial(latency, partial(_scrape, port), 50)
    cached = partial(latency, server.client.snapshot, 500)
    yield compare("A scrape of nvitop-exporter over a cached call", scrape, cached, at_least=10)


def fresh_against_query(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    server = rig.serve(machine)

    def query() -> float:
        variables = environment(**machine.environment)
        output = subprocess.check_output([sys.executable, "-c", QUERY], env=variables)
        return float(output.splitlines()[-1])

    fresh = partial(latency, server.fresh, 30, 0.06)
    yield compare("gpustat's query over a `max_age=0` call", query, fresh, at_least=30)


def _scrape(port: int) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()
    finally:
        connection.close()
