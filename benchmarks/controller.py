"""How quickly the controller taints a GPU, and what it writes while nothing changes."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.agents import GPU_COUNT, address_of
from benchmarks.figures import Figure
from benchmarks.rig import Rig, cpu_seconds, memory_mib
from tests.controller import dra
from tests.extender import objects
from tests.extender.cluster import Cluster
from tests.extender.control_plane import ControlPlane
from tests.harness import eventually
from tests.launcher import COMMAND

NODE_COUNT = 1000
QUIET_SECONDS = 60


def controller(rig: Rig) -> Iterator[Figure]:
    (directory := rig.new_path()).mkdir()
    plane = rig.enter_context(ControlPlane(directory)).start()
    cluster = rig.enter_context(Cluster(plane))
    rig.spawn(sys.executable, "-m", "benchmarks.agents", str(cluster.agent_port), str(NODE_COUNT))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _add_simulated_node(plane, number), range(NODE_COUNT)))
    real = cluster.add_node(GPU_COUNT)
    dra.publish_gpus(plane, real)
    process = cluster.start_controller("--taint-devices", "--allow-simulated", command=[COMMAND])
    eventually(lambda: process.log.read_text().count(" is False ") == NODE_COUNT + 1, 180)
    time.sleep(5)

    writes, cpu = dra.write_count(plane), cpu_seconds(process.pid)
    time.sleep(QUIET_SECONDS)
    share = (cpu_seconds(process.pid) - cpu) / QUIET_SECONDS
    detail = f"It takes {share:.0%} of a core, and {memory_mib(process.pid):.0f} MiB (PSS)"
    name = f"Writes in {QUIET_SECONDS} s while 1,000 nodes stay healthy"
    yield Figure(name, dra.write_count(plane) - writes, "", 0, detail=detail)

    delays = []
    for count, gpu in enumerate(real.machine.gpus, start=1):
        time.sleep(1.3)
        began = time.monotonic()
        real.machine.raise_xid(gpu, 79)
        eventually(lambda count=count: len(dra.tainted(plane)) == count)
        delays.append(time.monotonic() - began)
    detail = f"the worst of {len(delays)}; median {median(delays):.2g} s"
    yield Figure(
        "From an XID to its taint, beside those nodes", max(delays), " s", 1, detail=detail
    )


def _add_simulated_node(plane: Any, number: int) -> None:
    node = objects.node(f"simulated{number}", address_of(number), GPU_COUNT)
    plane.call("POST", "/api/v1/nodes", node)
