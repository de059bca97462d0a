"""Finds the processes that the user's command has started, even those whose parent has exited."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from gpustat_svc._base import proc

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits.

    It can then still be found, and its GPU memory still counts within the lease.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def living(except_below: Collection[int] = ()) -> dict[int, str]:
    """Return this process's descendants by PID, with their names. Parents precede children."""
    children = defaultdict(list)
    for pid in (int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal()):
        if (stat := proc.process_stat(pid)) and not stat.has_exited and pid not in except_below:
            children[stat.parent_pid].append((pid, stat.name))
    found = list(children[os.getpid()])
    for pid, _name in found:
        found += children.pop(pid, ())
    return dict(found)
