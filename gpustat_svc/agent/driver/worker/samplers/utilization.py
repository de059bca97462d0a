"""Samples how busy a GPU, its memory bus and its video engines are."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe, within


def read(probe: Probe) -> None:
    utilization, handle, rates = probe.gpu.utilization, probe.handle, None
    with probe.step("utilization.gpu_percent"):
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
        utilization.gpu_percent = within(rates.gpu, 0, 100)
    if rates is None:
        # The step has caught the call's error. That call gives both percentages.
        probe.add_missing("utilization.memory_percent", probe.gpu.missing[-1].reason)
    else:
        with probe.step("utilization.memory_percent"):
            utilization.memory_percent = within(rates.memory, 0, 100)


def read_video(probe: Probe) -> None:
    utilization, handle = probe.gpu.utilization, probe.handle
    with probe.step("utilization.encoder_percent"):
        percent, _period = pynvml.nvmlDeviceGetEncoderUtilization(handle)
        utilization.encoder_percent = within(percent, 0, 100)
    with probe.step("utilization.decoder_percent"):
        percent, _period = pynvml.nvmlDeviceGetDecoderUtilization(handle)
        utilization.decoder_percent = within(percent, 0, 100)
