"""Finds which of a server's devices this process may use, for `acquire` and `gpustat-svc run`.

The caller's indices can differ from the server's: under Slurm or in a container, GPU 0 is the first
that the caller can open. So NVML is read from here, and the server's indices are only a fallback.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from grpc import StatusCode

from gpustat_client._errors import GpuStatsError, NeverFitsError
from gpustat_client._local_gpus import list_local_gpus
from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import quoted
from gpustat_svc.model.visibility import VARIABLE, Visibility
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot

if TYPE_CHECKING:
    from gpustat_client._async_client import AsyncClient
    from gpustat_client._client import Client

_FIELDS = ("name", "mig_devices")


def narrow_selectors(
    devices: Sequence[str], client: "Client", config: GetConfigResponse | None = None
) -> Sequence[str]:
    """Return selectors for those of `devices` that this process may use. Empty means all.

    `config` is the server's, for a caller that has it already.

    Raises:
        UnavailableError: The server or its driver is unavailable, so a later try may succeed.
        NeverFitsError: None of the devices is allowed.
        GpuStatsError: NVML is needed to find the GPUs of a job or container, and cannot be read.
    """
    config = config or client.config()
    offered = client.snapshot(devices=devices, fields=_FIELDS)  # This fails during an outage.
    local = None if config.server.simulated else list_local_gpus()
    served = client.snapshot(fields=_FIELDS, max_age=_max_age(local, config))
    return _narrow(devices, offered, served, local, config)


async def narrow_selectors_async(devices: Sequence[str], client: "AsyncClient") -> Sequence[str]:
    """Do what `narrow_selectors` does, without blocking the event loop."""
    config = await client.config()
    offered = await client.snapshot(devices=devices, fields=_FIELDS)
    local = None if config.server.simulated else await asyncio.to_thread(list_local_gpus)
    served = await client.snapshot(fields=_FIELDS, max_age=_max_age(local, config))
    return _narrow(devices, offered, served, local, config)


def _max_age(local: Snapshot | None, config: GetConfigResponse) -> float | None:
    """Return 0 if no GPU was found here, because an outage that has just begun may be why."""
    return None if config.server.simulated or (local and _uuids(local.gpus)) else 0


def _narrow(
    devices: Sequence[str],
    offered: Snapshot,
    served: Snapshot,
    local: Snapshot | None,
    config: GetConfigResponse,
) -> Sequence[str]:
    """Return the selectors, given the server's GPUs that `devices` selects, and all of them."""
    value = os.environ.get(VARIABLE)
    if value is None and (config.server.simulated or _is_elsewhere(served, local, config)):
        return devices
    if local is None:
        if not config.server.simulated:
            _refuse_to_guess(value)
        if value is None:
            return devices
        local = _with_server_indices(served, config.gpu_filtering.total_system_gpus)
    usable = _uuids(Visibility(os.environ, "cuda").apply(local.gpus, local.driver_version))
    if not (allowed := [uuid for uuid in _uuids(offered.gpus) if uuid in usable]):
        limit = "the driver" if value is None else f"{VARIABLE}={quoted(value)}"
        which = "asked for" if devices else "served by this server"
        message = f"None of the GPUs that {limit} allows here is {which}."
        raise NeverFitsError(message, StatusCode.FAILED_PRECONDITION, Code.NEVER_FITS.value)
    # If nothing limits the caller, the selectors stay as given, and so match later devices too.
    is_limited = value is not None or _allocation() or allowed != _uuids(offered.gpus)
    return allowed if is_limited else devices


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
