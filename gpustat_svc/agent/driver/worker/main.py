"""The worker's entry point. It answers the server's requests until the server closes the socket."""

import ctypes
import faulthandler
import marshal
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.worker.events import EventListener
from gpustat_svc.agent.driver.worker.node_reader import NodeReader

TOTALS_INTERVAL_SECONDS = 2.5
_PR_SET_PDEATHSIG = 1


def main() -> None:
    fd, server_pid = map(int, sys.argv[1:])
    _exit_with_parent(server_pid)
    faulthandler.enable()
    # systemd sends SIGTERM to every process of a service, but the server must stop this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server = socket.socket(fileno=fd)
    send_lock = threading.Lock()

    def send(kind: int, payload: bytes = b"") -> None:
        with send_lock:
            server.sendall(wire.frame(kind, payload))

    xids = EventListener(send)
    reader = NodeReader(xids, lambda: send(wire.HEARTBEAT))
    with suppress(ConnectionError):
        send(wire.HEARTBEAT)  # This ends the longer timeout that the server allows for start-up.
        totals_due_at = 0.0
        for line in server.makefile("rb"):
            reading = reader.read(wire.requested_fields(line)).SerializeToString()
            totals = b""
            if time.monotonic() >= totals_due_at:
                totals_due_at = time.monotonic() + TOTALS_INTERVAL_SECONDS
                totals = wire.frame(wire.SAMPLER_TOTALS, marshal.dumps(reader.take_totals()))
            with send_lock:
                server.sendall(totals + wire.frame(wire.READING, reading))
    reader.close()
    os._exit(0)  # A normal exit runs NVML's exit handlers, which could wait for a stuck thread.


def _exit_with_parent(server_pid: int) -> None:
    """Have the kernel kill this process when the server dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server_pid:  # The server died before the call above.
        os._exit(0)
