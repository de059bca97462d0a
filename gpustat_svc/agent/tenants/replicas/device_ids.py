"""Matches the device IDs that the kubelet lists to the node's GPUs and MIG devices."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.agent.tenants.replicas.kubelet import DRA_DRIVER, PodName, PodResources
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.model.resources import GPU_RESOURCE, PREFIX, SHARED, resource_names
from gpustat_svc.model.selectors import gke_names
from gpustat_svc.v1.snapshot_pb2 import Gpu

# NVIDIA's DRA driver names a MIG device like gpu-0-mig-1g10gb-19-0: the GPU's minor number, the
# profile, its ID and its first memory slice. Older releases leave out the profile. See
# https://github.com/NVIDIA/dcgm-exporter/issues/714
_DRA_PART = re.compile(rf"({DRA_DRIVER}/gpu-[0-9]+)-(?:mig-([0-9]+g[0-9a-z-]+)-[0-9]+-[0-9]+|.+)")
# An ID of these forms names one particular device, even if that is not among those listed here.
_SPECIFIC_ID = re.compile(rf"(GPU|MIG)-.+|nvidia[0-9].*|{DRA_DRIVER}/gpu-[0-9].*")


class Holdings(NamedTuple):
    """Which pods hold which devices, as far as the kubelet's IDs tell."""

    by_uuid: dict[str, Counter[PodName]]
    # Each ID that does not name exactly one device, with the UUIDs of those that it could be.
    unplaced: dict[str, set[str]]


def uuids_by_device_id(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return a map from every ID that a device plugin or DRA driver may use to a device's UUID."""
    uuids = {}
    for gpu in gpus:
        uuids[gpu.uuid] = gpu.uuid
        if gpu.HasField("minor_number"):
            uuids[f"{DRA_DRIVER}/gpu-{gpu.minor_number}"] = gpu.uuid
        for device in gpu.mig_devices:
            legacy_id = "MIG-{}/{}/{}".format(gpu.uuid, *mig_instance_ids(device))
            uuids[device.uuid] = uuids[legacy_id] = device.uuid
        uuids |= {name: device.mig_uuid or gpu.uuid for name, device in gke_names([gpu])}
    return {id_: uuid for id_, uuid in uuids.items() if uuid}


def place_holders(resources: PodResources, gpus: Sequence[Gpu], *, is_whole_node: bool) -> Holdings:
    """Return the holders of these GPUs, which must include the hidden ones."""
    uuids, holdings = uuids_by_device_id(gpus), Holdings(defaultdict(Counter), {})
    listed = resources.advertised or {}
    advertised = {uuid: listed[id_].resource for id_, uuid in uuids.items() if id_ in listed}
    for (resource, id_), pods in resources.holders.items():
        parent = (part := _DRA_PART.fullmatch(id_)) and uuids.get(part[1])
        if id_ in uuids:
            holdings.by_uuid[uuids[id_]].update(pods)
        elif part and parent:
            candidates = _parts_of(next(gpu for gpu in gpus if gpu.uuid == parent), part[2])
            if len(candidates) == 1:
                holdings.by_uuid[candidates.pop()].update(pods)
            else:
                holdings.unplaced[id_] = candidates
        elif _is_gpu_resource(resource, advertised) and (
            is_whole_node or not _SPECIFIC_ID.match(id_)
        ):
            holdings.unplaced[id_] = _devices_behind(resource, gpus, advertised)
    return holdings


def _is_gpu_resource(resource: str, advertised: Mapping[str, str]) -> bool:
    return bool(GPU_RESOURCE.fullmatch(resource)) or resource in (DRA_DRIVER, *advertised.values())


def _parts_of(gpu: Gpu, profile: str | None) -> set[str]:
    """Return the MIG devices that a DRA name with this profile could mean, or else the GPU.

    Only a privileged process could tell MIG devices with the same profile apart.
    """
    if not gpu.mig_devices:
        return {gpu.uuid}
    wanted = _letters_and_digits(profile or "")
    # A compute instance's profile, such as 1c.3g.20gb, ends in that of its GPU instance.
    return {
        device.uuid
        for device in gpu.mig_devices
        if not device.profile or _letters_and_digits(device.profile).endswith(wanted)
    }


def _devices_behind(resource: str, gpus: Sequence[Gpu], advertised: Mapping[str, str]) -> set[str]:
    """Return the devices that may back a resource, because nothing shows that they back another."""
    mig_prefix, base_name = f"{PREFIX}mig-", resource.removesuffix(SHARED)
    return {
        uuid
        for uuid, default_name in resource_names(gpus, "mixed")
        if advertised.get(uuid, resource) == resource
        and (not base_name.startswith(mig_prefix) or default_name in (base_name, mig_prefix))
    }


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, text))
