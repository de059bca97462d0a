"""Samples a GPU's temperatures and fan speed."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, with_fallback, within

FIELD_VALUES = {pynvml.NVML_FI_DEV_MEMORY_TEMP: 0}
CELSIUS_BOUNDS = (-200, 200)
MAX_FAN_PERCENT = 200  # nvml.h says that a fan's speed may exceed 100%.


def read(probe: Probe) -> None:
    thermal, handle = probe.gpu.thermal, probe.handle
    with probe.step("thermal.gpu_celsius"):
        celsius = with_fallback(
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        )
        thermal.gpu_celsius = within(celsius, *CELSIUS_BOUNDS)
    with probe.step("thermal.memory_celsius"):
        thermal.memory_celsius = probe.field_value(pynvml.NVML_FI_DEV_MEMORY_TEMP, *CELSIUS_BOUNDS)


def read_fan(probe: Probe) -> None:
    with probe.step("thermal.fan_percent"):
        percent = pynvml.nvmlDeviceGetFanSpeed(probe.handle)
        probe.gpu.thermal.fan_percent = within(percent, 0, MAX_FAN_PERCENT)
