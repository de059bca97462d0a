"""Machines on the C double, the programs that read them, and meters for those."""

import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from tests.double.machine import GIB, Machine, Process, memory
from tests.harness import Server, environment, eventually, free_port
from tests.launcher import COMMAND

PROCESSES_PER_GPU = 4
MIB = 1 << 20


class Rig(ExitStack):
    """Whatever it starts ends with it."""

    def __init__(self) -> None:
        super().__init__()
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()

    def new_path(self) -> Path:
        return self._directory / str(next(self._numbers))

    def machine(self, gpu_count: int = 8) -> Any:
        """Its processes are real, so that every reader has names to look up."""
        machine = Machine(self.new_path(), gpu_count)
        for gpu in machine.gpus:
            gpu.memory = memory(used=PROCESSES_PER_GPU * GIB)
            for _ in range(PROCESSES_PER_GPU):
                gpu.processes.append(Process(self.spawn("sleep", "3600").pid, sm_percent=10))
        machine.save()
        return machine

    def serve(self, machine: Any, *arguments: object) -> Any:
        server = Server(self.new_path(), *arguments, command=[COMMAND], **machine.environment)
        self.callback(server.stop)
        server.fresh()
        return server

    def spawn(self, *command: str, **variables: str) -> "subprocess.Popen[bytes]":
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, env=environment(**variables), stdout=quiet, stderr=quiet
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def serve_module(self, module: str, *arguments: str, **variables: str) -> tuple[int, int]:
        """Run a server whose first argument is its loopback port. Returns its PID and port."""
        port = free_port()
        process = self.spawn(sys.executable, "-m", module, str(port), *arguments, **variables)
        eventually(lambda: process.poll() is None and _listens(process.pid, port))
        return process.pid, port


def _listens(pid: int, port: int) -> bool:
    return any(c.laddr.port == port for c in psutil.Process(pid).net_connections())


def _family(pid: int) -> list[Any]:
    return [psutil.Process(pid), *psutil.Process(pid).children()]


def cpu_seconds(pid: int) -> float:
    """Of a process and its children. Linux's clock for each is far finer than /proc's ticks."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in _family(pid))


def memory_mib(pid: int, kind: str = "pss") -> float:
    return float(sum(getattr(p.memory_full_info(), kind) for p in _family(pid)) / MIB)
