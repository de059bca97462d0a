"""Counts the calls that reach the driver, while each takes its published time."""

import time
from collections import Counter
from collections.abc import Iterator
from threading import Thread
from typing import Any

from benchmarks.figures import Figure
from benchmarks.peers import start_exporter
from benchmarks.rig import Rig
from tests.capacity.holders import Holders
from tests.double.machine import LATENCIES

# This is a whole number of the slowest samplers' periods.
SECONDS = 20


def calls(rig: Rig) -> Iterator[Figure]:
    machines = [rig.machine() for _ in range(4)]
    for machine in machines:
        machine.count_calls()
        machine.charge_latencies()
    _idle, queued, streaming = (rig.serve(m, "--lease-grace", 0) for m in machines[:3])
    start_exporter(rig, machines[3])
    rig.enter_context(Holders(queued.address)).waiting()
    stream = streaming.client.watch(fields="utilization.gpu_percent", interval=0.1)
    Thread(target=sum, args=[(1 for _snapshot in stream)], daemon=True).start()
    time.sleep(2)
    for machine in machines:
        machine.take_calls()
    time.sleep(SECONDS)
    idle, *loaded, theirs = (machine.take_calls() for machine in machines)
    ours, others = _lock_share(idle), _lock_share(theirs)
    name, detail = (
        "Time in the driver's lock over nvitop-exporter's",
        f"{ours:.1%} against {others:.1%}",
    )
    yield Figure(name, ours / others, "×", 0.5, detail=detail)
    yield Figure("NVML calls each second, idle at 1 Hz", _rate(idle), "", 150)
    detail = f"{_rate(theirs):.0f} calls"
    yield Figure("Those over nvitop-exporter's", _rate(idle) / _rate(theirs), "×", 1, detail=detail)
    for case, counts in zip(("a waiter", "a 10 Hz stream"), loaded, strict=True):
        yield Figure(f"More calls each second with {case}", _rate(counts) - _rate(idle), "", 240)
        ratio = _rate(counts, "Process") / _rate(idle, "Process")
        yield Figure(f"Process calls with {case}, over idle", ratio, "×", 1)


def _rate(counts: Counter[str], part_of_name: str = "") -> float:
    return sum(count for name, count in counts.items() if part_of_name in name) / SECONDS


def _lock_share(counts: Any) -> float:
    return float(sum(counts[name] * ms for name, ms in LATENCIES.items()) / 1000 / SECONDS)
