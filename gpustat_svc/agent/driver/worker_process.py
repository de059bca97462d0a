"""The server's side of one NVML worker process."""

import asyncio
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpustat_svc._base.files import decode
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.source import DriverEvent, SourceCallbacks
from gpustat_svc.agent.driver.wire import Call, Job, Report, Sample, WorkerDiedError

# The last job of a request gets this long to end, before it is reported as still running.
LAST_JOB_SECONDS = 0.02
# A worker answers a request without jobs at once, so this much silence means that it is frozen.
FROZEN_AFTER_SECONDS = 3.0
# A worker sends a first report unasked, once Python has started.
START_TIMEOUT_SECONDS = 15.0
# Killing a process that has the driver open is reported to freeze GPUs, so a worker first gets
# time to exit by itself: https://github.com/NVIDIA/dcgm-exporter/issues/84
STOP_TIMEOUT_SECONDS = 0.8
KILL_TIMEOUT_SECONDS = 0.3
MAX_OUTPUT_BYTES = 1 << 14
# This is the frame that worker/runner.py puts into the stack trace of a crash.
_CRASHED_JOB = re.compile(
    r"^Fatal Python error.* in (\w+) on GPU (-?\d+)$", re.DOTALL | re.MULTILINE
)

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

    def __init__(
        self, callbacks: SourceCallbacks, clock: Clock, host_root: Path | None = None
    ) -> None:
        self._clock = clock
        self._callbacks = callbacks
        self._loop = asyncio.get_running_loop()
        self._socket, workers_end = socket.socketpair()
        with workers_end:
            arguments = map(str, (workers_end.fileno(), os.getpid(), host_root or "/"))
            self._process = subprocess.Popen(
                [*worker_command("main"), *arguments],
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
        self._report = Report([], [])  # What has come since `run` last returned.
        self._last_request, self._ended_request = 0, -1
        self._waiter: asyncio.Future[None] | None = None
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._output_pipe.fileno(), self._collect_output)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def run(self, jobs: Sequence[Job], seconds: float) -> Report:
        """Run as many of these jobs as can begin within some seconds, and report soon after.

        Without jobs, this waits that long for one that is still running. Raises WorkerDiedError.
        """
        if self._ended_request < 0 and not await self._answers_within(START_TIMEOUT_SECONDS):
            raise await self._death()
        if jobs:
            self._request(jobs, seconds)
            seconds += LAST_JOB_SECONDS
        if not await self._answers_within(seconds, needs_sample=not jobs):
            self._request([], 0)
            if not await self._answers_within(FROZEN_AFTER_SECONDS):
                raise await self._death()
        report, self._report = self._report, Report([], [])
        return report

    async def stop(self) -> None:
        """End the process. It stays `alive` only if it is stuck in the kernel."""
        self._disconnect()
        if not await self._exits_within(STOP_TIMEOUT_SECONDS):
            self._process.kill()
            await self._exits_within(KILL_TIMEOUT_SECONDS)
        self._close_output_pipe()

    def _request(self, jobs: Sequence[Job], seconds: float) -> None:
        self._last_request += 1
        with suppress(OSError):  # The worker has died, which `_receive` is about to notice.
            self._socket.sendall(wire.frame(self._last_request, jobs, seconds))

    async def _answers_within(self, seconds: float, *, needs_sample: bool = False) -> bool:
        def has_answered() -> bool:
            is_done = self._ended_request == self._last_request
            return is_done and (bool(self._report.samples) or not needs_sample)

        deadline = self._clock.monotonic() + seconds
        while self._socket.fileno() >= 0 and not has_answered():
            if (left := deadline - self._clock.monotonic()) <= 0:
                # If the server itself was stalled, the answer is waiting in the socket.
                if not self._receive():
                    break
                continue
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(left + 0.001, self._wake)
            await self._waiter
            timer.cancel()
        return has_answered()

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
        self._received += data
        for kind, *parts in wire.take_frames(self._received):
            if kind == wire.REPORT:
                self._ended_request, samples, calls = parts
                self._report.samples.extend(itertools.starmap(Sample, samples))
                self._report.calls[:] = (Call(*call) for call in calls)
                self._wake()
            elif kind == wire.EVENT:
                uuid, xid = parts
                times = self._clock.time_ns(), self._clock.monotonic()
                self._callbacks.on_event(DriverEvent(uuid, xid, *times))
            else:
                self._callbacks.on_change()
        return True

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _disconnect(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        self._wake()

    def _collect_output(self) -> None:
        if data := os.read(self._output_pipe.fileno(), 1 << 16):
            self._output = (self._output + data)[-MAX_OUTPUT_BYTES:]
        else:
            self._close_output_pipe()

    def _close_output_pipe(self) -> None:
        if not self._output_pipe.closed:
            self._loop.remove_reader(self._output_pipe.fileno())
            self._output_pipe.close()

    async def _death(self) -> WorkerDiedError:
        if self._socket.fileno() >= 0 or not await self._exits_within(KILL_TIMEOUT_SECONDS):
            return WorkerDiedError("stopped answering")
        await asyncio.sleep(0.01)  # The last of its output may still be in the pipe.
        status, output = self._process.returncode, decode(self._output).strip()
        if status >= 0:
            return WorkerDiedError(f"exited with status {status}", output)
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        found = _CRASHED_JOB.search(output)
        return WorkerDiedError(how, output, (found[1], int(found[2])) if found else None)

    async def _exits_within(self, seconds: float) -> bool:
        # This polls, because a thread in wait() would stay stuck with a worker that is stuck.
        deadline = self._clock.monotonic() + seconds
        while self.alive and self._clock.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return not self.alive
