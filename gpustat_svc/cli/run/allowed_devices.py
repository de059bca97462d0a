"""Finds which of the server's devices the user of `run` may use.

The user's indices can differ from the server's: under Slurm or in a container, GPU 0 is the first
that the user can open. So NVML is read from this process, and the server's indices are a fallback.
"""

import os
from collections.abc import Iterable, Mapping, Sequence

import click

from gpustat_client import Client
from gpustat_svc._base.text import quoted
from gpustat_svc.cli.oneshot import read_nvml
from gpustat_svc.model.visibility import VARIABLE, Visibility
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot


def read_locally(environment: Mapping[str, str]) -> list[str] | None:
    """Return the UUIDs that a CUDA program would find here, or None if NVML cannot be read."""
    reading = read_nvml()
    if reading.header.HasField("error"):
        return None
    return _uuids(
        Visibility(environment, "cuda").apply(reading.gpus, reading.header.driver_version)
    )


def narrow_selectors(
    devices: Sequence[str], local: Sequence[str] | None, client: Client, config: GetConfigResponse
) -> Sequence[str]:
    """Return selectors for those of `devices` that the user may use.

    An empty `devices` selects all of the server's. `local` is the result of `read_locally`.
    """
    if config.server.simulated:
        local = None
    if local is None and VARIABLE not in os.environ:
        return devices
    if local is None:
        local = _allowed_by_server_indices(
            client.snapshot(), config.gpu_filtering.total_system_gpus
        )
    offered = _uuids(client.snapshot(devices=devices).gpus)
    if not (allowed := [uuid for uuid in offered if uuid in local]):
        value = os.environ.get(VARIABLE)
        limit = "the driver" if value is None else f"{VARIABLE}={quoted(value)}"
        which = "asked for" if devices else "served by this server"
        raise click.UsageError(f"None of the GPUs that {limit} allows here is {which}.")
    # If nothing limits the user, the selectors stay as given, so that they match later devices too.
    return devices if allowed == offered and VARIABLE not in os.environ else allowed


def _allowed_by_server_indices(snapshot: Snapshot, total: int) -> list[str]:
    """Return the UUIDs that CUDA_VISIBLE_DEVICES allows if its indices are the server's."""
    shown = {gpu.index: gpu for gpu in snapshot.gpus}
    # GPUs that the server hides get placeholders, because an unknown index would end CUDA's list.
    gpus = [shown.get(index) or Gpu(index=index) for index in range(total)]
    return _uuids(Visibility(os.environ, "cuda").apply(gpus, snapshot.driver_version))


def _uuids(gpus: Iterable[Gpu]) -> list[str]:
    return [d.uuid for gpu in gpus for d in gpu.mig_devices or [gpu] if d.uuid]
