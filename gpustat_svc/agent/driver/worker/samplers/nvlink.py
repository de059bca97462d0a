"""Samples the traffic over a GPU's NVLinks."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import MAX_COUNTER, Probe

KIB_SENT = pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX
KIB_RECEIVED = pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX
ALL_LINKS = 0xFFFFFFFF  # The scope in which NVML sums a counter over every link.
FIELD_VALUES = {KIB_SENT: ALL_LINKS, KIB_RECEIVED: ALL_LINKS}


def read(probe: Probe) -> None:
    with probe.step("nvlink"):
        sent = probe.field_value(KIB_SENT, 0, MAX_COUNTER >> 10)
        received = probe.field_value(KIB_RECEIVED, 0, MAX_COUNTER >> 10)
        probe.gpu.nvlink.sent_bytes, probe.gpu.nvlink.received_bytes = sent << 10, received << 10
