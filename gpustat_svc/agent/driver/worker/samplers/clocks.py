"""Samples a GPU's clock speeds, and the reasons why they are throttled."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import MAX_COUNTER, Probe, with_fallback, within
from gpustat_svc.model import throttling

MAX_MHZ = 100_000


def read(probe: Probe) -> None:
    clocks, handle = probe.gpu.clocks, probe.handle
    with probe.step("clocks.sm_mhz"):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
        clocks.sm_mhz = within(mhz, 0, MAX_MHZ)
    with probe.step("clocks.memory_mhz"):
        mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        clocks.memory_mhz = within(mhz, 0, MAX_MHZ)
    with probe.step("clocks.throttle_reasons"):
        mask = with_fallback(
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
        clocks.throttle_reasons.extend(throttling.names_of(within(mask, 0, MAX_COUNTER)))


def read_performance_state(probe: Probe) -> None:
    with probe.step("clocks.performance_state"):
        state = pynvml.nvmlDeviceGetPerformanceState(probe.handle)
        probe.gpu.clocks.performance_state = within(state, 0, pynvml.NVML_PSTATE_15)
