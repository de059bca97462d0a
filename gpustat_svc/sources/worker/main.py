"""The worker's entry point: answer the server's requests until it hangs up."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from gpustat_svc.sources import wire
from gpustat_svc.sources.worker.events import XidWatch
from gpustat_svc.sources.worker.names import ProcessNames
from gpustat_svc.sources.worker.reader import NodeReader

_PR_SET_PDEATHSIG = 1


def main() -> None:
    fd, server_pid, host_root = sys.argv[1:]
    _die_with(int(server_pid))
    faulthandler.enable()
    # A supervisor such as systemd signals all our processes at once. The server stops us in order.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link = socket.socket(fileno=int(fd))
    sending = threading.Lock()

    def send(kind: int, payload: bytes = b"") -> None:
        with sending:
            link.sendall(wire.frame(kind, payload))

    reader = NodeReader(
        XidWatch(lambda gpu: send(wire.XID, gpu.SerializeToString())),
        ProcessNames(Path(host_root)),
        on_busy=lambda: send(wire.BUSY),
    )
    with suppress(ConnectionError):
        send(wire.BUSY)  # From here on, silence means trouble.
        while link.recv(1):
            send(wire.READING, reader.read().SerializeToString())
    reader.close()
    os._exit(0)  # The library's exit handlers could wait for a thread that is stuck.


def _die_with(server_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server_pid:  # It died before the request took hold.
        os._exit(0)
