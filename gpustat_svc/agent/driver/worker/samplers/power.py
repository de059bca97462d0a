"""Samples a GPU's power draw, power limit and energy counter."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import MAX_COUNTER, Probe, within

MAX_MILLIWATTS = 20_000_000


def read(probe: Probe) -> None:
    power, handle = probe.gpu.power, probe.handle
    with probe.step("power.draw_watts"):
        power.draw_watts = within(pynvml.nvmlDeviceGetPowerUsage(handle), 0, MAX_MILLIWATTS) / 1000
    with probe.step("power.energy_joules"):
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
        power.energy_joules = within(millijoules, 0, MAX_COUNTER) / 1000


def read_limits(probe: Probe) -> None:
    power, handle = probe.gpu.power, probe.handle
    with probe.step("power.limit_watts"):
        milliwatts = pynvml.nvmlDeviceGetEnforcedPowerLimit(handle)
        power.limit_watts = within(milliwatts, 0, MAX_MILLIWATTS) / 1000
    with probe.step("power.management_limit_watts"):
        milliwatts = pynvml.nvmlDeviceGetPowerManagementLimit(handle)
        power.management_limit_watts = within(milliwatts, 0, MAX_MILLIWATTS) / 1000
