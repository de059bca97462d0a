"""How a process names itself to the server."""

import getpass
import os
import sys
from contextlib import suppress
from pathlib import Path

from gpustat_svc.v1.capacity_pb2 import ProcessRef

MAX_HOLDER_LENGTH = 100


def boot_id() -> str:
    """The same for every process of a host, containers included. Empty if there is none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def process_ref(pid: int) -> ProcessRef:
    """`pid` is as this process sees it."""
    process = ProcessRef(pid=pid, boot_id=boot_id())
    with suppress(OSError):
        process.pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
    return process


def holder_name(program: str | None = None) -> str:
    """Such as `alice: train.py (4121)`. Arguments stay out, because they may hold secrets."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    name = Path(program or sys.argv[0]).name[:MAX_HOLDER_LENGTH]
    name = "python" if name in ("", "-", "-c") else name
    return f"{user[:MAX_HOLDER_LENGTH]}: {name} ({os.getpid()})".encode(errors="replace").decode()
