"""Samples the memory of a GPU, and the MIG devices that it is divided into."""

import ctypes
import functools
from typing import Any, NamedTuple

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    MAX_BYTES,
    Handle,
    Probe,
    call_nvml,
    plain,
    sampler,
    unsupported,
    within,
)

MAX_SLOTS = 64
MAX_INSTANCE_ID = (1 << 31) - 1
# An empty slot gives either error, and later slots may still be filled. go-nvlib skips both too:
# https://github.com/NVIDIA/go-nvlib/blob/main/pkg/nvlib/device/device.go
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_MemoryV2 = plain(pynvml.c_nvmlMemory_v2_t)


class MigHandle(NamedTuple):
    """A MIG device as it was last sampled."""

    handle: Handle
    fields: dict[str, Any]  # Those of its `MigDevice` message.


@sampler
def memory(probe: Probe) -> None:
    if found := _read_memory(probe, "memory", probe.handle):
        probe.values["memory"] = found
    probe.kept["memory"] = (probe.values, probe.missing)


@sampler
def mig_mode(probe: Probe) -> None:
    enabled = pynvml.NVML_DEVICE_MIG_ENABLE
    probe.read("mig_enabled", lambda: pynvml.nvmlDeviceGetMigMode(probe.handle)[0] == enabled)
    is_unsupported = "UNSUPPORTED" in probe.missing.values()
    probe.kept["MIG is on"] = False if is_unsupported else probe.values.get("mig_enabled")


@sampler
def mig_devices(probe: Probe) -> bool:
    """Sample the MIG devices. Reconfiguring MIG invalidates their handles, so those are new too."""
    devices: list[MigHandle] = []
    probe.kept["MIG handles"], probe.kept["mig_devices"] = devices, (probe.values, probe.missing)
    # Where the mode is unknown, the slots are tried, so that a MIG parent is not taken for whole.
    if probe.kept.get("MIG is on") is False:
        return True  # This sampler follows `mig_mode`, so it runs again when that changes.
    slot_count = probe.call(
        "mig_devices",
        lambda: within(pynvml.nvmlDeviceGetMaxMigDeviceCount(probe.handle), 0, MAX_SLOTS),
        optional=True,
    )
    for slot in range(slot_count or 0):
        if found := probe.call("mig_devices", functools.partial(_in_slot, probe.handle, slot)):
            devices.append(_read_device(probe, *found))
    if devices:
        probe.values["mig_devices"] = [device.fields for device in devices]
    return False


def raise_used_memory(probe: Probe) -> None:
    """Correct the last sample of a GPU's or its MIG devices' memory, if more is used now.

    A process may allocate between that sample and the listing of processes. Its new memory would
    then hide the same amount that belongs to a process which the driver does not list, and the
    device would look too empty.
    """
    name = "mig_devices" if probe.kept.get("MIG handles") else "memory"
    values, missing = probe.kept.get(name, ({}, {}))
    has_grown = False
    for handle, fields in probe.kept.get("MIG handles") or [(probe.handle, values)]:
        if earlier := fields.get("memory"):
            later = probe.call("", functools.partial(memory_of, handle))
            if later and later["used_bytes"] > earlier["used_bytes"]:
                fields["memory"], has_grown = later, True
    if has_grown:
        probe.node.add_sample(probe, name, probe.call_began_at, (values, missing, False))


def _read_memory(probe: Probe, field: str, handle: Handle) -> dict[str, int] | None:
    found = probe.call(field, lambda: memory_of(handle))
    if found and "reserved_bytes" not in found:
        probe.missing[f"{field}.reserved_bytes"] = "UNSUPPORTED"
    return found


def memory_of(handle: Handle) -> dict[str, int]:
    """Return a device's memory figures.

    Version 1 of the call counts the driver's reserve as used, which makes an idle GPU look busy
    (https://github.com/wookayin/gpustat/issues/141). It is the fallback because version 2 is absent
    before R510, and can fail on WSL (https://github.com/XuehaiPan/nvitop/issues/30).
    """
    info = _MemoryV2(pynvml.nvmlMemory_v2)
    try:
        call_nvml("nvmlDeviceGetMemoryInfo_v2", handle, ctypes.byref(info))
        reserve = {"reserved_bytes": within(info.reserved, 0, info.total)}
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        info, reserve = pynvml.nvmlDeviceGetMemoryInfo(handle), {}
    total = within(info.total, 1, MAX_BYTES)
    used, free = within(info.used, 0, total), within(info.free, 0, total)
    return {"total_bytes": total, "used_bytes": used, "free_bytes": free, **reserve}


def _in_slot(parent: Handle, slot: int) -> tuple[Handle, str] | None:
    """Return the handle and UUID of the MIG device in a slot, or None if that is empty."""
    try:
        handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
    except pynvml.NVMLError as error:
        if error.value in _EMPTY_SLOT:
            return None
        raise
    return handle, pynvml.nvmlDeviceGetUUID(handle)


def _read_device(probe: Probe, handle: Handle, uuid: str) -> MigHandle:
    queries = {
        "profile": lambda: _profile(handle),
        "gpu_instance_id": lambda: within(
            pynvml.nvmlDeviceGetGpuInstanceId(handle), 0, MAX_INSTANCE_ID
        ),
        "compute_instance_id": lambda: within(
            pynvml.nvmlDeviceGetComputeInstanceId(handle), 0, MAX_INSTANCE_ID
        ),
    }
    fields = {name: probe.call(f"mig_devices.{name}", query) for name, query in queries.items()}
    memory = _read_memory(probe, "mig_devices.memory", handle)
    return MigHandle(handle, {"uuid": uuid, **fields, "memory": memory})


def _profile(handle: Handle) -> str:
    # The name is like "NVIDIA A100-SXM4-40GB MIG 1g.5gb". A profile computed from the memory size
    # can be off by one: https://github.com/NVIDIA/mig-parted/issues/31
    _model, found, profile = pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")
    if not found:
        raise unsupported()
    return str(profile)
