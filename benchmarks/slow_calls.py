"""Makes each NVML call in turn take 100 ms under one lock, and measures what callers notice."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.figures import Figure
from benchmarks.rig import MIB, Rig
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_HEALTHY
from tests.capacity.holders import Holders, grant_of
from tests.double.machine import LATENCIES

SLOW_MILLISECONDS, WATCH_SECONDS, HANDOVER_COUNT = 100, 60, 4
# These many servers run at a time. They spend most of it asleep in the double.
SERVER_COUNT = 14
# These are the double's names for every call that a poll makes. For a call that takes a selector,
# or fetches field values, they name each use.
CALLS = [
    *("Count", "Handle", "UUID", "MemoryInfo_v2", "MigMode", "UtilizationRates", "PowerUsage"),
    *("ComputeProcesses", "GraphicsProcesses", "MPSComputeProcesses", "ProcessUtilization"),
    *("EncoderUtilization", "DecoderUtilization", "TotalEnergyConsumption", "Temperature/0"),
    *("ClockInfo/1", "ClockInfo/2", "CurrentClocksEventReasons", "GpmSample", "ComputeMode"),
    *("TotalEccErrors/0", "TotalEccErrors/1", "RemappedRows", "RetiredPagesPendingStatus"),
    *("RepairStatus", "GpuFabricInfo", "EnforcedPowerLimit", "PowerManagementLimit", "FanSpeed"),
    *("PerformanceState", "CurrPcieLinkGeneration", "CurrPcieLinkWidth", "PcieReplayCounter"),
    *("Field/82", "Field/230", "Field/138", "Field/91", "Field/165", "Field/5"),
    "PersistenceMode",
]


def slow_calls(_rig: Rig) -> Iterator[Figure]:
    unknown: Counter[str] = Counter()
    excess: dict[str, float] = {}
    for start in range(0, len(CALLS), SERVER_COUNT):
        with Rig() as rig, ThreadPoolExecutor(SERVER_COUNT) as pool:
            calls = CALLS[start : start + SERVER_COUNT]
            own_seconds = {call: _fresh_sample_seconds(call) for call in calls}
            servers = {call: _serve(rig, call, 8) for call in calls}
            unknown.update(
                dict(zip(calls, pool.map(_count_unknown, servers.values()), strict=True))
            )
            for call, server in servers.items():
                excess[call] = _slowest_handover(server) - own_seconds[call]
                server.stop()
    name = f"GPUs that are not healthy in a minute, with each of {len(CALLS)} calls at 100 ms"
    yield Figure(name, unknown.total(), "", 0, detail=", ".join(+unknown))
    worst = max(excess, key=excess.__getitem__)
    name, detail = "What a handover then takes beyond its fresh samples", f"the worst, with {worst}"
    yield Figure(name, 1000 * excess[worst], " ms", 200, detail=detail)


def _serve(rig: Rig, slow_call: str, gpu_count: int, *options: str) -> Any:
    machine = rig.machine(gpu_count)
    for function, milliseconds in (LATENCIES | {slow_call: SLOW_MILLISECONDS}).items():
        machine.break_calls(f"queue {milliseconds}", function=function)
    return rig.serve(machine, "--lease-grace", 0, *options)


def _fresh_sample_seconds(slow_call: str) -> float:
    """Return the least time that FindFit takes on a node of one GPU, which does nothing else."""
    with Rig() as rig:
        client, times = _serve(rig, slow_call, 1, "--interval", "1h").client, []
        for _ in range(2):
            time.sleep(0.06)  # Readings start at least 50 ms apart.
            began = time.monotonic()
            client.find_fit(MIB)
            times.append(time.monotonic() - began)
        return min(times)


def _count_unknown(server: Any) -> int:
    """Return how many GPUs are not healthy, summed over the snapshots of a minute."""
    count, ends_at = 0, time.monotonic() + WATCH_SECONDS
    for snapshot in server.client.watch(fields="health.state"):
        count += sum(gpu.health.state != HEALTH_STATE_HEALTHY for gpu in snapshot.gpus)
        if time.monotonic() > ends_at:
            break
    return count


def _slowest_handover(server: Any) -> float:
    """Return the longest time from the release of a lease to the next waiter's grant."""
    size, on_first_gpu, delays = 60_000 * MIB, {"devices": ["0"]}, []
    with Holders(server.address) as holders:
        holder = holders.granted(size, filter=on_first_gpu)
        for number in range(HANDOVER_COUNT):
            waiter = holders.waiting(size, filter=on_first_gpu)
            time.sleep(0.2 + 0.037 * number)  # The releases fall at different phases of the polls.
            began = time.monotonic()
            holder.cancel()
            grant_of(holder := waiter)
            delays.append(time.monotonic() - began)
    return max(delays)
