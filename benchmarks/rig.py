"""Starts fake machines and the programs that read them, and measures their CPU and memory."""

import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from tests.double.machine import BUSY_GPM, GIB, Machine, Process, memory
from tests.harness import Server, environment, eventually, free_port
from tests.launcher import COMMAND

PROCESSES_PER_GPU = 4
MIB = 1 << 20


class Rig(ExitStack):
    """The files and processes of one benchmark. Leaving the `with` block removes them all."""

    def __init__(self) -> None:
        super().__init__()
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()

    def new_path(self) -> Path:
        return self._directory / str(next(self._numbers))

    def machine(self, gpu_count: int = 8) -> Any:
        """Return a fake machine whose GPU processes exist, so that their names can be looked up."""
        machine = Machine(self.new_path(), gpu_count)
        for gpu in machine.gpus:
            gpu.memory, gpu.gpm, gpu.fan = memory(used=PROCESSES_PER_GPU * GIB), BUSY_GPM, 40
            for _ in range(PROCESSES_PER_GPU):
                gpu.processes.append(Process(self.spawn("sleep", "3600").pid, sm_percent=10))
        machine.save()
        return machine

    def serve(self, machine: Any, *arguments: object, **variables: str) -> Any:
        """Start the server on a machine, and return it once it has taken a reading."""
        variables |= machine.environment
        server = Server(self.new_path(), *arguments, command=[COMMAND], **variables)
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
        """Run a module whose first argument is a loopback port, and return its PID and port."""
        port = free_port()
        process = self.spawn(sys.executable, "-m", module, str(port), *arguments, **variables)
        eventually(lambda: process.poll() is None and _listens(process.pid, port))
        return process.pid, port


def _listens(pid: int, port: int) -> bool:
    return any(c.laddr.port == port for c in psutil.Process(pid).net_connections())


def _with_children(pid: int) -> list[Any]:
    return [psutil.Process(pid), *psutil.Process(pid).children()]


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and its children."""
    # This is the ID of a process's CPU clock in Linux, which is far finer than /proc's ticks.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in _with_children(pid))


def memory_mib(pid: int, kind: str = "pss") -> float:
    """Return the PSS or RSS of a process and its children."""
    return float(sum(getattr(p.memory_full_info(), kind) for p in _with_children(pid)) / MIB)
