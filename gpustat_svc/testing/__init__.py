"""A real server on simulated GPUs, for testing schedulers and other clients.

    with SimulatedServer(gpu_count=2) as server, Client(server.address) as client:
        server.raise_xid(0, 79)
        assert not client.find_fit(gpu_count=2).fits

`SimulatedServer` is part of the public API.
"""

import json
import math
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress

from gpustat_svc._base.files import decode
from gpustat_svc._base.quantities import parse_size
from gpustat_svc.agent.driver.simulated import MIB, RESERVED_MIB, TOTAL_MIB, Load

__all__ = ["SimulatedServer"]

MAX_GPU_COUNT = 64
MAX_XID = 9999
MAX_USED_BYTES = (TOTAL_MIB - RESERVED_MIB) * MIB
STOP_TIMEOUT_SECONDS = 10.0


class SimulatedServer:
    """A server process with healthy, idle H100s of 80 GB, for the duration of a `with` block.

    It listens on loopback, leaves no files behind, and ignores this process's CUDA_VISIBLE_DEVICES.
    A change shows in snapshots by the time that its method returns.
    """

    def __init__(self, gpu_count: int = 8, *, hostname: str | None = None) -> None:
        """Describe the server. It starts when its block is entered.

        Args:
            gpu_count: The number of GPUs, from 1 to 64. They are linked in pairs by NVLink.
            hostname: The name in its snapshots, from which its UUIDs follow. The default is unique.
        """
        _check_range("gpu_count", gpu_count, 1, MAX_GPU_COUNT)
        self.address = ""
        """The address for a client, once the block has been entered."""
        self._gpu_count = gpu_count
        self._hostname = hostname or f"simulated-{uuid.uuid4().hex[:8]}"
        self._process: subprocess.Popen[str] | None = None
        self._cleanup = ExitStack()
        self._process_cleanup = ExitStack()
        # These two are the state of the hardware, which outlasts a restart.
        self._lost: set[int] = set()
        self._loads: dict[int, Load] = {}

    def raise_xid(self, index: int, xid: int) -> None:
        """Have the driver report an XID.

        Args:
            index: The GPU.
            xid: Its number. 79 makes the GPU unhealthy, and 13 is an application's own fault.
        """
        _check_range("xid", xid, 1, MAX_XID)
        self._send("raise_xid", index, xid)

    def lose_gpu(self, index: int) -> None:
        """Have a GPU fall off the bus, so that it is unhealthy and has no readings.

        Losing the last GPU is an outage, as on a real node: calls then fail with NO_GPU_READABLE.

        Args:
            index: The GPU.
        """
        self._send("lose_gpu", index)
        self._lost.add(index)

    def heal(self, index: int) -> None:
        """End a GPU's loss, and the faults and degradations from its XIDs. Its load stays.

        Args:
            index: The GPU.
        """
        self._send("heal", index)
        self._lost.discard(index)

    def set_load(
        self,
        index: int,
        used_bytes: float | str | None = None,
        utilization_percent: int | None = None,
    ) -> None:
        """Have a process without a lease use a GPU. It exits once both figures are zero.

        A figure that is left out keeps its value.

        Args:
            index: The GPU.
            used_bytes: The process's memory, in bytes or as text such as "8GiB".
            utilization_percent: How busy it keeps the GPU, from 0 to 100.
        """
        _check_range("index", index, 0, self._gpu_count - 1)
        load = before = self._loads.get(index, Load())
        if used_bytes is not None:
            load = load._replace(used_bytes=_checked_bytes(used_bytes))
        if utilization_percent is not None:
            _check_range("utilization_percent", utilization_percent, 0, 100)
            load = load._replace(utilization_percent=utilization_percent)
        if not before.is_running:
            load = load._replace(start_time=int(time.time()))
        if not before.is_running or before.utilization_percent:
            load = load._replace(idle_since_time=int(time.time()))
        self._send("set_load", index, *load)
        self._loads[index] = load

    def restart(self) -> None:
        """Stop the server, and start another at the same address, as an upgrade does.

        Loads, lost GPUs, fatal XIDs and events stay. This returns early in the new server's grace
        period of 3 s, in which it grants only reclaims, and snapshots have `recovering` set.
        """
        self._check_running()
        self._process_cleanup.close()
        self._start(is_restart=True)

    def __enter__(self) -> "SimulatedServer":
        self._lost, self._loads = set(), {}
        with ExitStack() as cleanup:
            self._directory = cleanup.enter_context(tempfile.TemporaryDirectory())
            self._log = cleanup.enter_context(tempfile.TemporaryFile())
            self._port = _reserve_port(cleanup)
            cleanup.enter_context(self._process_cleanup)
            self._start(is_restart=False)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._process = None
        self._cleanup.close()

    def _start(self, *, is_restart: bool) -> None:
        setup = {
            "gpu_count": self._gpu_count,
            "hostname": self._hostname,
            "directory": self._directory,
            "port": self._port,
            "is_restart": is_restart,
            "lost": list(self._lost),
            "loads": list(self._loads.items()),
        }
        command = [sys.executable, "-m", f"{__name__}._server", json.dumps(setup)]
        pipe = subprocess.PIPE
        self._process = self._process_cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, text=True)
        )
        self._process_cleanup.callback(_stop, self._process)
        self.address = self._read_line()

    def _check_running(self) -> "subprocess.Popen[str]":
        if not self._process:
            raise RuntimeError("The server runs only within its `with` block.")
        return self._process

    def _send(self, command: str, index: int, *arguments: int) -> None:
        _check_range("index", index, 0, self._gpu_count - 1)
        line = json.dumps([command, index, *arguments])
        print(line, file=self._check_running().stdin, flush=True)
        self._read_line()

    def _read_line(self) -> str:
        assert self._process
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"The simulated server has exited:\n{decode(self._log.read())}")
        return str(line.strip())


def _check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not isinstance(value, int):
        raise ValueError(f"{name} is {value!r}; it must be an int.")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value!r}; it must be from {lowest} to {highest}.")


def _checked_bytes(size: float | str) -> int:
    try:
        count = parse_size(size) if isinstance(size, str) else math.ceil(size)
    except (ValueError, OverflowError, TypeError) as error:
        raise ValueError(f"used_bytes: {error}") from error
    _check_range("used_bytes", count, 0, MAX_USED_BYTES)
    return count


def _reserve_port(cleanup: ExitStack) -> int:
    """Return a loopback port, and keep other programs from getting it during a restart."""
    reservation = cleanup.enter_context(socket.socket())
    reservation.bind(("127.0.0.1", 0))
    port: int = reservation.getsockname()[1]
    # Only Linux lets a server listen on a port to which an idle socket is bound:
    # https://man7.org/linux/man-pages/man7/socket.7.html
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform != "linux":
        reservation.close()
    return port


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_SECONDS)
    process.kill()
