"""The MIG devices of one GPU. Their handles die at each reconfiguration, so none is kept."""

import pynvml

from gpustat_svc.sources.worker.probe import Handle, Probe, within
from gpustat_svc.sources.worker.sensors import read_memory

MAX_SLOTS = 64
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)


def read_mig(probe: Probe, handle: Handle) -> dict[str, Handle]:
    """Fill in `mig_enabled` and `mig_devices`, and return the devices' handles by UUID."""
    gpu = probe.gpu
    slot_count = 0
    with probe("mig_enabled"):
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
        gpu.mig_enabled = current == pynvml.NVML_DEVICE_MIG_ENABLE
    if gpu.mig_enabled:
        with probe("mig_devices"):
            slot_count = within(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), 0, MAX_SLOTS)
    handles = {}
    for slot in range(slot_count):
        with probe("mig_devices"):
            if device := _in_slot(handle, slot):
                handles[pynvml.nvmlDeviceGetUUID(device)] = device
    for uuid, device in handles.items():
        _read_device(probe, device, uuid)
    return handles


def _in_slot(parent: Handle, slot: int) -> Handle | None:
    try:
        return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
    except pynvml.NVMLError as error:
        if error.value in _EMPTY_SLOT:
            return None
        raise


def _read_device(probe: Probe, handle: Handle, uuid: str) -> None:
    device = probe.gpu.mig_devices.add(uuid=uuid)
    with probe("mig_devices.profile"):
        # Such as "NVIDIA A100-SXM4-40GB MIG 1g.5gb". Working it out from sizes gives wrong names.
        _model, found, profile = pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")
        if not found:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        device.profile = profile
    with probe("mig_devices.gpu_instance_id"):
        device.gpu_instance_id = pynvml.nvmlDeviceGetGpuInstanceId(handle)
    with probe("mig_devices.compute_instance_id"):
        device.compute_instance_id = pynvml.nvmlDeviceGetComputeInstanceId(handle)
    read_memory(probe, handle, device.memory, "mig_devices.memory")
