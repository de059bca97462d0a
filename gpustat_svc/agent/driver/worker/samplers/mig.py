"""Samples a GPU's MIG mode and MIG devices.

Their handles are looked up every time, because reconfiguring MIG invalidates them.
"""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Handle, Probe, within
from gpustat_svc.agent.driver.worker.samplers import memory

MAX_SLOTS = 64
# An empty slot gives either error, and later slots may still be filled. go-nvlib skips both too:
# https://github.com/NVIDIA/go-nvlib/blob/main/pkg/nvlib/device/device.go
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)


def read_mode(probe: Probe) -> None:
    with probe.step("mig_enabled"):
        current, _pending = pynvml.nvmlDeviceGetMigMode(probe.handle)
        probe.gpu.mig_enabled = current == pynvml.NVML_DEVICE_MIG_ENABLE


def are_devices_needed(probe: Probe) -> bool:
    """Return whether the mode may have changed, or the processes may need the devices' handles."""
    has_mig = probe.gpu.mig_enabled or bool(probe.gpu.mig_devices)
    return has_mig and not probe.due.isdisjoint(("mig_mode", "memory", "processes"))


def read_devices(probe: Probe) -> None:
    """Fill in the MIG devices, and `probe.mig_handles` for later samplers."""
    slot_count = 0
    if probe.gpu.mig_enabled:
        with probe.step("mig_devices"):
            slot_count = within(pynvml.nvmlDeviceGetMaxMigDeviceCount(probe.handle), 0, MAX_SLOTS)
    for slot in range(slot_count):
        with probe.step("mig_devices"):
            if handle := _device_in_slot(probe.handle, slot):
                probe.mig_handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
    for uuid, handle in probe.mig_handles.items():
        _read_device(probe, handle, uuid)


def _device_in_slot(parent: Handle, slot: int) -> Handle | None:
    try:
        return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
    except pynvml.NVMLError as error:
        if error.value in _EMPTY_SLOT:
            return None
        raise


def _read_device(probe: Probe, handle: Handle, uuid: str) -> None:
    device = probe.gpu.mig_devices.add(uuid=uuid)
    with probe.step("mig_devices.profile"):
        # The name is like "NVIDIA A100-SXM4-40GB MIG 1g.5gb". A profile computed from the memory
        # size can be off by one: https://github.com/NVIDIA/mig-parted/issues/31
        _model, found, profile = pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")
        if not found:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        device.profile = profile
    with probe.step("mig_devices.gpu_instance_id"):
        device.gpu_instance_id = pynvml.nvmlDeviceGetGpuInstanceId(handle)
    with probe.step("mig_devices.compute_instance_id"):
        device.compute_instance_id = pynvml.nvmlDeviceGetComputeInstanceId(handle)
    memory.read_into(device.memory, "mig_devices.memory", probe, handle)
