"""Samples the state of a GPU's PCIe link."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, within


def read(probe: Probe) -> None:
    pcie, handle = probe.gpu.pcie, probe.handle
    with probe.step("pcie.generation"):
        pcie.generation = within(pynvml.nvmlDeviceGetCurrPcieLinkGeneration(handle), 1, 16)
    with probe.step("pcie.lane_count"):
        pcie.lane_count = within(pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle), 1, 64)
