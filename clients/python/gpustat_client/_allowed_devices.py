"""Finds which of a server's devices this process may use, for `acquire` and `gpustat-svc run`.

The caller's indices can differ from the server's: under Slurm or in a container, GPU 0 is the first
that the caller can open. So NVML is read from here, and the server's indices are only a fallback.

A GPU that cannot be read here has no UUID, but may be one that the server finds faulty. That is
assumed only for a caller that has the whole node, or that will check again after the grant.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from grpc import StatusCode

from gpustat_client._errors import GpuStatsError, NeverFitsError, UnavailableError
from gpustat_client._local_gpus import list_local_gpus
from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import quoted, short_list
from gpustat_svc.model.devices import is_usable
from gpustat_svc.model.visibility import VARIABLE, Visibility
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

if TYPE_CHECKING:
    from gpustat_client._async_client import AsyncClient
    from gpustat_client._client import Client

_FIELDS = ("name", "mig_devices", "health.state", "health.conditions")


class Views(NamedTuple):
    """What the server and the local driver show of the GPUs."""

    devices: Sequence[str]  # The caller's selectors.
    offered: Snapshot  # The server's GPUs that those select.
    served: Snapshot  # All of the server's GPUs.
    local: Snapshot | None
    config: GetConfigResponse

    @property
    def has_unreadable(self) -> bool:
        return bool(self.local and not all(gpu.uuid for gpu in self.local.gpus))


def read_views(devices: Sequence[str], client: "Client", config: GetConfigResponse) -> Views:
    """Return the views, or raise UnavailableError if the server or its driver is unavailable."""
    offered = client.snapshot(devices=devices, fields=_FIELDS)  # This fails during an outage.
    local = None if config.server.simulated else list_local_gpus()
    served = client.snapshot(fields=_FIELDS, max_age=_max_age(local, config))
    return Views(devices, offered, served, local, config)


def narrow_selectors(devices: Sequence[str], client: "Client", count: int = 1) -> Sequence[str]:
    """Return what `narrow` does for the views as they are now."""
    return narrow(read_views(devices, client, client.config()), count)


async def narrow_selectors_async(
    devices: Sequence[str], client: "AsyncClient", count: int = 1
) -> Sequence[str]:
    """Do what `narrow_selectors` does, without blocking the event loop."""
    config = await client.config()
    offered = await client.snapshot(devices=devices, fields=_FIELDS)
    local = None if config.server.simulated else await asyncio.to_thread(list_local_gpus)
    served = await client.snapshot(fields=_FIELDS, max_age=_max_age(local, config))
    return narrow(Views(devices, offered, served, local, config), count)


def narrow(views: Views, count: int, *, will_check: bool = False) -> Sequence[str]:
    """Return selectors for those of the offered devices that this process may use. Empty means all.

    `count` is how many it needs. With `will_check`, the selectors include each faulty GPU that may
    be its own, so if `views.has_unreadable`, the caller must narrow the granted devices again.

    Raises:
        UnavailableError: Too few are known to be allowed, while a GPU cannot be read here.
        NeverFitsError: None of the devices is allowed.
        GpuStatsError: NVML is needed to find the GPUs of a job or container, and cannot be read.
    """
    devices, offered, served, local, config = views
    value, total = os.environ.get(VARIABLE), config.gpu_filtering.total_system_gpus
    if value is None and (config.server.simulated or _is_elsewhere(served, local, config)):
        return devices
    if local is None:
        if not config.server.simulated:
            _refuse_to_guess(value)
        if value is None:
            return devices
        local = _with_server_indices(served, total)
    known = [gpu.uuid for gpu in local.gpus if gpu.uuid]
    faulty = [gpu for gpu in served.gpus if gpu.uuid not in known and not is_usable(gpu)]
    has_node = not _allocation() and len(local.gpus) == len(known) + len(faulty) == total
    usable = set(_uuids(_visible(local, faulty if has_node else ())))
    if will_check and not has_node:
        for first in range(len(faulty)):
            usable.update(_uuids(_visible(local, faulty[first:])))
    allowed = [uuid for uuid in _uuids(offered.gpus) if uuid in usable]
    if len(allowed) < count and views.has_unreadable and _may_be_unreadable(offered, local, value):
        codes = short_list(each.code for gpu in faulty for each in gpu.health.conditions)
        message = (
            f"A GPU that this process may need cannot be read here ({codes or 'NVML failed'})."
        )
        raise UnavailableError(message, StatusCode.UNAVAILABLE, Code.NO_GPU_READABLE.value)
    if not allowed:
        limit = "the driver" if value is None else f"{VARIABLE}={quoted(value)}"
        which = "asked for" if devices else "served by this server"
        message = f"None of the GPUs that {limit} allows here is {which}."
        raise NeverFitsError(message, StatusCode.FAILED_PRECONDITION, Code.NEVER_FITS.value)
    # If nothing limits the caller, the selectors stay as given, and so match later devices too.
    is_limited = value is not None or _allocation() or allowed != _uuids(offered.gpus)
    return allowed if is_limited else devices


def _max_age(local: Snapshot | None, config: GetConfigResponse) -> float | None:
    """Return 0 unless all was read here, because a fault that has just begun may be why."""
    is_read = local and local.gpus and all(gpu.uuid for gpu in local.gpus)
    return None if config.server.simulated or is_read else 0


def _visible(local: Snapshot, stand_ins: Iterable[Gpu] = ()) -> list[Gpu]:
    """Return the GPUs that the variable allows, if the unreadable ones are these, in this order."""
    gpus, remaining = [], iter(stand_ins)
    for gpu in local.gpus:
        named = gpu if gpu.uuid else next(remaining, gpu)
        gpus.append(Gpu(index=gpu.index, uuid=named.uuid, mig_devices=named.mig_devices))
    return Visibility(os.environ, "cuda").apply(gpus, local.driver_version)


def _may_be_unreadable(offered: Snapshot, local: Snapshot, value: str | None) -> bool:
    """Return whether an unreadable GPU could be an offered one that the variable allows."""
    known = {gpu.uuid for gpu in local.gpus if gpu.uuid}
    has_uuids = (value or "").lstrip().startswith(("GPU-", "MIG-"))
    is_allowed = has_uuids or not all(gpu.uuid for gpu in _visible(local))
    return is_allowed and any(gpu.uuid not in known for gpu in offered.gpus)


def _is_elsewhere(served: Snapshot, local: Snapshot | None, config: GetConfigResponse) -> bool:
    """Return whether the server is on another host."""
    if config.server.boot_id and config.server.boot_id == proc.boot_id():
        return False
    # A sandbox with its own kernel has its own boot ID, but its GPUs are among its host's.
    here = {gpu.uuid for gpu in local.gpus if gpu.uuid} if local else set()
    return here.isdisjoint(gpu.uuid for gpu in served.gpus)


def _allocation() -> str:
    """Return the words for what has given this process only some GPUs, or "" if nothing has."""
    if os.environ.get("SLURM_JOB_ID"):
        return "Slurm job"
    return "container" if os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all" else ""


def _refuse_to_guess(value: str | None) -> None:
    """Raise GpuStatsError if only NVML could tell which GPUs are this job's or container's."""
    has_indices = value is not None and value.lstrip().startswith(("-0", *"+0123456789"))
    if (allocation := _allocation()) and (value is None or has_indices):
        raise GpuStatsError(
            f"NVML cannot be read here, so the GPUs of this {allocation} are unknown. Make "
            f"`nvidia-smi -L` work here, or set {VARIABLE} to the UUIDs of its GPUs.",
            StatusCode.FAILED_PRECONDITION,
        )


def _with_server_indices(served: Snapshot, total: int) -> Snapshot:
    """Return the server's GPUs as the stand-in for those that cannot be listed here."""
    shown = {gpu.index: gpu for gpu in served.gpus}
    # GPUs that the server hides get placeholders, because an unknown index would end CUDA's list.
    gpus = [shown.get(index) or Gpu(index=index) for index in range(total)]
    return Snapshot(gpus=gpus, driver_version=served.driver_version)


def _uuids(gpus: Iterable[Gpu]) -> list[str]:
    return [d.uuid for gpu in gpus for d in gpu.mig_devices or [gpu] if d.uuid]
