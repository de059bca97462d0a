"""A script that prints, as its last line, the GPUs that it can open. It needs only ctypes.

The line is a `Snapshot` in JSON. The script fails instead if NVML cannot be read.
"""

import ctypes
import json
import os
from contextlib import suppress
from typing import Any

# These are from nvml.h: https://docs.nvidia.com/deploy/nvml-api/
NVML_ERROR_NO_PERMISSION = 4
TEXT_BYTES = 96
PCI_INFO_BYTES, BUS_ID_OFFSET = 68, 36
MAX_DEVICES = 1024


class NvmlError(Exception):
    """A call of NVML has failed. The argument is its status, or None if the driver lacks it."""


class Nvml:
    """The driver's library, with a method for each kind of result."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")

    def call(self, name: str, *arguments: object) -> None:
        if not (function := getattr(self._library, f"nvml{name}", None)):
            raise NvmlError(None)
        if status := function(*arguments):
            raise NvmlError(status)

    def number(self, name: str, *arguments: object) -> int:
        self.call(name, *arguments, ctypes.byref(result := ctypes.c_uint()))
        return result.value

    def handle(self, name: str, *arguments: object) -> ctypes.c_void_p:
        self.call(name, *arguments, ctypes.byref(result := ctypes.c_void_p()))
        return result

    def text(self, name: str, *arguments: object) -> str:
        self.call(name, *arguments, result := ctypes.create_string_buffer(TEXT_BYTES), TEXT_BYTES)
        return result.value.decode(errors="replace")


def read_node(nvml: Nvml) -> dict[str, Any]:
    try:
        nvml.call("InitWithFlags", 0)
        count = nvml.number("DeviceGetCount_v2")
    except NvmlError as error:
        if error.args[0] == NVML_ERROR_NO_PERMISSION:
            return {}
        raise
    node: dict[str, Any] = {"gpus": []}
    with suppress(NvmlError):
        node["driver_version"] = nvml.text("SystemGetDriverVersion")
    for index in range(min(count, MAX_DEVICES)):
        try:
            gpu = read_gpu(nvml, nvml.handle("DeviceGetHandleByIndex_v2", index))
        except NvmlError as error:
            # NVML counts the GPUs that this process may not open, but CUDA gives them no index.
            if error.args[0] == NVML_ERROR_NO_PERMISSION:
                continue
            gpu = {}
        node["gpus"].append(gpu | {"index": len(node["gpus"])})
    return node


def read_gpu(nvml: Nvml, handle: ctypes.c_void_p) -> dict[str, Any]:
    gpu: dict[str, Any] = {"uuid": nvml.text("DeviceGetUUID", handle)}
    with suppress(NvmlError):
        gpu["name"] = nvml.text("DeviceGetName", handle)
    with suppress(NvmlError):
        nvml.call("DeviceGetPciInfo_v3", handle, pci := ctypes.create_string_buffer(PCI_INFO_BYTES))
        gpu["pci_bus_id"] = pci.raw[BUS_ID_OFFSET:].partition(b"\0")[0].decode(errors="replace")
    with suppress(NvmlError):
        current, pending = ctypes.c_uint(), ctypes.c_uint()
        nvml.call("DeviceGetMigMode", handle, ctypes.byref(current), ctypes.byref(pending))
        gpu["mig_enabled"] = bool(current.value)
        if current.value:
            gpu["mig_devices"] = read_mig_devices(nvml, handle)
    return gpu


def read_mig_devices(nvml: Nvml, parent: ctypes.c_void_p) -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = []
    for slot in range(min(nvml.number("DeviceGetMaxMigDeviceCount", parent), MAX_DEVICES)):
        with suppress(NvmlError):  # A slot may be empty, or belong to another job.
            handle = nvml.handle("DeviceGetMigDeviceHandleByIndex", parent, slot)
            devices.append({"uuid": nvml.text("DeviceGetUUID", handle)})
            devices[-1]["gpu_instance_id"] = nvml.number("DeviceGetGpuInstanceId", handle)
            devices[-1]["compute_instance_id"] = nvml.number("DeviceGetComputeInstanceId", handle)
    return devices


if __name__ == "__main__":
    print(f"\n{json.dumps(read_node(Nvml()))}", flush=True)  # NVML may have printed before this.
    os._exit(0)  # A normal exit runs NVML's exit handlers, which can hang.
