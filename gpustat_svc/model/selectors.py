"""Matches the names of GPUs and MIG devices, as given in filters and CUDA_VISIBLE_DEVICES.

Each `by_*` function returns the devices that match, or None if the text is not of its form.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpustat_svc.model.devices import mig_instance_ids, mig_query_failed
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_FAILED, Gpu

_INDEX = re.compile(r"[0-9]{1,9}")
_UUID_PREFIX = re.compile(r"(GPU|MIG)-.+", re.IGNORECASE | re.ASCII)
# A Jetson's UUID has no GPU- in front.
BARE_UUID_PREFIX = re.compile(r"[0-9a-f]{8}-", re.IGNORECASE)
# How drivers before R470 named a MIG device: its parent, GPU instance and compute instance.
_MIG_PATH = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})", re.IGNORECASE | re.ASCII)
_PCI_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.0)?", re.IGNORECASE)

# NVIDIA's device plugin names a replica like GPU-…::7, GKE's like nvidia0/vgpu3, and HAMi's like
# GPU-…-3: https://github.com/Project-HAMi/HAMi/issues/1741
_REPLICA = re.compile(r"(.+)(?:::|/vgpu|(?<=-[0-9a-f]{4}-[0-9a-f]{12})-)[0-9]{1,9}")
_GKE_NAME = re.compile(r"nvidia[0-9]{1,9}(/gi[0-9]{1,9})?")


class DeviceRef(NamedTuple):
    """A whole GPU, or one MIG device of it."""

    gpu_index: int
    mig_uuid: str = ""


def by_index_or_uuid(text: str, gpus: Sequence[Gpu]) -> list[DeviceRef] | None:
    """Match an index, a UUID, or a prefix of a UUID."""
    if _INDEX.fullmatch(text):
        return [DeviceRef(gpu.index) for gpu in gpus if gpu.index == int(text)]
    prefix = text.lower()
    found = [DeviceRef(gpu.index) for gpu in gpus if gpu.uuid.lower().startswith(prefix)]
    if not _UUID_PREFIX.fullmatch(text):
        return found if found and BARE_UUID_PREFIX.match(text) else None
    path = _MIG_PATH.fullmatch(text)
    for gpu in gpus:
        for device in gpu.mig_devices:
            at_path = (
                path
                and gpu.uuid.lower().startswith(path[1].lower())
                and mig_instance_ids(device) == (int(path[2]), int(path[3]))
            )
            if at_path or (not path and device.uuid.lower().startswith(prefix)):
                found.append(DeviceRef(gpu.index, device.uuid))
    return found


def by_pci_bus_id(text: str, gpus: Sequence[Gpu]) -> list[DeviceRef] | None:
    """Match a PCI bus ID. NVML pads the domain to eight digits, and lspci to four or not at all."""
    if not (wanted := _PCI_BUS_ID.fullmatch(text)):
        return None
    found = []
    for gpu in gpus:
        own = _PCI_BUS_ID.fullmatch(gpu.pci_bus_id)
        if not own or own[2].lower() != wanted[2].lower():
            continue
        if wanted[1] is None or int(wanted[1], 16) == int(own[1] or "0", 16):
            found.append(DeviceRef(gpu.index))
    return found


def by_gke_name(text: str, gpus: Sequence[Gpu]) -> list[DeviceRef] | None:
    if not _GKE_NAME.fullmatch(text):
        return None
    return [device for name, device in gke_names(gpus) if name == text]


def gke_names(gpus: Sequence[Gpu]) -> Iterator[tuple[str, DeviceRef]]:
    """Yield GKE's name of each device, such as nvidia0 or nvidia0/gi3. 0 is the minor number."""
    for gpu in gpus:
        if gpu.HasField("minor_number"):
            name = f"nvidia{gpu.minor_number}"
            yield name, DeviceRef(gpu.index)
            for device in gpu.mig_devices:
                yield f"{name}/gi{mig_instance_ids(device)[0]}", DeviceRef(gpu.index, device.uuid)


def without_replica(text: str) -> str:
    """Return the device's name from a replica ID, or the text itself if it is none."""
    return match[1] if (match := _REPLICA.fullmatch(text)) else text


def restrict(gpus: Iterable[Gpu], devices: Collection[DeviceRef]) -> list[Gpu]:
    """Return the GPUs among `devices`. If only MIG devices of a GPU are, it keeps just those."""
    kept = []
    for gpu in gpus:
        if DeviceRef(gpu.index) in devices:
            kept.append(gpu)
        elif uuids := {d.uuid for d in gpu.mig_devices if DeviceRef(gpu.index, d.uuid) in devices}:
            kept.append(with_mig_devices(gpu, uuids))
    return kept


def with_mig_devices(gpu: Gpu, mig_uuids: Collection[str]) -> Gpu:
    """Return a copy of the GPU with only these MIG devices and their processes."""
    part = copy.copy(gpu)
    del part.mig_devices[:], part.processes[:]
    part.mig_devices.extend(device for device in gpu.mig_devices if device.uuid in mig_uuids)
    part.processes.extend(process for process in gpu.processes if process.mig_uuid in mig_uuids)
    if mig_query_failed(gpu) and all(missing.field != "processes" for missing in gpu.missing):
        # Without the MIG query, no process could be assigned to a MIG device.
        part.missing.add(field="processes", reason=MISSING_REASON_FAILED)
    return part
