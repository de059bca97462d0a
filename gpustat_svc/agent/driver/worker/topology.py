"""Reads how the GPUs are connected to each other and to the host's memory.

This is no sampler of one GPU, because a call for a pair would hang with either of the two. It has a
thread of its own, and runs again only when a GPU or an NVLink comes or goes, or after a failure.
"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import pynvml

from gpustat_svc._base.threads import Job, JobThread
from gpustat_svc.agent.driver.worker.probe import NVML_FAILURES, Handle, missing_reason
from gpustat_svc.model.devices import was_read
from gpustat_svc.v1 import snapshot_pb2 as pb

# How long a reading waits for a new topology. A slower one serves a later reading.
TIMEOUT_SECONDS = 0.2
RETRY_AFTER_SECONDS = 10.0
_NUMA_MASK_WORDS = 16

_KINDS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: pb.LINK_KIND_SAME_BOARD,
    pynvml.NVML_TOPOLOGY_SINGLE: pb.LINK_KIND_PCIE_SWITCH,
    pynvml.NVML_TOPOLOGY_MULTIPLE: pb.LINK_KIND_PCIE_SWITCHES,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: pb.LINK_KIND_HOST_BRIDGE,
    pynvml.NVML_TOPOLOGY_NODE: pb.LINK_KIND_NUMA_NODE,
    pynvml.NVML_TOPOLOGY_SYSTEM: pb.LINK_KIND_SYSTEM,
}


class _Device(NamedTuple):
    uuid: str
    nvlink_count: int


class TopologyReader:
    """Adds the topology to readings."""

    def __init__(self) -> None:
        self._thread = JobThread("topology")
        self._devices: list[_Device] = []
        # The result has each GPU's `topology` and `missing`, by UUID.
        self._job: Job[dict[str, pb.Gpu]] | None = None
        self._retry_at = math.inf

    def add_to(self, gpus: Sequence[pb.Gpu], handles: Sequence[Handle]) -> None:
        readable = [
            (gpu, handle) for gpu, handle in zip(gpus, handles, strict=True) if was_read(gpu)
        ]
        devices = [_Device(gpu.uuid, gpu.nvlink_up_count) for gpu, _handle in readable]
        # A GPU that drops out changes nothing between the others.
        is_due = not set(devices).issubset(self._devices) or time.monotonic() >= self._retry_at
        if is_due and (not self._job or self._job.done()):
            self._devices, self._retry_at = devices, math.inf
            self._job = self._thread.submit(lambda: self._read(devices, [h for _, h in readable]))
            self._job.wait(TIMEOUT_SECONDS)
        found = self._job.result() if self._job and self._job.done() else {}
        for gpu, _handle in readable:
            if gpu.uuid in found:
                gpu.MergeFrom(found[gpu.uuid])
            else:
                gpu.missing.add(field="topology", reason=pb.MISSING_REASON_TIMED_OUT)

    def _read(self, devices: Sequence[_Device], handles: Sequence[Handle]) -> dict[str, pb.Gpu]:
        parts = {device.uuid: pb.Gpu() for device in devices}
        for device, handle in zip(devices, handles, strict=True):
            try:
                parts[device.uuid].topology.numa_node = _numa_node(handle)
            except NVML_FAILURES as error:
                self._note_failure(parts[device.uuid], "topology.numa_node", error)
        for (a, first), (b, second) in itertools.combinations(
            zip(devices, handles, strict=True), 2
        ):
            try:
                kind = _link_kind(first, second, bool(a.nvlink_count and b.nvlink_count))
            except NVML_FAILURES as error:
                for device in (a, b):
                    self._note_failure(parts[device.uuid], "topology.links", error)
            else:
                parts[a.uuid].topology.links.add(uuid=b.uuid, kind=kind)
                parts[b.uuid].topology.links.add(uuid=a.uuid, kind=kind)
        return parts

    def _note_failure(self, part: pb.Gpu, field: str, error: Exception) -> None:
        if all(missing.field != field for missing in part.missing):
            part.missing.add(field=field, reason=missing_reason(error))
        if missing_reason(error) != pb.MISSING_REASON_UNSUPPORTED:
            self._retry_at = time.monotonic() + RETRY_AFTER_SECONDS


def _numa_node(handle: Handle) -> int:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    words = pynvml.nvmlDeviceGetMemoryAffinity(handle, _NUMA_MASK_WORDS, scope)
    mask: int = sum(word << 64 * position for position, word in enumerate(words))
    if mask.bit_count() != 1:  # The GPU is near no node, or equally near several.
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return mask.bit_length() - 1


def _link_kind(first: Handle, second: Handle, both_have_nvlinks: bool) -> pb.LinkKind.ValueType:
    if both_have_nvlinks:
        try:
            status = pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status == pynvml.NVML_P2P_STATUS_OK:
                return pb.LINK_KIND_NVLINK
        except pynvml.NVMLError as error:
            if missing_reason(error) != pb.MISSING_REASON_UNSUPPORTED:
                raise
    if (level := pynvml.nvmlDeviceGetTopologyCommonAncestor(first, second)) not in _KINDS:
        raise ValueError(f"{level} is not a topology level")
    return _KINDS[level]
