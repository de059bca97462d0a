"""The server's handle on one NVML worker process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpustat_svc.common.files import decode
from gpustat_svc.sources import outages, wire
from gpustat_svc.sources.source import Listener
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# A worker says BUSY every second, so this much silence means that the whole process is stuck.
SILENCE_LIMIT = 3.0
# Python has to start before its first word.
START_SILENCE_LIMIT = 15.0
# Killing a process that has the driver open is reported to freeze GPUs, so it is asked first.
STOP_GRACE = 0.8
KILL_GRACE = 0.3
OUTPUT_LIMIT = 4096

# `-c` puts the working directory first on the path, where any file could pose as a module.
_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from gpustat_svc.sources.worker.main import main; main()"
)


class WorkerProcess:
    """Starts a worker at once. Raises OSError if it cannot. The owner must call `stop`."""

    def __init__(self, host_root: Path, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._link, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(fd), str(os.getpid()), host_root],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[fd],
                start_new_session=True,  # Ctrl-C is for the server, which stops us in order.
            )
        assert self._process.stdout
        self._pipe = self._process.stdout
        self._output = b""
        self._received = bytearray()
        self._answer: asyncio.Future[bytes | None] | None = None
        self._silence: asyncio.TimerHandle | None = None
        self._silence_limit = START_SILENCE_LIMIT
        self._went_silent = False
        self._link.setblocking(False)
        self._loop.add_reader(self._link.fileno(), self._receive)
        self._loop.add_reader(self._pipe.fileno(), self._collect_output)

    @property
    def output(self) -> str:
        """The last of what it printed, such as the stack at a crash."""
        return decode(self._output).strip()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def read(self) -> Snapshot:
        if self._link.fileno() >= 0:
            self._answer = self._loop.create_future()
            with suppress(OSError):  # It has died, and _receive is about to find that out.
                self._link.send(wire.READ)
            self._time_silence()
            if (payload := await self._answer) is not None:
                return Snapshot.FromString(payload)
        return Snapshot(error=outages.worker_died(await self._fate()))

    async def stop(self) -> None:
        """End the process. It is still `alive` afterwards only if the kernel will not let it go."""
        self._hang_up()
        if not await self._exits_within(STOP_GRACE):
            self._process.kill()
            await self._exits_within(KILL_GRACE)
        self._close_pipe()

    def _receive(self) -> bool:
        """Take in what the worker has sent, and tell whether there was anything."""
        try:
            data = self._link.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            self._listener.on_change()
            return True
        self._silence_limit = SILENCE_LIMIT
        self._received += data
        for kind, payload in wire.take_frames(self._received):
            if kind == wire.READING:
                self._resolve(payload)
            elif kind == wire.XID:
                gpu = Gpu.FromString(payload)
                self._listener.on_xid(gpu.uuid, gpu.health.recent_xids[0])
        if self._answer:
            self._time_silence()
        return True

    def _resolve(self, payload: bytes | None) -> None:
        if self._silence:
            self._silence.cancel()
        if self._answer and not self._answer.done():
            self._answer.set_result(payload)
        self._answer = None

    def _time_silence(self) -> None:
        if self._silence:
            self._silence.cancel()
        self._silence = self._loop.call_later(self._silence_limit, self._on_silence)

    def _on_silence(self) -> None:
        if not self._receive():  # The server may be the one that stood still.
            self._went_silent = True
            self._hang_up()

    def _hang_up(self) -> None:
        if self._link.fileno() >= 0:
            self._loop.remove_reader(self._link.fileno())
            self._link.close()
        self._resolve(None)

    def _collect_output(self) -> None:
        if data := os.read(self._pipe.fileno(), 1 << 16):
            self._output = (self._output + data)[-OUTPUT_LIMIT:]
        else:
            self._close_pipe()

    def _close_pipe(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe.fileno())
            self._pipe.close()

    async def _fate(self) -> str:
        if self._went_silent or not await self._exits_within(KILL_GRACE):
            return "stopped answering"
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    async def _exits_within(self, seconds: float) -> bool:
        # Polled: a thread in wait() would be stuck with a worker that is stuck in the kernel.
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not self.alive
