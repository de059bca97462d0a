"""Compares the latency of a call with that of nvitop-exporter."""

import http.client
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.figures import Figure, compare
from benchmarks.rig import PROCESSES_PER_GPU, Rig
from tests.harness import eventually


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


def _scrape(port: int) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()
    finally:
        connection.close()
