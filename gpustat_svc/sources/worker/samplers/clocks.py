"""Samples a GPU's clock speeds, and the reasons why they are throttled."""

import pynvml

from gpustat_svc.sources.worker.probe import MAX_COUNTER, Probe, with_fallback, within

MAX_MHZ = 100_000

# nvidia-smi's names for the bits of nvmlClocksEventReasons, lowest first.
_THROTTLE_REASONS = (
    "gpu_idle",
    "applications_clocks_setting",
    "sw_power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
    "display_clocks_setting",
    "board_limit",
    "reliability",
)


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
        for bit in range(within(mask, 0, MAX_COUNTER).bit_length()):
            if mask >> bit & 1:
                is_named = bit < len(_THROTTLE_REASONS)
                clocks.throttle_reasons.append(
                    _THROTTLE_REASONS[bit] if is_named else hex(1 << bit)
                )
