"""A real server on simulated GPUs, for testing schedulers and other clients.

    with SimulatedServer(gpu_count=2) as server, Client(server.address) as client:
        server.raise_xid(0, 79)
        assert not client.find_fit(gpu_count=2).fits

`SimulatedServer` is part of the public API.
"""

import json
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress

from gpustat_svc._base.files import decode

__all__ = ["SimulatedServer"]

MAX_GPU_COUNT = 64
MAX_XID = 9999
STOP_TIMEOUT_SECONDS = 10.0


class SimulatedServer:
    """A server process with healthy, idle H100s of 80 GB, for the duration of a `with` block.

    It listens on loopback, stores nothing, and ignores this process's CUDA_VISIBLE_DEVICES. A
    change shows in snapshots by the time that its method returns.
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

    def __enter__(self) -> "SimulatedServer":
        module = f"{__name__}._server"
        command = [sys.executable, "-m", module, str(self._gpu_count), self._hostname]
        with ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile())
            pipe = subprocess.PIPE
            self._process = cleanup.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, text=True)
            )
            cleanup.callback(_stop, self._process)
            self.address = self._read_line()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._process = None
        self._cleanup.close()

    def _send(self, method: str, index: int, *arguments: int) -> None:
        _check_range("index", index, 0, self._gpu_count - 1)
        if not self._process:
            raise RuntimeError("The server runs only within its `with` block.")
        print(json.dumps([method, index, *arguments]), file=self._process.stdin, flush=True)
        self._read_line()

    def _read_line(self) -> str:
        assert self._process
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"The simulated server has exited:\n{decode(self._log.read())}")
        return str(line.strip())


def _check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"{name} is {value!r}; it must be from {lowest} to {highest}.")


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_SECONDS)
    process.kill()
