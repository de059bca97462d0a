"""Finds the processes that the user's command has started, even those whose parent has exited."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpustat_svc.common import proc

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits.

    It can then still be found, and its GPU memory still counts within the lease.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def living(except_below: Collection[int] = ()) -> dict[int, str]:
    """Return this process's descendants by PID, with their names. Parents precede children."""
    children = defaultdict(list)
    for path in Path("/proc").iterdir():
        with suppress(OSError, ValueError):
            # The name is in parentheses, and may contain anything.
            head, _, tail = proc.read(f"/proc/{int(path.name)}/stat").rpartition(")")
            state, parent, *_rest = tail.split()
            if state != "Z" and int(path.name) not in except_below:
                children[int(parent)].append((int(path.name), head.partition("(")[2]))
    found = list(children[os.getpid()])
    for pid, _name in found:
        found += children.pop(pid, ())
    return dict(found)
