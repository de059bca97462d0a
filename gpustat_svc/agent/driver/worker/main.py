"""The worker's entry point. It answers the server's requests until the server closes the socket."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.worker.runner import Runner

SHUTDOWN_TIMEOUT_SECONDS = 0.6
_PR_SET_PDEATHSIG = 1


def main() -> None:
    fd, server_pid = map(int, sys.argv[1:3])
    _exit_with_parent(server_pid)
    faulthandler.enable(all_threads=False)  # The server reads in the trace which job crashed.
    # systemd sends SIGTERM to every process of a service, but the server must stop this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server, send_lock = socket.socket(fileno=fd), threading.Lock()

    def send(*message: Any) -> None:
        with send_lock, suppress(ConnectionError):
            server.sendall(wire.frame(*message))

    runner = Runner(send, host_root=sys.argv[3])
    runner.report(0)  # This ends the longer timeout that the server allows for start-up.
    threads, received = _Threads(runner), bytearray()
    with suppress(ConnectionError):
        while data := server.recv(1 << 16):
            received += data
            for request in wire.take_frames(received):
                threads.submit(request)
    closing = threading.Thread(target=runner.close, daemon=True)
    closing.start()
    closing.join(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(0)  # A normal exit runs NVML's exit handlers, which could wait for a stuck thread.


class _Threads:
    """Gives each request to an idle thread, and starts one if all are held up in the driver."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle: list[SimpleQueue[Any]] = []

    def submit(self, request: Any) -> None:
        if self._idle:
            self._idle.pop().put(request)
        else:
            threading.Thread(target=self._serve, args=[request], daemon=True).start()

    def _serve(self, request: Any) -> None:
        inbox: SimpleQueue[Any] = SimpleQueue()
        try:
            while True:
                self._runner.run(*request)
                self._idle.append(inbox)
                self._runner.report(request[0])
                request = inbox.get()
        except Exception:  # Otherwise a bug in a sampler would pass for a call that hangs.
            sys.excepthook(*sys.exc_info())
            os._exit(1)


def _exit_with_parent(server_pid: int) -> None:
    """Have the kernel kill this process when the server dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server_pid:  # The server died before the call above.
        os._exit(0)
