"""Times each NVML call of some full readings, and prints the results as JSON.

The arguments are the names of samplers to leave out.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from gpustat_svc.agent.driver import table, wire
from gpustat_svc.agent.driver.worker.runner import Runner

# Together, the readings take long enough for GPM to be sampled twice.
READING_COUNT, PAUSE_SECONDS = 10, 0.15


class _TimedLibrary:
    """Stands in for the loaded library, and notes the duration and status of each call."""

    def __init__(self, library: Any) -> None:
        self.calls: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self._library, name)
        if name.startswith(("nvmlEventSetWait", "nvmlErrorString")):
            return function  # type: ignore[no-any-return]

        def call(*arguments: object) -> int:
            began = time.perf_counter()
            status: int = function(*arguments)
            self.calls[name].append((time.perf_counter() - began, status))
            return status

        return call


def main() -> None:
    runner, library = Runner(lambda *_message: None), _TimedLibrary(None)
    with suppress(pynvml.NVMLError):  # The first job below gives the cause.
        pynvml._LoadNvmlLibrary()
        pynvml.nvmlLib = library = _TimedLibrary(pynvml.nvmlLib)
    driver = runner.probes[wire.DRIVER]
    for number in range(READING_COUNT):
        runner.run(0, [("driver", wire.DRIVER)])
        if not (indices := range(driver.values.get("gpu_count", 0))):
            break
        for name in (name for name in table.SAMPLERS if name in table.ALL - set(sys.argv[1:])):
            for index in indices:
                runner.run(0, [(name, index)])
        if not number and "topology" not in sys.argv[1:]:
            runner.run(0, [("topology", wire.TOPOLOGY, *indices)])
        time.sleep(PAUSE_SECONDS)
    calls = [
        {
            "function": name,
            "count": len(results),
            "error_count": sum(status != pynvml.NVML_SUCCESS for _seconds, status in results),
            "median_seconds": statistics.median(seconds for seconds, _status in results),
            "max_seconds": max(results)[0],
        }
        for name, results in list(library.calls.items())
    ]
    # NVML may have printed something too, so this starts a line of its own.
    print("\n" + json.dumps({"calls": calls, "driver": driver.values}), flush=True)
    runner.close()
    os._exit(0)
