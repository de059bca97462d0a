"""The server's side of one NVML worker process."""

import asyncio
import marshal
import operator
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from gpustat_svc._base.files import decode
from gpustat_svc.agent.driver import outages, wire
from gpustat_svc.agent.driver.schedule import ALL, Fields
from gpustat_svc.agent.driver.source import DriverEvent, SamplerTotals, SourceCallbacks
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

# A busy worker sends a heartbeat every second, so this much silence means that it is frozen.
HEARTBEAT_TIMEOUT_SECONDS = 3.0
# The first heartbeat has to wait for Python to start.
START_TIMEOUT_SECONDS = 15.0
# Killing a process that has the driver open is reported to freeze GPUs, so a worker first gets
# time to exit by itself: https://github.com/NVIDIA/dcgm-exporter/issues/84
STOP_TIMEOUT_SECONDS = 0.8
KILL_TIMEOUT_SECONDS = 0.3
MAX_OUTPUT_BYTES = 4096

# `python -c` puts the working directory first on sys.path, where any file could shadow a module.
_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from gpustat_svc.agent.driver.worker.{} import main; main()"
)


def worker_command(module: str) -> list[str]:
    """Return the command that runs the `main` of a module in the worker's package."""
    return [sys.executable, "-c", _PROGRAM.format(module)]


class WorkerProcess:
    """A running NVML worker, which its owner must `stop`. Raises OSError if it cannot start."""

    def __init__(self, callbacks: SourceCallbacks, totals: dict[str, SamplerTotals]) -> None:
        self._totals = totals
        self._callbacks = callbacks
        self._loop = asyncio.get_running_loop()
        self._socket, workers_end = socket.socketpair()
        with workers_end:
            self._process = subprocess.Popen(
                [*worker_command("main"), str(workers_end.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[workers_end.fileno()],
                start_new_session=True,  # Ctrl-C must reach only the server.
            )
        assert self._process.stdout
        self._output_pipe = self._process.stdout
        self._output = b""
        self._received = bytearray()
        # The serialized reading that `read` waits for, or None if the socket closes first.
        self._response: asyncio.Future[bytes | None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._timeout = START_TIMEOUT_SECONDS
        self._timed_out = False
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._output_pipe.fileno(), self._collect_output)

    @property
    def output(self) -> str:
        """The end of what the worker printed, such as the stack trace of a crash."""
        return decode(self._output).strip()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def read(self, fields: Fields = ALL) -> Snapshot:
        """Return a new reading, whose error is WORKER_DIED if the worker is dead or frozen."""
        if self._socket.fileno() >= 0:
            self._response = self._loop.create_future()
            with suppress(OSError):  # The worker has died, which `_receive` is about to notice.
                self._socket.send(wire.request(fields))
            self._restart_watchdog()
            if (payload := await self._response) is not None:
                return Snapshot.FromString(payload)
        return Snapshot(error=outages.worker_died(await self._cause_of_death()))

    async def stop(self) -> None:
        """End the process. It stays `alive` only if it is stuck in the kernel."""
        self._disconnect()
        if not await self._exits_within(STOP_TIMEOUT_SECONDS):
            self._process.kill()
            await self._exits_within(KILL_TIMEOUT_SECONDS)
        self._close_output_pipe()

    def _receive(self) -> bool:
        """Handle what the worker has sent, and return whether there was anything."""
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._disconnect()
            self._callbacks.on_change()
            return True
        self._timeout = HEARTBEAT_TIMEOUT_SECONDS
        self._received += data
        for kind, payload in wire.take_frames(self._received):
            if kind == wire.READING:
                self._finish_read(payload)
            elif kind == wire.EVENT:
                gpu = Gpu.FromString(payload)
                xid = next((xid.code for xid in gpu.health.recent_xids), None)
                self._callbacks.on_event(
                    DriverEvent(gpu.uuid, xid, time.time_ns(), time.monotonic())
                )
            elif kind == wire.SAMPLER_TOTALS:
                for name, *added in marshal.loads(payload):
                    before = self._totals.get(name, SamplerTotals())
                    self._totals[name] = SamplerTotals(*map(operator.add, before, added))
            elif kind == wire.CHANGE:
                self._callbacks.on_change()
        if self._response:
            self._restart_watchdog()
        return True

    def _finish_read(self, payload: bytes | None) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._response and not self._response.done():
            self._response.set_result(payload)
        self._response = None

    def _restart_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self._watchdog = self._loop.call_later(self._timeout, self._on_timeout)

    def _on_timeout(self) -> None:
        # If the server itself was stalled, the worker's heartbeat is waiting in the socket.
        if not self._receive():
            self._timed_out = True
            self._disconnect()

    def _disconnect(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        self._finish_read(None)

    def _collect_output(self) -> None:
        if data := os.read(self._output_pipe.fileno(), 1 << 16):
            self._output = (self._output + data)[-MAX_OUTPUT_BYTES:]
        else:
            self._close_output_pipe()

    def _close_output_pipe(self) -> None:
        if not self._output_pipe.closed:
            self._loop.remove_reader(self._output_pipe.fileno())
            self._output_pipe.close()

    async def _cause_of_death(self) -> str:
        if self._timed_out or not await self._exits_within(KILL_TIMEOUT_SECONDS):
            return "stopped answering"
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    async def _exits_within(self, seconds: float) -> bool:
        # This polls, because a thread in wait() would stay stuck with a worker that is stuck.
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not self.alive
