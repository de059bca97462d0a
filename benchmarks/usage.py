"""Measures what a year of usage costs, on a node on which 50 users have a job all the time."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.figures import Figure, compare
from benchmarks.rig import MIB, Rig, memory_mib
from tests.usage.meters import DAY, Meter, SetClock, gpu, job

USERS, DAYS = 50, 365


def year(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    _store_a_year(machine)
    size = (machine.state_dir / "state.db").stat().st_size / MIB
    yield Figure(f"The database, with a year's usage for {USERS} users", size, " MiB", 16)
    server = rig.serve(machine, NODE_NAME="node")
    server.sync_state()
    before = memory_mib(server.process.pid)
    long, short = (partial(_seconds, server, days) for days in (DAYS, 30))
    yield compare(f"A year's usage for {USERS} users, over a month's", long, short, at_most=15)
    added = memory_mib(server.process.pid) - before
    yield Figure("Memory that those calls add", added, " MiB", 16)


def _store_a_year(machine: Any) -> None:
    """Have the real meter write one day after another. Each week, the users move to other GPUs."""
    clock, count = SetClock(), len(machine.gpus)
    clock.wall = time.time() - DAYS * DAY
    meter = Meter(clock, machine.state_dir)
    for day in range(DAYS):
        jobs = [job(f"user{n}", 1 + n % 7, sm_percent=(n + day) % 4 * 30) for n in range(USERS)]
        gpus = [
            gpu(*jobs[(index + day // 7) % count :: count], uuid=device.uuid)
            for index, device in enumerate(machine.gpus)
        ]
        meter.see(*gpus, seconds=DAY).write()


def _seconds(server: Any, days: int) -> float:
    began = time.monotonic()
    usages = server.client.usage(since=days * DAY).usages
    seconds = time.monotonic() - began
    assert abs(sum(usage.held_gpu_hours for usage in usages) / (8 * 24 * days) - 1) < 0.01
    return seconds
