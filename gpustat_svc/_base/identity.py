"""How a process identifies itself to the server when it asks for a lease, or cordons a GPU."""

import getpass
import os
import sys
from pathlib import Path

from gpustat_svc._base import proc
from gpustat_svc._base.text import valid_unicode
from gpustat_svc.v1.capacity_pb2 import ProcessRef

MAX_NAME_LENGTH = 100


def process_ref(pid: int) -> ProcessRef:
    """Return a reference to the process that has this PID in the caller's PID namespace."""
    return ProcessRef(pid=pid, boot_id=proc.boot_id(), pid_namespace=proc.pid_namespace())


def user_name() -> str:
    try:
        return getpass.getuser()[:MAX_NAME_LENGTH]
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def holder_name(label: str | None = None) -> str:
    """Return a name to show for a lease, such as "alice: train.py (4121)".

    The default label is this program's name, without its arguments, which may hold secrets.
    """
    name = (label or Path(sys.argv[0]).name)[:MAX_NAME_LENGTH]
    name = "python" if name in ("", "-", "-c") else name
    return valid_unicode(f"{user_name()}: {name} ({os.getpid()})")
