"""A lab whose names are easy to confuse, and which has a GPU in every state.

node1 has two A10s: ada and bob share GPU 0, and GPU 1 is free. node10 has A100s: bob, freeman
and a lease are on GPUs 0 to 2, and GPU 4's processes are denied. Its GPU 3 is an RTX 6000 Ada that
was cordoned 21 days ago. `zoe: tune.py` waits there. sim is the simulated node.
"""

import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

from tests.capacity.holders import Holders
from tests.double.machine import GIB, Error, Machine, memory
from tests.harness import Server, eventually, run

USERS = ("ada", "bob", "freeman")
CORDON_TIME = int(time.time()) - 21 * 86400


@contextmanager
def mixed_lab(directory):
    """Yield the servers by their host names."""
    small = _machine(directory / "node1", "NVIDIA A10", [{"ada": 5, "bob": 15}, {}])
    large = _machine(
        directory / "node10", "NVIDIA A100-SXM4-80GB", [{"bob": 70}, {"freeman": 9}, {}, {}, {}]
    )
    large.gpus[3].name = "NVIDIA RTX 6000 Ada Generation"
    large.gpus[4].memory = memory(used=30 * GIB)
    for kind in ("Compute", "Graphics", "MPSCompute"):
        large.break_calls(Error.NO_PERMISSION, large.gpus[4], f"{kind}Processes")
    with ExitStack() as stack:

        def start(name, *options, **variables):
            log = directory / f"{name}.log"
            server = Server(log, "--lease-grace", 0, *options, NODE_NAME=name, **variables)
            stack.callback(server.stop)
            return server

        servers = {
            name: start(name, "--host-root", machine.directory, **machine.environment)
            for name, machine in (("node1", small), ("node10", large))
        }
        servers["sim"] = start("sim", "--simulate")
        (node10 := servers["node10"]).sync_state()
        _cordon_long_ago(large)
        holders = stack.enter_context(Holders(node10.address))
        holders.granted(holder="sweep", filter={"devices": ["2"]}, timeout=None)
        holders.waiting(holder="zoe: tune.py", filter={"devices": ["2"]}, timeout=None)
        for server in servers.values():
            eventually(lambda server=server: server.fresh().gpus[0].processes[0].user)
        eventually(lambda: _cordon_times(node10) == [CORDON_TIME])
        yield servers


def _machine(directory, model, sizes_by_gpu):
    machine = Machine(directory, len(sizes_by_gpu))
    accounts = (f"{name}:x:{1000 + number}:1::/:\n" for number, name in enumerate(USERS))
    machine.write_file("etc/passwd", "".join(accounts))
    for gpu, sizes in zip(machine.gpus, sizes_by_gpu, strict=True):
        gpu.name, gpu.memory = model, memory(used=sum(sizes.values()) * GIB)
        for user, size in sizes.items():
            machine.add_process(
                gpu, "work", 1000 + USERS.index(user), used=size * GIB, sm_percent=50
            )
    machine.save()
    return machine


def _cordon_long_ago(machine):
    assert run("cordon", "3", "--reason", "new `fan`", **machine.environment).returncode == 0
    with closing(sqlite3.connect(machine.state_dir / "state.db")) as connection, connection:
        connection.execute("UPDATE cordons SET time_ns = ?", [CORDON_TIME * 10**9])


def _cordon_times(server):
    return [condition.start_time.seconds for condition in server.fresh().gpus[3].health.conditions]
