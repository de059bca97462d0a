"""Runs the server's jobs, one at a time."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from types import FunctionType
from typing import Any

from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.worker import samplers
from gpustat_svc.agent.driver.worker.events import EventListener
from gpustat_svc.agent.driver.worker.probe import SAMPLERS, Probe


class Runner:
    """The GPUs' probes, and the samples that are not reported yet.

    One thread runs all jobs. Only when that is held up in a call does a second take the next
    request, and it leaves the GPU of that call alone.
    """

    def __init__(self, send: Callable[..., None], host_root: str = "/") -> None:
        self.host_root = host_root
        self.events = EventListener(send)
        self.probes = {index: Probe(index, self) for index in (wire.DRIVER, wire.TOPOLOGY)}
        self._send = send
        self._lock = threading.Lock()
        self._samples: list[tuple[Any, ...]] = []
        self._latest_request = self._ended_request = 0

    def run(self, number: int, jobs: Sequence[wire.Job], seconds: float = math.inf) -> None:
        """Run a request's jobs until its time is over, or a newer request comes."""
        ends_at = monotonic() + seconds
        with self._lock:
            self._latest_request = max(self._latest_request, number)
        for wanted, index, *arguments in jobs:
            with self._lock:
                if (began := monotonic()) > ends_at or number != self._latest_request:
                    break
                probe = self.probes.get(index)
                if not probe or probe.running:
                    continue
                # If the job were only skipped, the server could ask for it again without end.
                name = wanted if probe.handle or index < 0 else "handle"
                probe.running, probe.call_began_at = name, began
            probe.values, probe.missing = {}, {}
            is_final = _traceable(name, index)(SAMPLERS[name], probe, arguments)
            self.add_sample(probe, name, began, (probe.values, probe.missing, bool(is_final)))
        self.events.start()  # This comes last, because a wait may miss a GPU that is added later.

    def report(self, number: int) -> None:
        """Tell the server that a request has ended, with the new samples and the running jobs."""
        with self._lock:
            self._ended_request = max(self._ended_request, number)
            calls = [
                (p.running, p.index, p.call_began_at) for p in self.probes.values() if p.running
            ]
            samples, self._samples = self._samples, []
            self._send(wire.REPORT, self._ended_request, samples, calls)

    def add_sample(self, probe: Probe, name: str, began: float, result: tuple[Any, ...]) -> None:
        """Keep a sample for the next report. It ends the job, if it is that of the running one."""
        with self._lock:
            if self.probes.get(probe.index) is probe:  # Otherwise the indices have shifted.
                self._samples.append((name, probe.index, began, monotonic() - began, *result))
            if probe.running == name:
                probe.running = ""

    def set_gpu_count(self, count: int) -> None:
        """Start all GPUs afresh if their number has changed, because their indices may have."""
        old = [probe for probe in self.probes.values() if probe.index >= 0]
        if len(old) != count:
            kept = {index: probe for index, probe in self.probes.items() if index < 0}
            self.probes = kept | {index: Probe(index, self) for index in range(count)}
            for probe in old:
                samplers.activity.release(probe)

    def close(self) -> None:
        """Cancel all jobs, and let go of the driver."""
        with self._lock:
            self._latest_request += 1
        self.set_gpu_count(0)
        samplers.identity.shut_down(self.probes[wire.DRIVER])


@functools.cache
def _traceable(name: str, index: int) -> Callable[..., Any]:
    """Return `_call` under a name that tells the server, in a stack trace, which job crashed."""
    return FunctionType(_call.__code__.replace(co_name=f"{name} on GPU {index}"), {})


def _call(function: Callable[..., Any], probe: Probe, arguments: list[int]) -> Any:
    return function(probe, *arguments)
