"""Samples a GPU's load, power, temperatures and clocks."""

import ctypes
from collections.abc import Callable

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    MAX_COUNTER,
    FieldValue,
    Handle,
    Probe,
    call_nvml,
    plain,
    sampler,
    within,
)
from gpustat_svc.model.throttling import names_of

MAX_MILLIWATTS = 20_000_000
MAX_MHZ = 100_000
MAX_CELSIUS = 200
MAX_FAN_PERCENT = 200  # nvml.h says that a fan's speed may exceed 100%.
_MEMORY_TEMPERATURE = FieldValue(pynvml.NVML_FI_DEV_MEMORY_TEMP, 0, -MAX_CELSIUS, MAX_CELSIUS)
_Temperature = plain(pynvml.c_nvmlTemperature_v1_t)


@sampler
def utilization(probe: Probe) -> None:
    gpu_field, memory_field = "utilization.gpu_percent", "utilization.memory_percent"
    if rates := probe.call(gpu_field, lambda: pynvml.nvmlDeviceGetUtilizationRates(probe.handle)):
        probe.read(gpu_field, lambda: within(rates.gpu, 0, 100))
        probe.read(memory_field, lambda: within(rates.memory, 0, 100))
    else:
        probe.missing[memory_field] = probe.missing[gpu_field]


@sampler
def video(probe: Probe) -> None:
    encoder, decoder = (
        pynvml.nvmlDeviceGetEncoderUtilization,
        pynvml.nvmlDeviceGetDecoderUtilization,
    )
    probe.read("utilization.encoder_percent", lambda: within(encoder(probe.handle)[0], 0, 100))
    probe.read("utilization.decoder_percent", lambda: within(decoder(probe.handle)[0], 0, 100))


@sampler
def power(probe: Probe) -> None:
    _read_watts(probe, "power.draw_watts", pynvml.nvmlDeviceGetPowerUsage)


@sampler
def power_limits(probe: Probe) -> None:
    _read_watts(probe, "power.limit_watts", pynvml.nvmlDeviceGetEnforcedPowerLimit)
    _read_watts(probe, "power.management_limit_watts", pynvml.nvmlDeviceGetPowerManagementLimit)


def _read_watts(probe: Probe, field: str, milliwatts: Callable[[Handle], int]) -> None:
    probe.read(field, lambda: within(milliwatts(probe.handle), 0, MAX_MILLIWATTS) / 1000)


@sampler
def energy(probe: Probe) -> None:
    millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption
    probe.read(
        "power.energy_joules", lambda: within(millijoules(probe.handle), 0, MAX_COUNTER) / 1000
    )


@sampler
def thermal(probe: Probe) -> None:
    probe.read(
        "thermal.gpu_celsius", lambda: within(_celsius(probe.handle), -MAX_CELSIUS, MAX_CELSIUS)
    )
    probe.read_field_values({"thermal.memory_celsius": _MEMORY_TEMPERATURE})


def _celsius(gpu: Handle) -> int:
    found = _Temperature(pynvml.nvmlTemperature_v1, pynvml.NVML_TEMPERATURE_GPU)
    try:
        call_nvml("nvmlDeviceGetTemperatureV", gpu, ctypes.byref(found))
    except pynvml.NVMLError:  # The driver may predate this call.
        return int(pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU))
    return int(found.temperature)


@sampler
def fan(probe: Probe) -> None:
    percent = pynvml.nvmlDeviceGetFanSpeed
    probe.read("thermal.fan_percent", lambda: within(percent(probe.handle), 0, MAX_FAN_PERCENT))


@sampler
def clocks(probe: Probe) -> None:
    gpu, mhz = probe.handle, pynvml.nvmlDeviceGetClockInfo
    probe.read("clocks.sm_mhz", lambda: within(mhz(gpu, pynvml.NVML_CLOCK_SM), 0, MAX_MHZ))
    probe.read("clocks.memory_mhz", lambda: within(mhz(gpu, pynvml.NVML_CLOCK_MEM), 0, MAX_MHZ))
    probe.read(
        "clocks.throttle_reasons", lambda: names_of(within(_throttling(gpu), 0, MAX_COUNTER))
    )


def _throttling(gpu: Handle) -> int:
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
    except pynvml.NVMLError:  # The driver may predate this call.
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))


@sampler
def performance_state(probe: Probe) -> None:
    state, slowest = pynvml.nvmlDeviceGetPerformanceState, pynvml.NVML_PSTATE_15
    probe.read("clocks.performance_state", lambda: within(state(probe.handle), 0, slowest))
