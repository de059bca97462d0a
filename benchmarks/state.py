"""Measures what the state database costs, and how soon a cordon takes effect."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks.figures import ROUNDS, Figure, compare
from benchmarks.rig import MIB, Rig, memory_mib
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.double.machine import Machine
from tests.harness import channel_to, codes, eventually, first, run
from tests.health.snapshots import with_fatal_xid
from tests.launcher import COMMAND
from tests.state.databases import add_events

IDLE_SECONDS = 125
PAGE_SIZE = 100


def idle_writes(rig: Rig) -> Iterator[Figure]:
    """Watch servers that have nothing to store, a faulty GPU's energy counter, and GPU-hours."""
    machines = [Machine(rig.new_path(), 8), Machine(rig.new_path(), 8), rig.machine()]
    for machine in machines:
        machine.save()
    servers = list(map(rig.serve, machines))
    with_fatal_xid(machines[1], servers[1])
    eventually(lambda: "XID_79" in (event.code for event in servers[1].client.events().events))
    for server in servers:
        server.client.events()  # This makes it write what it has so far.
    before = list(map(_writes, machines, servers))
    for _ in range(IDLE_SECONDS):
        time.sleep(1)
        for machine in machines:
            machine.gpus[0].millijoules += 250_000
            machine.save()
    cases = (("healthy GPUs and no job", 0), ("a stored fault", 1), ("running jobs", 1))
    for (case, limit), old, new in zip(cases, before, map(_writes, machines, servers), strict=True):
        per_minute = (new[0] - old[0]) / (IDLE_SECONDS / 60)
        detail = f"{(new[1] - old[1]) >> 10} KiB in {IDLE_SECONDS} s"
        yield Figure(f"Idle writes each minute, with {case}", per_minute, "", limit, detail=detail)


def memory(rig: Rig) -> Iterator[Figure]:
    machine = _machine_with_events(rig, 100_000)
    differences = []
    for _ in range(ROUNDS):
        servers = [rig.serve(machine), rig.serve(machine, "--no-state")]
        for server in servers:
            _page_seconds(rig, server, ListEventsRequest(page_size=PAGE_SIZE))
        with_state, without = (server.process.pid for server in servers)
        # A server with --no-state loads SQLite too, so all of that library is counted on top.
        maps = psutil.Process(with_state).memory_maps()
        library = sum(each.rss for each in maps if "sqlite" in each.path) / MIB
        differences.append(memory_mib(with_state) - memory_mib(without) + library)
        for server in servers:
            server.stop()
    detail = f"{library:.2f} MiB of it is the SQLite library"
    yield Figure(
        "Memory that a store of 100,000 events adds", median(differences), " MiB", 3, None, detail
    )


def pages(rig: Rig) -> Iterator[Figure]:
    large, small = (rig.serve(_machine_with_events(rig, count)) for count in (100_000, 10_000))
    for case, devices in (("all GPUs", []), ("one GPU", ["3"])):
        request = ListEventsRequest(page_size=PAGE_SIZE, devices=devices)
        top, bottom = (partial(_page_seconds, rig, server, request) for server in (large, small))
        yield compare(f"A page of {case} from 100,000 events, over 10,000", top, bottom, at_most=2)


def cordon(rig: Rig) -> Iterator[Figure]:
    machine = rig.machine()
    stream = rig.serve(machine, "--interval", "1h").client.watch()
    delays = []
    for command in ("cordon", "uncordon") * ROUNDS:
        began = time.monotonic()
        run(command, 0, command=[COMMAND], **machine.environment)
        first(stream, lambda s, wanted=command == "cordon": bool(codes(s.gpus[0])) == wanted)
        delays.append(time.monotonic() - began)
    name = "From starting `cordon` or `uncordon` to a stream's snapshot"
    yield Figure(name, max(delays), " s", 2, detail=f"the worst of {len(delays)}")


def _writes(machine: Any, server: Any) -> tuple[int, int]:
    """Return SQLite's count of the transactions in the file, and the server's bytes written."""
    with (machine.state_dir / "state.db").open("rb") as file:
        transactions = int.from_bytes(file.read(28)[24:], "big")
    return transactions, psutil.Process(server.process.pid).io_counters().write_bytes


def _machine_with_events(rig: Rig, count: int) -> Any:
    machine = rig.machine()
    messages = (f"{number:150}" for number in range(count))
    add_events(machine.state_dir, [gpu.uuid for gpu in machine.gpus], messages)
    return machine


def _page_seconds(rig: Rig, server: Any, request: ListEventsRequest) -> float:
    """Return the mean time of a page, over the first ten."""
    stub, token = GpuStatsStub(rig.enter_context(channel_to(server.address))), ""
    stub.ListEvents(request)
    began = time.monotonic()
    for _ in range(10):
        page = ListEventsRequest(page_size=request.page_size, devices=request.devices)
        page.page_token = token
        token = stub.ListEvents(page).next_page_token
    return (time.monotonic() - began) / 10
