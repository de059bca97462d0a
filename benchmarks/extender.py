"""How long the extender takes to filter a large cluster.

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
from typing import Any

from benchmarks.agents import GPU_COUNT, PODS_PER_NODE, REPLICA_COUNT, address_of
from benchmarks.figures import Figure
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from tests.extender import objects
from tests.extender.control_plane import ControlPlane
from tests.harness import eventually, free_port
from tests.launcher import COMMAND

NODE_COUNTS = (100, 1000)
CALL_COUNT = 1000


def filtering(rig: Rig) -> Iterator[Figure]:
    """Yield the latency of /filter, how it grows with the cluster, and the extender's CPU use."""
    (directory := rig.new_path()).mkdir()
    plane = rig.enter_context(ControlPlane(directory)).start()
    port = free_port()
    rig.spawn(sys.executable, "-m", "benchmarks.agents", str(port), str(max(NODE_COUNTS)))
    extender = plane.extender(rig, f"--agent-port={port}", "--allow-simulated", command=[COMMAND])
    medians, created = [], 0
    for count in NODE_COUNTS:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: _add_node(plane, number), range(created, count)))
        created, names = count, [f"node{number}" for number in range(count)]
        eventually(lambda: _filter(extender.port, names, "20Gi")["NodeNames"] == names, 120)  # noqa: B023
        time.sleep(10)  # This lets etcd and the API server finish their background work.
        passing = _filter_times_ms(extender.port, names, "20Gi")
        medians.append(statistics.median(passing))

    full = _filter_times_ms(extender.port, names, "70Gi")
    for name, times in (("passes", passing), ("is full", full)):
        p99 = statistics.quantiles(times, n=100)[98]
        detail = f"median {statistics.median(times):.3g} ms"
        name = f"Filter's p99 over 1,000 nodes with 10,000 pods, where every node {name}"
        yield Figure(name, p99, " ms", 50, detail=detail)
    detail = f"{medians[1]:.3g} against {medians[0]:.3g} ms"
    yield Figure(
        "Its median over that for 100 nodes", medians[1] / medians[0], "×", 10, detail=detail
    )
    before = cpu_seconds(extender.pid)
    time.sleep(10)
    percent = 10 * (cpu_seconds(extender.pid) - before)
    name = "The extender's CPU to follow those agents"
    yield Figure(name, percent, "% of a core", 50, detail=f"PSS {memory_mib(extender.pid):.0f} MiB")


def _add_node(plane: Any, number: int) -> None:
    """Create a Node with running pods, to match the snapshots of its simulated agent."""
    node = objects.node(f"node{number}", address_of(number), GPU_COUNT * REPLICA_COUNT, GPU_COUNT)
    plane.call("POST", "/api/v1/nodes", node)
    path = "/api/v1/namespaces/default/pods"
    for slot in range(PODS_PER_NODE):
        plane.call(
            "POST", path, objects.pod(f"pod{number}-{slot}", "8Gi", nodeName=f"node{number}")
        )
        started = {"status": {"startTime": "2020-01-01T00:00:00Z"}}
        plane.call("PATCH", f"{path}/pod{number}-{slot}/status", started)


def _filter(port: int, names: list[str], memory: str) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = json.dumps({"Pod": objects.pod("new", memory), "NodeNames": names})
    connection.request("POST", "/filter", body, {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return json.load(response)


def _filter_times_ms(port: int, names: list[str], memory: str) -> list[float]:
    """Return the latency of each call. The calls span several of the agents' snapshots."""
    times = []
    for _ in range(CALL_COUNT):
        time.sleep(0.01)
        start = time.perf_counter()
        reply = _filter(port, names, memory)
        times.append(1000 * (time.perf_counter() - start))
        assert not reply["Error"], reply["Error"]
        assert len(reply["NodeNames"]) in (0, len(names))
    return times
