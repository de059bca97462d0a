"""What it costs the extender to follow a large cluster, and to filter it.

The API server is real. One process simulates all the agents. Each has its own connection, and
streams snapshots of eight time-sliced GPUs and their pods.
"""

import http.client
import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.agents import GPU_COUNT, PODS_PER_NODE, REPLICA_COUNT, address_of
from benchmarks.figures import Figure
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from gpustat_svc.cluster.kube import agents
from tests.extender import objects
from tests.extender.control_plane import ControlPlane
from tests.harness import eventually, free_port
from tests.launcher import COMMAND

CALL_COUNT = 300
# Every node passes a pod of the first size, and is too full for one of the second.
FITS, TOO_BIG = "20Gi", "70Gi"
CASES = {FITS: "passes", TOO_BIG: "is full"}


def filtering(rig: Rig) -> Iterator[Figure]:
    """Yield how the cost of /filter grows with the cluster, and the CPU to follow the agents."""
    (directory := rig.new_path()).mkdir()
    plane = rig.enter_context(ControlPlane(directory)).start()
    port = free_port()
    rig.spawn(sys.executable, "-m", "benchmarks.agents", str(port), "5000")
    options = (f"--agent-port={port}", "--allow-simulated")
    extender = plane.extender(rig, *options, patch=_take_one_snapshot_of_each_agent)

    _grow(plane, extender, 0, 100)
    few = _call_cost(extender, 100, FITS)
    _grow(plane, extender, 100, 1000)
    small = {memory: _call_cost(extender, 1000, memory) for memory in CASES}
    many = small[FITS]
    detail = f"{many.wall_ms:.3g} against {few.wall_ms:.3g} ms"
    name = "Filter's median time over 1,000 nodes against 100"
    yield Figure(name, many.wall_ms / few.wall_ms, "×", 10, detail=detail)
    yield _cpu_to_follow(plane, options, 1000)

    _grow(plane, extender, 1000, 5000)
    for memory, case in CASES.items():
        top, bottom = _call_cost(extender, 5000, memory).cpu_ms, small[memory].cpu_ms
        name = f"CPU for a filter call over 5,000 nodes against 1,000, where every node {case}"
        yield Figure(name, top / bottom, "×", 6, detail=f"{top:.3g} against {bottom:.3g} ms")


def _take_one_snapshot_of_each_agent() -> None:
    """Patch an extender, so that it spends no CPU on snapshots while its calls are measured."""
    agents.WATCH_INTERVAL_SECONDS, agents.STALE_AFTER_SECONDS = 3600, 7200


def _cpu_to_follow(plane: Any, options: tuple[str, ...], node_count: int) -> Figure:
    """Return the CPU use of an extender without the patch, which gets no calls."""
    with ExitStack() as cleanup:
        extender = plane.extender(cleanup, *options, command=[COMMAND])
        _wait_until_all_pass(extender, node_count)
        before = cpu_seconds(extender.pid)
        time.sleep(10)
        percent = 10 * (cpu_seconds(extender.pid) - before)
        detail = f"PSS {memory_mib(extender.pid):.0f} MiB"
    name = f"The extender's CPU to follow {node_count:,} agents"
    return Figure(name, percent, "% of a core", 50, detail=detail)


def _grow(plane: Any, extender: Any, old_count: int, new_count: int) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(plane.write_all, map(_calls_to_add_node, range(old_count, new_count))))
    _wait_until_all_pass(extender, new_count)


def _wait_until_all_pass(extender: Any, node_count: int) -> None:
    eventually(
        lambda: len(_filter(extender.port, node_count, FITS)["NodeNames"]) == node_count, 120
    )
    time.sleep(10)  # This lets etcd and the API server finish their background work.


def _calls_to_add_node(number: int) -> Iterator[tuple[str, str, Any]]:
    """Yield the API calls for a Node with running pods, to match its agent's snapshots."""
    node = objects.node(f"node{number}", address_of(number), GPU_COUNT * REPLICA_COUNT, GPU_COUNT)
    yield "POST", "/api/v1/nodes", node
    path = "/api/v1/namespaces/default/pods"
    started = {"status": {"startTime": "2020-01-01T00:00:00Z"}}
    for slot in range(PODS_PER_NODE):
        yield "POST", path, objects.pod(f"pod{number}-{slot}", "8Gi", nodeName=f"node{number}")
        yield "PATCH", f"{path}/pod{number}-{slot}/status", started


def _filter(port: int, node_count: int, memory: str) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    names = [f"node{number}" for number in range(node_count)]
    body = json.dumps({"Pod": objects.pod("new", memory), "NodeNames": names})
    connection.request("POST", "/filter", body, {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return json.load(response)


class _Cost(NamedTuple):
    wall_ms: float  # The median of the calls.
    cpu_ms: float  # Their mean, which includes the garbage collections that only some calls start.


def _call_cost(extender: Any, node_count: int, memory: str) -> _Cost:
    """Return the cost of a filter call that names every node."""
    times, before = [], cpu_seconds(extender.pid)
    for _ in range(CALL_COUNT):
        time.sleep(0.01)
        start = time.perf_counter()
        reply = _filter(extender.port, node_count, memory)
        times.append(time.perf_counter() - start)
        assert not reply["Error"], reply["Error"]
        assert len(reply["NodeNames"]) == (node_count if memory == FITS else 0)
    cpu = (cpu_seconds(extender.pid) - before) / CALL_COUNT
    return _Cost(1000 * statistics.median(times), 1000 * cpu)
