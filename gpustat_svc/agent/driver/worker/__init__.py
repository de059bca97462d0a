"""The child process that calls NVML. It only runs jobs, and the server makes every decision."""

import sys
from types import ModuleType


def _find_library(name: str) -> str | None:
    sys.modules.pop("ctypes.util", None)
    from ctypes.util import find_library

    return find_library(name)


# pynvml imports ctypes.util for a function that it never calls, and that module brings subprocess,
# shutil and tempfile with it. This stand-in loads them only if the function is called after all.
if "ctypes.util" not in sys.modules:
    sys.modules["ctypes.util"] = ModuleType("ctypes.util")
    vars(sys.modules["ctypes.util"])["find_library"] = _find_library
