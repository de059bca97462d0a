"""Reading /proc, and knowing whose PIDs it shows."""

import functools
import os
from pathlib import Path

# The kernel gives the host's PID namespace this fixed inode (PROC_PID_INIT_INO).
HOST_PID_NAMESPACE = 0xEFFFFFFC


def read(path: str) -> str:
    """Raises OSError."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall().decode("utf-8-sig", errors="replace")


@functools.cache
def pid_namespace() -> int:
    """This process's, or 0 if that cannot be told."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return 0


def is_surely_the_hosts(pid: int) -> bool:
    """In a container, some drivers give the host's PIDs and some the container's."""
    return pid_namespace() == HOST_PID_NAMESPACE or not os.path.lexists(f"/proc/{pid}")
