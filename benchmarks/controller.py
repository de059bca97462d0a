"""How quickly the controller taints a sick node, and what it writes while nothing changes."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

from benchmarks.agents import GPU_COUNT, REPLICA_COUNT, address_of
from benchmarks.figures import Figure
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from gpustat_svc.cluster.controller.verdicts import current_condition
from tests.controller import dra, nodes
from tests.extender import objects
from tests.extender.cluster import Cluster
from tests.extender.control_plane import ControlPlane
from tests.harness import eventually, run
from tests.launcher import COMMAND

NODE_COUNT = 1000
QUIET_SECONDS = 340  # Each node's heartbeat comes once in this time.


def controller(rig: Rig) -> Iterator[Figure]:
    (directory := rig.new_path()).mkdir()
    plane = rig.enter_context(ControlPlane(directory)).start()
    cluster = rig.enter_context(Cluster(plane))
    rig.spawn(sys.executable, "-m", "benchmarks.agents", str(cluster.agent_port), str(NODE_COUNT))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _add_simulated_node(plane, number), range(NODE_COUNT)))
    real = cluster.add_node(GPU_COUNT)
    dra.publish_gpus(plane, real)
    options = ("--taint-devices", "--taint-nodes", "--advertise-memory", "--allow-simulated")
    process = cluster.start_controller(*options, command=[COMMAND])
    eventually(lambda: process.log.read_text().count(" is False ") == NODE_COUNT + 1, 180)
    time.sleep(5)
    yield from _quiet_time(plane, process.pid)
    yield from _taint_delays(plane, real)


def _quiet_time(plane: Any, pid: int) -> Iterator[Figure]:
    before, writes, cpu = _heartbeats(plane), dra.write_count(plane), cpu_seconds(pid)
    time.sleep(QUIET_SECONDS)
    share = (cpu_seconds(pid) - cpu) / QUIET_SECONDS
    after, writes = _heartbeats(plane), dra.write_count(plane) - writes
    gaps = [after[name] - at for name, at in before.items() if after[name] != at]
    name = f"Writes in {QUIET_SECONDS} s while 1,000 nodes stay healthy, beyond one heartbeat each"
    detail = f"It takes {share:.0%} of a core, and {memory_mib(pid):.0f} MiB (PSS)"
    yield Figure(name, writes - len(gaps), "", 0, detail=detail)
    detail = f"of {len(gaps):,}; the longest {max(gaps):.0f} s"
    yield Figure("The least time between heartbeats", min(gaps), " s", at_least=300, detail=detail)


def _taint_delays(plane: Any, node: Any) -> Iterator[Figure]:
    delays: dict[str, list[float]] = {"its node's taint": [], "its device's taint": []}
    checks = (partial(nodes.taints, plane, node), partial(dra.tainted, plane))
    for index, gpu in enumerate(node.machine.gpus):
        time.sleep(1.3)
        began = time.monotonic()
        node.machine.raise_xid(gpu, 79)
        for times, check in zip(delays.values(), checks, strict=True):
            eventually(check)
            times.append(time.monotonic() - began)
        node.agent.sync_state()
        run("clear-faults", str(index), **node.machine.environment).check_returncode()
        eventually(lambda: not any(check() for check in checks))
    for taint, times in delays.items():
        detail = f"the worst of {len(times)}; median {median(times):.2g} s"
        yield Figure(f"From an XID to {taint}, beside those", max(times), " s", 1, detail=detail)


def _heartbeats(plane: Any) -> dict[str, float]:
    items = plane.call("GET", "/api/v1/nodes")["items"]
    return {item["metadata"]["name"]: current_condition(item)[1] for item in items}


def _add_simulated_node(plane: Any, number: int) -> None:
    node = objects.node(f"simulated{number}", address_of(number), GPU_COUNT * REPLICA_COUNT)
    plane.call("POST", "/api/v1/nodes", node)
