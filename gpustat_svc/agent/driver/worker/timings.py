"""Times each NVML call of some full readings, and prints the results as JSON."""

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pynvml

from gpustat_svc.agent.driver import schedule
from gpustat_svc.agent.driver.worker.events import EventListener
from gpustat_svc.agent.driver.worker.node_reader import NodeReader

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
    # GPUs are read one at a time, so that no call's time includes a wait for another of ours.
    events = EventListener(lambda _kind, _payload: None)
    reader = NodeReader(events, lambda: None, sequential_seconds=1.0)
    library = _TimedLibrary(None)
    try:
        pynvml._LoadNvmlLibrary()
        pynvml.nvmlLib = library = _TimedLibrary(pynvml.nvmlLib)
    except pynvml.NVMLError:
        pass  # The reading below gives the cause.
    for _ in range(READING_COUNT):
        if (error := reader.read(schedule.ALL).error).code:
            break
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
    print("\n" + json.dumps({"calls": calls, "error": error.message}), flush=True)
    reader.close()
    os._exit(0)
